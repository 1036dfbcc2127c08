"""Real pretrained models with inputs, for the benchmarks and the slow tests.

Each model is downloaded from Hugging Face on first use, and cached in its own folder under
$TRACEDIFF_MODELS (default ~/.cache/tracediff-models):

    float.onnx
    calibration/NN.npz    16 samples, keyed by input name
    inputs/NN.npz         32 other samples
    FORM.onnx             each quantized form that was asked for
"""

import argparse
import itertools
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static

if TYPE_CHECKING:
    import torch

Feed = dict[str, np.ndarray]

CALIBRATION_SAMPLES = 16
INPUT_SAMPLES = 32
SIDE = 224
TOKENS = 32
MEAN = np.array([123.675, 116.28, 103.53], np.float32)
STD = np.array([58.395, 57.12, 57.375], np.float32)

FORMS = {
    "qdq": (QuantFormat.QDQ, QuantType.QUInt8),
    "qdq-all": (QuantFormat.QDQ, QuantType.QUInt8),  # Every operator, whatever the recipe leaves out.
    "qdq-lossy": (QuantFormat.QDQ, QuantType.QUInt8),  # Every range too wide, by the recipe's `slack`.
    "qdq16": (QuantFormat.QDQ, QuantType.QUInt16),
    "qoperator": (QuantFormat.QOperator, QuantType.QUInt8),
}

SUBJECTS = (
    "The night train to Vienna",
    "My neighbour's old dog",
    "A team of marine biologists",
    "Nobody in the finance department",
    "Her youngest brother",
    "The robot that sorts our parcels",
)
PREDICATES = (
    "arrived two hours late.",
    "was last seen near the harbour, shortly before the storm broke.",
    "made the front page of the local paper in 1998.",
    "needs more attention than we expected when the project began last spring.",
    "stopped.",
    "kept going through snow, fog and rain, although everyone had said that it could not be done.",
    "has never been to Paris, right?",
    "woke the whole street at 5 a.m. on Sunday!",
)


@dataclass(frozen=True)
class Recipe:
    repository: str
    write_float: Callable[[str, Path], None]
    feeds: Callable[[str, int], list[Feed]]
    op_types: tuple[str, ...] = ()  # The operators to quantize; empty for all that the quantizer supports.
    keep_float: tuple[str, ...] = ()  # Globs of node names to leave out.
    slack: float | None = None  # Ranges this much wider leave the output at 15 to 20 dB.
    published: str | None = None  # The repository's own quantized file.


def find_cache() -> Path:
    """Return the folder that holds every downloaded or built model."""
    return Path(os.environ.get("TRACEDIFF_MODELS") or "~/.cache/tracediff-models").expanduser()


def prepare(name: str) -> Path:
    """The model's folder, holding float.onnx, calibration/ and inputs/."""
    if name not in MODELS:
        raise ValueError(f"unknown model {name!r}; choose from {', '.join(MODELS)}")
    recipe = MODELS[name]
    folder = find_cache() / name
    if not folder.exists():
        with build_atomically(folder) as draft:
            feeds = recipe.feeds(recipe.repository, CALIBRATION_SAMPLES + INPUT_SAMPLES)
            save_feeds(feeds[:CALIBRATION_SAMPLES], draft / "calibration")
            save_feeds(feeds[CALIBRATION_SAMPLES:], draft / "inputs")
            recipe.write_float(recipe.repository, draft / "float.onnx")
    return folder


def quantized(name: str, form: str) -> Path:
    """The model quantized in one of FORMS, or as "published" by its authors."""
    folder = prepare(name)
    recipe = MODELS[name]
    forms = [*FORMS, "published"] if recipe.published else list(FORMS)
    if form not in forms:
        raise ValueError(f"{name} has no form {form!r}; choose from {', '.join(forms)}")
    path = folder / f"{form}.onnx"
    if not path.exists():
        with build_atomically(path) as draft:
            if form == "published":
                download(recipe.repository, recipe.published, draft)
            elif form == "qdq-all":
                quantize(folder, form, draft)
            else:
                ranges = _widen_ranges(quantized(name, "qdq"), recipe.slack) if form == "qdq-lossy" else {}
                quantize(folder, form, draft, recipe.op_types, recipe.keep_float, TensorQuantOverrides=ranges)
    return path


