"""Save the reports of many commands, to prove that a change to the code moves no figure.

The first run on a folder plants faults in the sample models, writes them as models and as vendors' dumps, and saves
each command's JSON report. Later runs print every field that differs, and exit with status 1 if any does.
"""

import argparse
import io
import json
import math
import shlex
import sys
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from scripts.benchmarks.dump_localization import SAMPLE_MODELS, prepared
from scripts.benchmarks.helpers.faults import planted_faults
from scripts.vendor_dumps import FORMS, layers_of
from tracediff.cli.main import main as run_tracediff

PROSE = {"summary", "answers", "judged_on", "evidence", "advice", "message", "reason", "notes", "description"}
INCIDENTAL = {"command", "latency_ms"}


def plant_faults(folder: Path) -> Iterator[list[object]]:
    """Write faulty models and dumps into `folder`, and yield the commands that read them."""
    for seed, name in enumerate(("classifier", "segmenter")):
        float_model, healthy, feed = prepared(name)
        images = [word for n in range(4) for word in ("-i", SAMPLE_MODELS / name / f"images/0{n}.png")]
        images += ["--preprocess", "imagenet"]
        np.savez(frame := folder / f"{name}.npz", **feed)
        yield ["compare", float_model, healthy, *images]
        yield ["inspect", healthy, *images]
        for number, fault in enumerate(planted_faults(float_model, healthy, [feed], seed, 16)):
            onnx.save(fault.model, model := folder / f"{name}{number}.onnx")
            yield ["compare", float_model, model, *images]
            yield ["check", model]
            if number < 6:
                yield ["fix", float_model, model, *images, "-o", folder / "fixed.onnx"]
            layers = layers_of(float_model, fault.model, feed)
            for form, write in FORMS.items() if number < 8 else ():
                yield ["compare", float_model, write(folder / f"{name}{number}-{form}", layers), "-i", frame]


def run_command(arguments: list[str], report: Path) -> Any:
    report.unlink(missing_ok=True)
    sys.argv = ["tracediff", *arguments, "--json", str(report)]
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors, suppress(SystemExit):
        run_tracediff()
    return json.loads(report.read_bytes()) if report.exists() else {"message": errors.getvalue()}


def find_differences(old: Any, new: Any, ignored: set[str], where: str = "") -> Iterator[str]:
    """Fields that the new report adds are no difference."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in (key for key in old if key not in ignored):
            yield from find_differences(old[key], new.get(key, "absent"), ignored, f"{where}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for place, pair in enumerate(zip(old, new, strict=True)):
            yield from find_differences(*pair, ignored, f"{where}[{place}]")
    elif old != new and not (type(old) is type(new) is float and math.isclose(old, new, rel_tol=1e-6)):
        yield f"{where}: {old!s:.300} became {new!s:.300}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--more", type=Path, help="further commands for the first run, one a line")
    parser.add_argument("--only", default="", help="run the commands that hold this text")
    parser.add_argument("--prose", action="store_true", help="compare the sentences too")
    given = parser.parse_args()
    listing = given.folder / "commands.txt"
    if not listing.exists():
        given.folder.mkdir(parents=True)
        lines = [shlex.join(map(str, command)) for command in plant_faults(given.folder)]
        listing.write_text("\n".join(lines + (given.more.read_text().splitlines() if given.more else [])))
    commands = {n: line for n, line in enumerate(listing.read_text().splitlines()) if given.only in line}
    changed = 0
    for number, line in commands.items():
        saved, report = (
            given.folder / f"{number}.json",
            run_command(shlex.split(line), given.folder / "new.json"),
        )
        if not saved.exists():
            saved.write_text(json.dumps(report))
        ignored = INCIDENTAL if given.prose else INCIDENTAL | PROSE
        if differences := list(find_differences(json.loads(saved.read_bytes()), report, ignored)):
            changed += 1
            print(f"{number}: {line}", *differences[:5], sep="\n    ", flush=True)
    print(f"{len(commands) - changed} of {len(commands)} reports are unchanged.")
    sys.exit(bool(changed))


if __name__ == "__main__":
    main()
