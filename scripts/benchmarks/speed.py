"""Time and peak memory of whole processes: tracediff beside the floor and its peers. Run it on an idle machine.

The commands of a table take turns. A ratio is the median of those within each turn.
"""

import argparse
import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

Command = list[object]
Commands = dict[str, Command]

ROOT = Path(__file__).parents[2]
TRACEDIFF = [sys.executable, "-m", "tracediff"]
PEERS = [sys.executable, Path(__file__).parent / "helpers/peers.py"]
FLOOR = "Both models, untraced"


def measure(command: Command) -> tuple[float, float]:
    """Seconds and GB."""
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(map(str, command))}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024**2


def print_table(title: str, commands: Commands, repeats: int, *bases: str) -> None:
    """Times are set against the first command's, and those of any other `bases`."""
    turns = [{name: measure(command) for name, command in commands.items()} for _ in range(repeats)]
    bases = (next(iter(commands)), *bases)
    print(f"\n| {title} | Time | Peak memory | " + " | ".join(f"Time / {base}" for base in bases) + " |")
    print("|---" * (3 + len(bases)) + "|")
    for name in commands:
        seconds, memory = (median(turn[name][part] for turn in turns) for part in (0, 1))
        ratios = (f"{median(turn[name][0] / turn[base][0] for turn in turns):.2f}" for base in bases)
        print(f"| {name} | {seconds:.1f} s | {memory:.2f} GB | {' | '.join(ratios)} |", flush=True)


def prepare(job: str) -> tuple[list[Path], Path]:
    """In a process of its own, because a child's peak memory starts at its parent's."""
    printed = subprocess.check_output(
        [sys.executable, "-m", "scripts.benchmarks.helpers.speed_jobs", job], text=True
    )
    *models, inputs = map(Path, printed.splitlines()[-3:])
    return models, inputs


def time_int8(job: str, scratch: Path, repeats: int) -> None:
    models, inputs = prepare(job)
    compare = [*TRACEDIFF, "compare", *models, "-i", inputs]
    commands = {
        FLOOR: [*PEERS, "floor", inputs, *models],
        "compare --fast": [*compare, "--fast"],
        "compare": compare,
        "qdq_loss_debug": [*PEERS, "qdq_loss_debug", inputs, *models],
    }
    print_table(job, commands, repeats, "qdq_loss_debug")


def time_dump(scratch: Path, repeats: int) -> None:
    for job in ("resnet50", "minilm"):
        (model, _), inputs = prepare(job)
        dump = [*TRACEDIFF, "dump", model, "-i", inputs, "-o", scratch / "trace", "--force"]
        print_table(job, {"np.save": [*PEERS, "bare_dump", inputs, model], "dump": dump}, repeats)


def time_whisper(scratch: Path, repeats: int) -> None:
    models, inputs = prepare("whisper")
    compare = [*TRACEDIFF, "compare", *models, "-i", inputs]
    commands = {
        FLOOR: [*PEERS, "floor", inputs, *models],
        "compare": compare,
        "compare --max-memory 1GB": [*compare, "--max-memory", "1GB"],
    }
    print_table("whisper", commands, repeats, "compare")


def time_language_model(scratch: Path, repeats: int) -> None:
    models, inputs = prepare("smollm2")
    compare = [*TRACEDIFF, "compare", *models, "-i", inputs, "--json", scratch / "report.json"]
    print_table("smollm2", {FLOOR: [*PEERS, "floor", inputs, *models], "compare": compare}, repeats)
    print(f"\nThe float model has {models[0].stat().st_size / 1024**3:.2f} GB. {read_verdict(scratch)}")


def time_validation_set(scratch: Path, repeats: int) -> None:
    models, images = prepare("validation")
    shutil.copytree(images, scratch / "tenth", ignore=lambda _, names: sorted(names)[len(names) // 10 :])
    compare = [
        *TRACEDIFF,
        "compare",
        *models,
        "--preprocess",
        "imagenet",
        "--json",
        scratch / "report.json",
        "-i",
    ]
    commands = {
        FLOOR: [*PEERS, "floor_on_images", images, *models],
        "compare, a tenth of the images": [*compare, scratch / "tenth"],
        "compare": [*compare, images],
    }
    print_table("1,000 images", commands, repeats)
    print(f"\n{read_verdict(scratch)}")


def read_verdict(scratch: Path) -> str:
    verdict = json.loads((scratch / "report.json").read_text())["verdict"]
    return f"{verdict['status']}: {verdict['summary']}"


def time_scaling(scratch: Path, repeats: int) -> None:
    """Ten times the layers, the samples and the tensors' size, one at a time."""
    commands = {}
    for layers, samples, side in ((100, 6, 28), (1000, 6, 28), (100, 60, 28), (100, 6, 89)):
        chain = [scratch / f"{layers}_{side}_{kind}.onnx" for kind in ("float", "qdq")]
        subprocess.run(list(map(str, [*PEERS, "chain", layers, side, *chain])), check=True)
        label = f"{layers} layers, {samples} samples, {side}x{side}"
        commands[label] = [*TRACEDIFF, "compare", *chain, "--random", samples]
    print_table("A chain of convolutions", commands, repeats)


TABLES: dict[str, Callable[[Path, int], None]] = {
    **{job: partial(time_int8, job) for job in ("resnet50", "vit", "minilm")},
    "whisper": time_whisper,
    "smollm2": time_language_model,
    "validation": time_validation_set,
    "scaling": time_scaling,
    "dump": time_dump,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    compileall.compile_dir(ROOT / "tracediff", quiet=1)  # as pip does for the peers
    for name in arguments.tables:
        with tempfile.TemporaryDirectory() as scratch:
            TABLES[name](Path(scratch), arguments.repeats)


if __name__ == "__main__":
    main()
