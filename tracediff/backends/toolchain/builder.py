"""Run a toolchain's command on a job, within a budget of builds. Results are kept, so that a rerun resumes."""

import hashlib
import json
import math
import os
import re
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple

from tracediff.backends.toolchain.jobs import Job, to_npz
from tracediff.base import progress
from tracediff.base.arrays import Tensors, load_npz, shape_text
from tracediff.base.atomic_write import write_atomically
from tracediff.base.commands import read_last_lines, run_command, split_command
from tracediff.base.errors import TracediffError, first_few, make_argument_error
from tracediff.base.layout import without_ones
from tracediff.base.wrong_files import read_start
from tracediff.data.inputs.samples import Inputs
from tracediff.graph.model import file_sha256

Command = tuple[str, ...]

FOLDER = Path("tracediff-builds")
SPENT = "No more builds were allowed."

_MAX_BUILDS, _LEAST_BUILDS_TO_CHECK = 30, 6
_SCRIPTS = (".py", ".sh", ".bat", ".cmd", ".ps1", ".yaml", ".yml", ".toml", ".json", ".cfg", ".ini")
_PATIENCE, _LEAST_TIMEOUT_S = 20, 120  # in first builds; a long list makes some toolchains ten times slower


@dataclass(frozen=True)
class ToolchainOptions:
    command: Command
    calibration: Inputs | None = None
    max_builds: int = _MAX_BUILDS
    timeout_s: float | None = None
    reference: Command | None = None

    def __post_init__(self) -> None:
        least = 4 if self.reference else 2
        if not (isinstance(self.max_builds, Integral) and self.max_builds >= least):
            raise make_argument_error("--max-builds", f"a number, here {least} or more", self.max_builds)
        if self.timeout_s is not None and not (
            isinstance(self.timeout_s, Real) and 0 < self.timeout_s < math.inf
        ):
            raise make_argument_error("--build-timeout", "seconds above 0", self.timeout_s)

    def list_sources(self) -> list[Path]:
        scripts = (
            script
            for command in filter(None, [self.command, self.reference])
            for script in list_scripts(command)
        )
        return [*scripts, *(self.calibration.paths if self.calibration else ())]


def make_toolchain(
    command: str | Sequence[str] | None,
    calibration: Inputs | None,
    max_builds: int | None,
    timeout_s: float | None,
    reference: str | Sequence[str] | None,
    candidates: Sequence[object],
) -> ToolchainOptions | None:
    """Check the options of `compare` or `fix`. Of the other `candidates`, the first is needed without a toolchain."""
    if command is None:
        if any(value is not None for value in (calibration, max_builds, timeout_s, reference)):
            raise TracediffError(
                "--calibration, --max-builds, --build-timeout and --reference-toolchain need --toolchain. Add it."
            )
        if candidates[0] is None:
            raise TracediffError(
                "Missing argument: name the candidate after the float model, or give --toolchain."
            )
        return None
    if any(candidate is not None for candidate in candidates):
        raise TracediffError("With --toolchain, the candidate is what it builds. Give only the float model.")
    trusted = None if reference is None else split_command("--reference-toolchain", reference)
    builds = _MAX_BUILDS if max_builds is None else max_builds
    return ToolchainOptions(split_command("--toolchain", command), calibration, builds, timeout_s, trusted)


class Build(NamedTuple):
    outputs: Tensors  # stacked
    kept: set[str] | None  # the tensors and nodes of the list that took effect, if the command says so
    setting: str  # that list as the toolchain itself takes it, likewise
    record: Path  # the file that holds both


class BuildError(TracediffError):
    """The command gave no result. Crashes that look alike have the same `symptom`; it is None if it exited with 0."""

    def __init__(self, problem: str, log: Path, symptom: str | None) -> None:
        super().__init__(f"The toolchain {problem}. Its log is {log}.")
        self.log, self.symptom = log, symptom


