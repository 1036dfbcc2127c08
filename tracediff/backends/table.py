"""Choose the runtime for a model, and run it, with AIMET's encodings if it has any.

A new runtime is a LiveTrace and a row here.
"""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tracediff.backends.live import LiveTrace
from tracediff.backends.openvino import OpenVinoTrace, is_ir
from tracediff.backends.options import RunOptions
from tracediff.backends.ort import OrtTrace
from tracediff.backends.tflite.flatbuffer import is_tflite
from tracediff.backends.tflite.trace import TfliteTrace
from tracediff.base.errors import TracediffError, collect_warnings, merge_warnings, warn
from tracediff.data.inputs.samples import Inputs
from tracediff.data.traces.trace import TraceInfo
from tracediff.graph.encodings import apply_encodings, find_encodings
from tracediff.graph.expose import save_model
from tracediff.graph.mapped_weights import list_weight_files, load_mapped
from tracediff.graph.model import Model, file_sha256

NO_ENCODINGS = Path("none")
Runnable = Model | Path  # an ONNX model, or a file in a runtime's own format


class Runner(NamedTuple):
    open: Callable[[Path, Inputs, RunOptions], LiveTrace]
    owns_format: Callable[[Path], bool] = lambda path: False  # whether only this runtime can read a file
    float32_options: Mapping[str, str] = {}  # which keep its CPU from lower precision


RUNNERS = {
    "onnxruntime": Runner(lambda path, inputs, options: OrtTrace(load_mapped(path), inputs, options)),
    "openvino": Runner(OpenVinoTrace, is_ir, {"INFERENCE_PRECISION_HINT": "f32"}),
    "tflite": Runner(TfliteTrace, is_tflite),
}


def find_native_runner(path: Path) -> Runner | None:
    """The runtime whose own format the file is in; None for ONNX."""
    return next((runner for runner in RUNNERS.values() if runner.owns_format(path)), None)


def choose_runner(options: RunOptions, model: Runnable | None = None) -> Runner:
    """Choose the runtime that owns the model's format, or else the one that the user named."""
    if options.runtime not in RUNNERS:
        raise TracediffError(f"Unknown --runtime {options.runtime!r}. Choose from {', '.join(RUNNERS)}.")
    return (find_native_runner(model) if isinstance(model, Path) else None) or RUNNERS[options.runtime]


def load_runnable(path: Path) -> Runnable:
    return path if find_native_runner(path) else load_mapped(path)


def list_model_files(path: Path) -> list[Path]:
    """A model's own file, and those that hold its weights."""
    return [path, path.with_suffix(".bin")] if is_ir(path) else [path, *list_weight_files(path)]


def choose_encodings(model: Path, given: Path | None) -> Path | None:
    """The file that the user named, or else the one beside the model."""
    if given == NO_ENCODINGS or (given is None and find_native_runner(model)):
        return None
    if given and (given.suffix.lower() == ".onnx" or find_native_runner(model)):
        raise TracediffError(
            f"--encodings takes AIMET's .encodings file for a float ONNX model, or a QDQ model for a vendor's dump, "
            f"but found {given.name} for {model.name}. Leave it out."
        )
    if given is None and (given := find_encodings(model)):
        warn(
            "encodings",
            f"{model.name} was taken as the quantized model that {given.name} beside it describes. "
            "For the float model, add --encodings none.",
        )
    return given


def load_encoded(path: Path, encodings: Path | None) -> Model:
    """Load an ONNX model, with the `encodings` that the user named or that lie beside it."""
    model = load_mapped(path)
    return apply_encodings(model, chosen) if (chosen := choose_encodings(path, encodings)) else model


def run_model(given: Runnable, encodings: Path | None, inputs: Inputs, options: RunOptions) -> LiveTrace:
    """Run any model, with the `encodings` that the user named or that lie beside it."""
    path = given if isinstance(given, Path) else given.path
    with collect_warnings() as warnings:
        encodings = choose_encodings(path, encodings)
        model = apply_encodings(given, encodings) if encodings and isinstance(given, Model) else None
    if not (model and encodings):
        if isinstance(given, Model) and options.runtime == RunOptions.runtime:
            return OrtTrace(given, inputs, options)
        return choose_runner(options, given).open(path, inputs, options)
    trace = run_loaded(model, inputs, options)
    record = {"name": encodings.name, "sha256": file_sha256(encodings)}
    trace.info = replace(
        trace.info,
        path=path,
        model_path=path.absolute(),
        model_sha256=file_sha256(path),
        runtime=trace.info.runtime | {"encodings": record},
        warnings=merge_warnings(warnings, trace.info.warnings),
    )
    return trace


def run_loaded(model: Model, inputs: Inputs, options: RunOptions) -> LiveTrace:
    """Run a model that no file holds."""
    if options.runtime == RunOptions.runtime:
        return OrtTrace(model, inputs, options)
    with tempfile.TemporaryDirectory() as scratch, collect_warnings():  # other runtimes read a file
        save_model(model, path := Path(scratch, model.path.name))
        trace = choose_runner(options).open(path, inputs, options)
    trace.onnx_model = model
    return trace


def restore_encodings(model: Model, info: TraceInfo) -> Model | None:
    """The model as a saved trace ran it; None if its encodings are no longer beside it."""
    if not isinstance(record := info.runtime.get("encodings"), dict):
        return model
    path = model.path.parent / Path(str(record.get("name"))).name
    if path.is_file() and file_sha256(path) == record.get("sha256"):
        return apply_encodings(model, path)
    warn(
        "missing-encodings",
        f"The trace {info.path.name} was made with {path.name}, which has changed or is not beside "
        f"{model.path.name}. So no changes to the model could be tried.",
    )
    return None