def _widen_ranges(model: Path, factor: float) -> dict[str, list[dict]]:
    graph = onnx.load(model).graph
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    ranges = {}
    for node in (node for node in graph.node if node.op_type == "QuantizeLinear"):
        step, zero = factor * stored[node.input[1]], int(stored[node.input[2]])
        ends = {"rmin": np.float32(-zero * step), "rmax": np.float32((255 - zero) * step)}
        ranges[node.input[0].removesuffix("_QuantizeLinear_Input")] = [ends]
    return ranges


def output_snr_db(name: str, form: str, samples: int = 4) -> float:
    """The SNR of a quantized form's first output against the float model's."""
    folder = prepare(name)
    feeds = load_feeds(folder / "inputs")[:samples]
    reference, candidate = _run(folder / "float.onnx", feeds), _run(quantized(name, form), feeds)
    return float(10 * np.log10(np.sum(reference**2) / np.sum((candidate - reference) ** 2)))


@contextmanager
def build_atomically(path: Path) -> Iterator[Path]:
    """A place to build a file or folder, which becomes `path` only when it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=path.parent) as scratch:
        draft = Path(scratch) / path.name
        yield draft
        try:
            draft.replace(path)
        except OSError:
            if not path.exists():  # Otherwise another process finished first.
                raise


def save_feeds(feeds: list[Feed], folder: Path) -> None:
    folder.mkdir(parents=True)
    for index, feed in enumerate(feeds):
        np.savez(folder / f"{index:02}.npz", **feed)


def load_feeds(folder: Path) -> list[Feed]:
    return [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))]


def _run(model: Path, feeds: list[Feed]) -> np.ndarray:
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    return np.array([session.run(None, feed)[0] for feed in feeds], np.float64)


class FeedReader(CalibrationDataReader):
    def __init__(self, feeds: list[Feed]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def quantize(
    folder: Path,
    form: str,
    target: Path,
    op_types: tuple[str, ...] = (),
    keep_float: tuple[str, ...] = (),
    **extra_options: object,
) -> None:
    """Quantize the folder's float.onnx, with ranges from its calibration/."""
    model = onnx.load(folder / "float.onnx")
    if next(entry.version for entry in model.opset_import if not entry.domain) < 13:
        model = onnx.version_converter.convert_version(model, 13)  # The first with per-channel scales.
    names = [node.name for node in model.graph.node]
    quant_format, activation_type = FORMS[form]
    quantize_static(
        model,
        target,
        FeedReader(load_feeds(folder / "calibration")),
        quant_format=quant_format,
        op_types_to_quantize=list(op_types),
        nodes_to_exclude=[name for name in names if any(fnmatchcase(name, glob) for glob in keep_float)],
        activation_type=activation_type,
        weight_type=QuantType.QInt8,
        per_channel=True,
        # Full-range weights saturate on x86 without VNNI, and the loss would depend on the CPU.
        reduce_range=True,
        extra_options=extra_options,
    )


def crop_photographs(_repository: str, count: int) -> list[Feed]:
    """Random crops and flips of the photographs that ship with scikit-image."""
    from PIL import Image
    from skimage import data

    photographs = [
        data.astronaut(),
        data.chelsea(),
        data.coffee(),
        data.rocket(),
        data.stereo_motorcycle()[0],
    ]
    rng = np.random.default_rng(0)
    feeds = []
    for photograph in itertools.islice(itertools.cycle(photographs), count):
        height, width, _ = photograph.shape
        side = int(min(height, width) * rng.uniform(0.5, 1))
        top, left = rng.integers(height - side + 1), rng.integers(width - side + 1)
        crop = photograph[top : top + side, left : left + side][:, :: rng.choice([1, -1])]
        pixels = np.asarray(Image.fromarray(crop).resize((SIDE, SIDE), Image.BILINEAR), np.float32)
        feeds.append({"pixel_values": np.ascontiguousarray(((pixels - MEAN) / STD).transpose(2, 0, 1)[None])})
    return feeds


