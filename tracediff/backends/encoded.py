"""Run a float model with AIMET's encodings, as the QDQ model that they describe."""

import tempfile
from dataclasses import replace
from pathlib import Path

from tracediff.backends.live import LiveTrace
from tracediff.backends.options import RunOptions
from tracediff.backends.ort import OrtTrace
from tracediff.backends.table import choose_runner, find_native_runner, run_model
from tracediff.base.errors import TracediffError, collect_warnings, merge_warnings, warn
from tracediff.data.inputs.samples import Inputs
from tracediff.data.traces.trace import TraceInfo
from tracediff.graph.encoded_model import apply_encodings, find_encodings
from tracediff.graph.expose import save_model
from tracediff.graph.mapped_weights import load_mapped
from tracediff.graph.model import Model, file_sha256

NO_ENCODINGS = Path("none")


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
    return apply_encodings(model, found) if (found := choose_encodings(path, encodings)) else model


def run_encoded(path: Path, encodings: Path | None, inputs: Inputs, options: RunOptions) -> LiveTrace:
    """Run any model, with the `encodings` that the user named or that lie beside it."""
    with collect_warnings() as warnings:
        encodings = choose_encodings(path, encodings)
        model = encodings and apply_encodings(load_mapped(path), encodings)
    if not (model and encodings):
        return run_model(path, inputs, options)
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
