"""The runtimes that can run a model. A new one is a LiveTrace and a row here."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from tracediff.backends.live import LiveTrace
from tracediff.backends.openvino import OpenVinoTrace, is_ir
from tracediff.backends.options import RunOptions
from tracediff.backends.ort import OrtTrace
from tracediff.backends.tflite.flatbuffer import Flatbuffer, is_tflite
from tracediff.backends.tflite.float_graph import load_float_model
from tracediff.backends.tflite.trace import TfliteTrace
from tracediff.base.errors import TracediffError
from tracediff.data.inputs.samples import Inputs
from tracediff.graph.mapped_weights import load_mapped
from tracediff.graph.model import Model, load_model
from tracediff.graph.quantized import ReadStored


@dataclass(frozen=True)
class Runner:
    open: Callable[[Path, Inputs, RunOptions], LiveTrace]
    owns_format: Callable[[Path], bool] = lambda path: False  # whether only this runtime can read a file
    weights_suffix: str | None = None  # of the file beside such a model
    # Which keep its CPU from lower precision.
    float32_options: Mapping[str, str] = field(default_factory=dict)
    # Reads a file of its own format for replay; None if that is quantized, or cannot be replayed.
    load_float: Callable[[Path], Model | None] = lambda path: None
    load_stored: Callable[[Path], ReadStored | None] = lambda path: None  # and for its weights


RUNNERS = {
    "onnxruntime": Runner(lambda path, inputs, options: OrtTrace(load_mapped(path), inputs, options)),
    "openvino": Runner(OpenVinoTrace, is_ir, ".bin", {"INFERENCE_PRECISION_HINT": "f32"}),
    "tflite": Runner(
        TfliteTrace,
        is_tflite,
        load_float=load_float_model,
        load_stored=lambda path: Flatbuffer(path).stored_operands,
    ),
}


def find_native_runner(path: Path) -> Runner | None:
    """The runtime whose own format the file is in; None for ONNX."""
    return next((runner for runner in RUNNERS.values() if runner.owns_format(path)), None)


def choose_runner(options: RunOptions) -> Runner:
    if options.runtime not in RUNNERS:
        raise TracediffError(f"Unknown --runtime {options.runtime!r}. Choose from {', '.join(RUNNERS)}.")
    return RUNNERS[options.runtime]


def run_model(path: Path, inputs: Inputs, options: RunOptions) -> LiveTrace:
    chosen = choose_runner(options)
    return (find_native_runner(path) or chosen).open(path, inputs, options)


def list_model_files(path: Path) -> list[Path]:
    """A model's own file, and those that hold its weights."""
    if (runner := find_native_runner(path)) and runner.weights_suffix:
        return [path, path.with_suffix(runner.weights_suffix)]
    with suppress(TracediffError):  # it is no ONNX model, or a broken one that the command will report
        return [path, *load_model(path).weight_files]
    return [path]
