"""How often a planted fault ranks first when tracediff has only the float model and a dump of one frame.

Seed 0 is for development. The documented figures use the default, which is not.
"""

import argparse
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

import tracediff
from scripts.benchmarks.helpers import real_models
from scripts.benchmarks.helpers.faults import Feed, planted_faults
from scripts.vendor_dumps import FORMS, layers_of

SAMPLE_MODELS = Path(__file__).parents[2] / "sample_models"


def prepared(name: str) -> tuple[Path, Path, Feed]:
    """The float model, a healthy int8 one, and one frame."""
    folder = SAMPLE_MODELS / name
    if not folder.is_dir():
        folder = real_models.prepare(name)
        return (
            folder / "float.onnx",
            real_models.quantized(name, "qdq"),
            real_models.load_feeds(folder / "inputs")[0],
        )
    pixels = np.asarray(Image.open(folder / "images/00.png"))
    image = (pixels - [123.675, 116.28, 103.53]) / [58.395, 57.12, 57.375]
    return folder / "float.onnx", folder / "int8.onnx", {"image": np.float32(image.transpose(2, 0, 1)[None])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["classifier", "segmenter", "resnet18"])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=16, help="faults to try for each model")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    arguments = parser.parse_args()
    statistics: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for place, name in enumerate(arguments.models):
        float_model, healthy, feed = prepared(name)
        for fault in planted_faults(
            float_model, healthy, [feed], 100 * arguments.seed + place, arguments.count
        ):
            layers = layers_of(float_model, fault.model, feed)
            for form in arguments.forms:
                with tempfile.TemporaryDirectory() as scratch:
                    report = tracediff.compare(
                        float_model, FORMS[form](Path(scratch) / "dump", layers), [feed]
                    )
                top = report.layers.iloc[0]
                is_first = top.tensor == fault.tensor
                status = report.verdict.status
                is_misleading = bool(set(report.verdict.culprits) - {fault.tensor})
                for group in (name, "all"):
                    statistics[form, group].update(
                        faults=1,
                        first=int(is_first),
                        misleading=int(is_misleading),
                        inconclusive=int(status == "inconclusive"),
                    )
                found = f"{top.tensor}, {top.cause}, {status}; {len(report.layers)} of {len(layers)} paired"
                print(
                    f"{'ok  ' if is_first else 'MISS'} {name}, {form}: {fault.kind} at {fault.tensor}: {found}",
                    flush=True,
                )
    print(
        "\n| Dump | Model | Faults | First | `inconclusive` | Another layer named |\n|---|---|---|---|---|---|"
    )
    for (form, group), tally in sorted(statistics.items()):
        counts = (str(tally[column]) for column in ("faults", "first", "inconclusive", "misleading"))
        print(f"| {form} | {group} | {' | '.join(counts)} |")


if __name__ == "__main__":
    main()