def _sentence_feeds(repository: str, count: int) -> list[Feed]:
    sentences = [f"{subject} {predicate}" for subject in SUBJECTS for predicate in PREDICATES]
    return tokenize(repository, np.random.default_rng(0).permutation(sentences)[:count].tolist(), TOKENS)


def tokenize(repository: str, texts: list[str], length: int | None = None) -> list[Feed]:
    """Tokenize each text as a batch of one, padded or cut to `length` tokens if that is given."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    if length:
        tokenizer.enable_padding(length=length)
        tokenizer.enable_truncation(length)
    return [
        {
            "input_ids": np.array([encoding.ids], np.int64),
            "attention_mask": np.array([encoding.attention_mask], np.int64),
            "token_type_ids": np.array([encoding.type_ids], np.int64),
        }
        for encoding in map(tokenizer.encode, texts)
    ]


def download(repository: str, file: str, target: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, file), target)


def _download_float(repository: str, target: Path) -> None:
    download(repository, "onnx/model.onnx", target)


def _export_classifier(repository: str, target: Path) -> None:
    from transformers import AutoModelForImageClassification

    _export(AutoModelForImageClassification.from_pretrained(repository), ["logits"], target)


def _export_dinov2(repository: str, target: Path) -> None:
    import torch
    from transformers import AutoModel

    model = AutoModel.from_pretrained(repository, attn_implementation="eager")
    # Resample the position embeddings to this picture size once, instead of in the exported graph.
    tokens = torch.zeros(1, 1 + (SIDE // model.config.patch_size) ** 2, model.config.hidden_size)
    positions = model.embeddings.interpolate_pos_encoding(tokens, SIDE, SIDE).detach()
    model.embeddings.interpolate_pos_encoding = lambda *_: positions
    _export(model, ["last_hidden_state", "pooler_output"], target)


def _export(model: "torch.nn.Module", outputs: list[str], target: Path) -> None:
    import torch

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The tracer warns of each shape that it fixes, as it should here.
        torch.onnx.export(
            model.eval(),
            (torch.zeros(1, 3, SIDE, SIDE),),
            target,
            input_names=["pixel_values"],
            output_names=outputs,
            opset_version=17,
            dynamo=False,
        )


MODELS = {
    "resnet50": Recipe("microsoft/resnet-50", _export_classifier, crop_photographs),
    "resnet18": Recipe("microsoft/resnet-18", _export_classifier, crop_photographs, slack=2.5),
    # With every Conv and MatMul in 8 bits, the output is at 11 dB.
    "vit": Recipe(
        "facebook/dinov2-small",
        _export_dinov2,
        crop_photographs,
        op_types=("MatMul",),
        keep_float=("*/attention/MatMul*", "*/layer.[01]/*"),
        slack=1.0,
    ),
    # Quantizing Add or Mul would take in the attention mask, whose huge negative values swamp any range.
    # With the feed-forward layers in 8 bits, the output is at 6 dB.
    "minilm": Recipe(
        "Xenova/all-MiniLM-L6-v2",
        _download_float,
        _sentence_feeds,
        op_types=("MatMul",),
        keep_float=("*/intermediate/dense/MatMul", "*/layer.?/output/dense/MatMul"),
        slack=1.5,
        published="onnx/model_quantized.onnx",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"{', '.join(MODELS)} (default: all)")
    parser.add_argument(
        "--form",
        action="append",
        default=[],
        choices=[*FORMS, "published"],
        help="also make this quantized form and print its output SNR; repeats",
    )
    args = parser.parse_args()
    try:
        for name in args.names or MODELS:
            print(prepare(name) / "float.onnx")
            for form in args.form:
                print(f"{quantized(name, form)}  {output_snr_db(name, form):.1f} dB")
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
