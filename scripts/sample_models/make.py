"""Train, export and quantize the two models in sample_models/, and print how well each file does."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from scripts.sample_models import drawing, networks
from scripts.sample_models.exporting import export
from scripts.sample_models.quantizing import Fault, quantize, run

SAMPLE_MODELS = Path(__file__).resolve().parents[2] / "sample_models"


@dataclass(frozen=True)
class Recipe:
    network: Callable[[], torch.nn.Module]
    picture: Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray]]
    steps: int
    fault: Fault


RECIPES = {
    "classifier": Recipe(
        networks.classifier,
        drawing.classifier_picture,
        steps=1000,
        fault=Fault("/block3/depthwise/act/Clip_output_0", range_factor=0.15),
    ),
    "segmenter": Recipe(
        networks.Segmenter,
        drawing.segmenter_picture,
        steps=400,
        fault=Fault("/stage1/Add_1_output_0", range_factor=120),
    ),
}


def draw(recipe: Recipe, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(seed)
    pictures, labels = zip(*(recipe.picture(rng) for _ in range(count)), strict=True)
    return np.stack(pictures), np.stack(labels)


def make_float(recipe: Recipe, folder: Path) -> None:
    torch.manual_seed(0)
    network = recipe.network()
    networks.train(network, *draw(recipe, 4096, seed=0), recipe.steps)
    export(network, torch.zeros(1, 3, drawing.SIZE, drawing.SIZE), folder / "float.onnx")


def make_quantized(recipe: Recipe, folder: Path) -> None:
    calibration = drawing.normalise(draw(recipe, 128, seed=1)[0])
    quantize(folder / "float.onnx", folder / "int8.onnx", calibration)
    quantize(folder / "float.onnx", folder / "int8_broken.onnx", calibration, recipe.fault)


def print_scores(folder: Path, pictures: np.ndarray, labels: np.ndarray) -> None:
    images = drawing.normalise(pictures)
    reference = run(folder / "float.onnx", images)
    candidates = {
        "float.onnx": reference,
        "int8.onnx": run(folder / "int8.onnx", images),
        "int8_broken.onnx": run(folder / "int8_broken.onnx", images),
        "float.onnx fed BGR": run(folder / "float.onnx", drawing.normalise(pictures[..., ::-1])),
    }
    for name, logits in candidates.items():
        line = f"{folder.name:<12}{name:<20}accuracy {np.mean(logits.argmax(1) == labels):6.1%}"
        if logits is not reference:
            line += f"  SNR {10 * np.log10(np.sum(reference**2) / np.sum((logits - reference) ** 2)):.1f} dB"
        print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=SAMPLE_MODELS, help="default: sample_models/")
    parser.add_argument("--keep-float", action="store_true", help="quantize the float models already there")
    args = parser.parse_args()

    # The order of a threaded sum depends on the number of cores, and training amplifies the difference.
    torch.set_num_threads(1)
    for name, recipe in RECIPES.items():
        folder = args.output / name
        (folder / "images").mkdir(parents=True, exist_ok=True)
        if not args.keep_float:
            make_float(recipe, folder)
        make_quantized(recipe, folder)
        pictures, labels = draw(recipe, 32, seed=2)
        for index, picture in enumerate(pictures):
            Image.fromarray(picture).save(folder / "images" / f"{index:02}.png", optimize=True)
        print_scores(folder, pictures, labels)
    Image.fromarray(drawing.ramp()).save(args.output / "ramp.png", optimize=True)


if __name__ == "__main__":
    main()
