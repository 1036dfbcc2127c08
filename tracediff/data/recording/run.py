"""Run a command with the hook in each Python that it starts, and sort what that saved into a folder for each model."""

import itertools
import json
import os
import shutil
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from tracediff.base.errors import TracediffError, pluralize, warn
from tracediff.base.resources import size_text
from tracediff.data.recording import hook


@dataclass(frozen=True)
class RecordedModel:
    model: Path
    feeds: Path
    steps: int


def record_command(
    command: Sequence[str], folder: Path, limit: int, wait: Callable[["subprocess.Popen[bytes]"], int]
) -> tuple[int, list[RecordedModel]]:
    """Give the command's exit status, and the models in the order of their first run. `limit` is for each."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise TracediffError(f"{folder} exists, and is not an empty folder. Delete it, or choose another -o.")
    folder.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(ignore_cleanup_errors=True) as site,
        TemporaryDirectory(prefix=".recording-", dir=folder, ignore_cleanup_errors=True) as stage,
    ):
        shutil.copyfile(hook.__file__, Path(site, "sitecustomize.py"))
        settings = {"folder": str(Path(stage).absolute()), "limit": limit}
        Path(site, hook.SETTINGS).write_text(json.dumps(settings))
        Path(site, hook.LOG).touch()
        path = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
        try:
            process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, close_fds=False)
        except OSError as error:
            raise TracediffError(
                f"Cannot run {command[0]}: {error.strerror}. Give a whole command, as in -- python app.py."
            ) from error
        status, sources = wait(process), dict[str, str]()
        for key, source, problem in map(json.loads, Path(site, hook.LOG).read_bytes().splitlines()):
            sources.setdefault(key, source)
            if problem:
                warn("not-recorded", f"Steps of {Path(source).name or 'a model'} were not saved: {problem}.")
        models = [_collect(Path(stage, key), source, folder, limit) for key, source in sources.items() if key]
    if not sources:
        warn(
            "not-recorded",
            f"{command[0]} ran no onnxruntime.InferenceSession that could be seen. It must be Python, "
            "outside any container, without -I, -E or -S, and with the PYTHONPATH that it was given.",
        )
    return status, list(filter(None, models))


def _collect(stage: Path, source: str, folder: Path, limit: int) -> RecordedModel | None:
    """Number one model's steps, in a folder of its name."""
    steps, used, name = sorted(stage.glob("*.npz")), stage / hook.USED, Path(source or "from-bytes.onnx")
    if used.exists() and used.stat().st_size > limit // hook.BLOCK:
        warn(
            "record-limit",
            f"Saving stopped for {name.name} after {pluralize(len(steps), 'step')}, at the limit of "
            f"{size_text(limit)}. For more, raise --limit.",
        )
    if not steps:
        return None
    taken = {entry.name.casefold() for entry in folder.iterdir()}
    stems = (name.stem if number == 1 else f"{name.stem}-{number}" for number in itertools.count(1))
    feeds = folder / next(stem for stem in stems if stem.casefold() not in taken)
    feeds.mkdir()
    for number, step in enumerate(steps):
        step.rename(feeds / f"{number:0{max(6, len(str(len(steps))))}}.npz")
    model = name if source else (stage / hook.MODEL).rename(folder / f"{feeds.name}.onnx")
    if not model.exists():
        warn("model-changed", f"{model} is gone. Have the program keep it, to compare it.")
    return RecordedModel(model, feeds, len(steps))