class Builder:
    def __init__(self, options: ToolchainOptions) -> None:
        self.options, self.deadline = options, math.inf
        self.is_spent = False  # a build was refused
        self.reused_count = 0  # of the builds, from an earlier run
        self._records: dict[str, dict[str, Any]] = {}
        self._first_hashes: dict[Path, str] = {}
        self._timeouts: dict[Command, float] = {}
        # The hash of each command's first result, without a list and with one.
        self._fingerprints: dict[tuple[Command, bool], str] = {}

    @property
    def count(self) -> int:
        """An earlier run's builds count too, so that a run that resumes ends as it would have."""
        return len(self._records)

    @property
    def has_spare(self) -> bool:
        """Whether checks are worth a build. With very few, each is needed for the layers."""
        return self.options.max_builds >= _LEAST_BUILDS_TO_CHECK

    def build(self, command: Command, job: Job, purpose: str, reuses_crash: bool = False) -> Build:
        """Build a job, or take an earlier run's result if the toolchain still behaves as it did then.

        No file tells of a new SDK or firmware. So the first job without a list and the first with one are always
        built, and their results must be that run's. A failure is tried again, unless this `reuses_crash`.
        """
        files = job.to_files()
        contents = [hashlib.sha256(content).hexdigest() for content in files.values()]
        identity = json.dumps([command, self._hash_scripts(command), contents, job.is_repeat])
        key = hashlib.sha256(identity.encode()).hexdigest()[:16]
        log, result, saved = (FOLDER / f"{key}.{suffix}" for suffix in ("log", "npz", "json"))
        kind = command, bool(job.keep)
        if key not in self._records:
            if self.count >= self.options.max_builds or time.monotonic() > self.deadline:
                self.is_spent = True
                raise TracediffError(SPENT)
            record = _read_record(saved)
            fingerprints = list(map(self._fingerprints.get, [(command, False), kind]))
            is_current = kind in self._fingerprints and record.get("fingerprints") == fingerprints
            is_reused = is_current and (reuses_crash if record.get("problem") else result.is_file())
            step = f"Build {self.count + 1} of at most {self.options.max_builds}: {purpose}"
            progress.tell(f"{step}, from an earlier run." if is_reused else f"{step}.")
            progress.announce("Building", self.count)
            if not is_reused:
                record = self._run(command, job, files, log, result) | {"fingerprints": fingerprints}
                with write_atomically(saved) as partial:
                    partial.write_text(json.dumps(record))
            self._records[key], self.reused_count = record, self.reused_count + is_reused
        record = self._records[key]
        if problem := record.get("problem"):
            raise BuildError(problem, log, record["symptom"])
        self._timeouts.setdefault(command, max(_LEAST_TIMEOUT_S, _PATIENCE * record["seconds"]))
        outputs = _read_outputs(result, job)
        if kind not in self._fingerprints:
            self._fingerprints[kind] = hashlib.sha256(
                to_npz(outputs) + repr(record["kept"]).encode()
            ).hexdigest()
        kept = None if record["kept"] is None else set(record["kept"])
        return Build(outputs, kept, record.get("setting", ""), saved)

    def _hash_scripts(self, command: Command) -> list[str]:
        """Builds by two versions of a script must not be compared. A .json may be the command's own output."""
        hashes = {path: file_sha256(path) for path in list_scripts(command)}
        for path, digest in hashes.items():
            if self._first_hashes.setdefault(path, digest) != digest and path.suffix != ".json":
                raise TracediffError(f"{path} was changed between two builds. Run this again.")
        return list(hashes.values())

    def _run(
        self, command: Command, job: Job, files: dict[str, bytes], log: Path, result: Path
    ) -> dict[str, Any]:
        FOLDER.mkdir(exist_ok=True)
        (FOLDER / ".gitignore").write_text("*\n")
        log.write_bytes(b"")
        timeout_s, start = self.options.timeout_s or self._timeouts.get(command), time.monotonic()
        # The job's folder is only the means to write the result, and goes with all that the toolchain left in it.
        with write_atomically(result, commit=lambda *_: None) as folder:
            folder.unlink(missing_ok=True)
            write_files(folder, files)
            words = [word.replace("{job}", str(folder)) for word in command]
            status = run_command(
                [*words, str(folder)] if words == [*command] else words, log, None, timeout_s
            )
            if status is None:
                return {
                    "problem": f"was stopped after {timeout_s:.0f} s (--build-timeout)",
                    "symptom": "hang",
                }
            if status:
                errors = re.findall(r"\w+(?:Error|Exception)\b", read_last_lines(log))
                how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
                return {"problem": how, "symptom": " ".join([how, *errors[-1:]])}
            try:
                _read_outputs(folder / "outputs.npz", job)
                kept, setting = _read_kept(folder / "kept.json")
            except TracediffError as error:
                problem = str(error).replace(f"{folder}{os.sep}", "").rstrip(".")
                return {"problem": f"exited with 0, but gave no result: {problem}", "symptom": None}
            shutil.move(folder / "outputs.npz", result)
        return {"seconds": time.monotonic() - start, "kept": kept, "setting": setting}


def write_files(folder: Path, files: dict[str, bytes]) -> None:
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def list_scripts(command: Command) -> list[Path]:
    """List the program, and the scripts and settings that the command names, also in a word such as a.py:/a.py."""
    parts = (part for word in command for part in (word, *re.split(r"[\s=:,]", word)))
    program = shutil.which(command[0]) or ""
    files = map(Path, filter(os.path.isfile, [program, *parts]))
    return [
        p
        for p in files
        if p == Path(program) or p.suffix.lower() in _SCRIPTS or read_start(p).startswith(b"#!")
    ]


def _read_record(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return {}


def _read_outputs(path: Path, job: Job) -> Tensors:
    if not path.is_file():
        raise TracediffError(f"{path} is missing.")
    found, count = load_npz(path), len(next(iter(job.inputs.values())))
    if missing := [name for name in job.outputs if name not in found]:
        raise TracediffError(f"{path} lacks {first_few(missing, 3)}, and holds {first_few(found, 3)}.")
    for name, like in job.outputs.items():
        values, shape = found[name], (count, *like.shape)
        if without_ones(values.shape) != without_ones(shape):
            raise TracediffError(
                f"In {path}, {name} is {shape_text(values.shape)} where {shape_text(shape)} is due: the samples "
                "stacked on a new first axis, each in ONNX's layout."
            )
        if values.dtype.kind not in ("f" if like.dtype.kind == "f" else "fiub"):
            raise TracediffError(f"In {path}, {name} holds {values.dtype} where real values are due.")
        found[name] = values.reshape(shape).astype(like.dtype, copy=False)
    return {name: found[name] for name in job.outputs}


def _read_kept(path: Path) -> tuple[list[str] | None, str]:
    if not path.is_file():
        return None, ""
    with suppress(ValueError, AttributeError):
        *lists, setting = map(
            json.loads(path.read_bytes()).get, ("tensors", "nodes", "setting"), ([], [], "")
        )
        if all(isinstance(own, list) and all(isinstance(name, str) for name in own) for own in lists):
            return [name for own in lists for name in own], str(setting)
    raise TracediffError(f'{path} is not of the form {{"tensors": [...], "nodes": [...]}}.')
