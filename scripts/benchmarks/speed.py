"""Time and peak memory of whole processes: tracediff beside the floor and its peers. Run it on an idle machine.

`jobs` compares a float model with its int8 QDQ form. `scaling` multiplies the samples, then the layers, by ten.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

Command = list[object]
Cost = tuple[float, float]  # seconds and GB

SAMPLES = 16
TRACEDIFF = [sys.executable, "-m", "tracediff"]
PEERS = [sys.executable, Path(__file__).parent / "helpers/peers.py"]


def cost(command: Command, repeats: int) -> Cost:
    """The best of some runs."""
    runs = []
    for _ in range(repeats):
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"Failed: {' '.join(map(str, command))}")
        runs.append((time.perf_counter() - start, usage.ru_maxrss / 1024**2))
    return min(runs)


def table(title: str, commands: dict[str, Command], base: str, repeats: int) -> None:
    costs = {
        name: cost(command, 1 if name == "Polygraphy" else repeats) for name, command in commands.items()
    }
    print(f"\n| {title} | Time | Peak memory | Time / {base} | Memory / {base} |\n|---|---|---|---|---|")
    for name, (seconds, memory) in costs.items():
        ratios = f"{seconds / costs[base][0]:.2f} | {memory / costs[base][1]:.2f}"
        print(f"| {name} | {seconds:.1f} s | {memory:.2f} GB | {ratios} |", flush=True)


def prepared(name: str) -> tuple[Path, Path]:
    """In a process of its own, because a child's peak memory starts at its parent's."""
    code = f"from scripts.benchmarks.helpers.real_models import quantized; print(quantized({name!r}, 'qdq'))"
    path = Path(subprocess.check_output([sys.executable, "-c", code], text=True).strip())
    return path.with_name("float.onnx"), path


def copies(samples: Path, count: int, folder: Path) -> Path:
    folder.mkdir()
    for number, path in enumerate(islice(cycle(sorted(samples.iterdir())), count)):
        shutil.copy(path, folder / f"{number:03}{path.suffix}")
    return folder


def jobs(name: str, scratch: Path, repeats: int, with_polygraphy: bool) -> None:
    models = prepared(name)
    inputs = copies(models[0].with_name("inputs"), SAMPLES, scratch / name)
    commands: dict[str, Command] = {
        "Both models, untraced": [*PEERS, "floor", inputs, *models],
        "tracediff compare --fast": [*TRACEDIFF, "compare", *models, "-i", inputs, "--fast"],
        "tracediff compare": [*TRACEDIFF, "compare", *models, "-i", inputs],
        "qdq_loss_debug": [*PEERS, "qdq_loss_debug", inputs, *models],
    }
    if with_polygraphy:
        commands["Polygraphy"] = [*PEERS, "polygraphy", inputs, *models]
    table(name, commands, "qdq_loss_debug", repeats)
    dumps = {
        "np.save": [*PEERS, "bare_dump", inputs, models[0]],
        "tracediff dump": [*TRACEDIFF, "dump", models[0], "-i", inputs, "-o", scratch / "trace", "--force"],
    }
    table(f"{name}, dumped", dumps, "np.save", repeats)


def scaling(name: str, scratch: Path, repeats: int) -> None:
    models = prepared(name)
    folders = {count: copies(models[0].with_name("inputs"), count, scratch / str(count)) for count in (8, 80)}
    commands = {f"{n} samples": [*TRACEDIFF, "compare", *models, "-i", path] for n, path in folders.items()}
    table(name, commands, "8 samples", repeats)
    commands = {}
    for layers in (200, 2000):
        chain = [scratch / f"{layers}_{kind}.onnx" for kind in ("float", "qdq")]
        subprocess.run(list(map(str, [*PEERS, "chain", layers, *chain])), check=True)
        commands[f"{layers} layers"] = [*TRACEDIFF, "compare", *chain, "--random", SAMPLES]
    table("A chain of convolutions", commands, "200 layers", repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["jobs", "scaling"])
    parser.add_argument("models", nargs="*", default=["resnet50", "vit"])
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--no-polygraphy", action="store_true", help="it takes minutes")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.what == "scaling":
            scaling(arguments.models[0], Path(scratch), arguments.repeats)
            return
        for name in arguments.models:
            jobs(name, Path(scratch), arguments.repeats, not arguments.no_polygraphy)


if __name__ == "__main__":
    main()
