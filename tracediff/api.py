"""The public functions. They check their arguments, so that all bad input raises TracediffError."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tracediff.backends.insides import include_insides
from tracediff.backends.options import RunOptions
from tracediff.backends.session import releasing_arena
from tracediff.backends.table import find_native_runner, load_encoded
from tracediff.backends.toolchain.builder import ToolchainOptions, make_toolchain
from tracediff.base.errors import (
    TracediffError,
    check_type,
    collect_warnings,
    explain_system_errors,
    merge_warnings,
    to_list,
)
from tracediff.base.paths import PathLike, to_path
from tracediff.base.wrong_files import refuse_archive, refuse_other_format
from tracediff.data.inputs.finding import Given, find_inputs
from tracediff.data.inputs.images import Preprocessing
from tracediff.data.inputs.samples import NO_INPUTS, Inputs
from tracediff.data.traces.folder import SavedTrace, is_trace
from tracediff.data.traces.trace import Trace
from tracediff.data.traces.writer import check_target, save_trace
from tracediff.diagnosis.comparison import compare_with_toolchain, run_comparison
from tracediff.diagnosis.result import Report
from tracediff.diagnosis.run import CompareOptions
from tracediff.graph.expose import save_model, select_names
from tracediff.graph.mapped_weights import load_mapped
from tracediff.graph.model import UNTIL_EXIT, ModelSource, to_model_path
from tracediff.judging.kinds import parse_choices
from tracediff.judging.user_metric import Function, make_metric
from tracediff.pairing.dumps.readers.table import is_dump_file
from tracediff.pairing.eager.recording import is_module, name_failing_module
from tracediff.repair.goal import RepairOptions, load_remedy
from tracediff.repair.listing import ListResult, search_list
from tracediff.repair.result import RepairResult
from tracediff.repair.run import repair
from tracediff.report.exports import write_settings
from tracediff.report.outputs import check_outputs
from tracediff.sources import (
    OpenOptions,
    Source,
    find_recorded_inputs,
    is_model,
    load_traced_model,
    open_source,
)
from tracediff.streams import open_to_dump

if TYPE_CHECKING:
    import torch

State = str | Sequence[str] | Mapping[str, str] | None


@contextmanager
def _guard() -> Iterator[None]:
    """Explain system errors, and keep numpy from warning of NaN and overflow, which are findings here."""
    with explain_system_errors(), np.errstate(all="ignore"), releasing_arena():
        yield


@_guard()
def dump(
    model: ModelSource,
    inputs: Given | Inputs,
    output: PathLike,
    *,
    format: str = "npy",
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    force: bool = False,
    preprocessing: Preprocessing | str | None = None,
    options: RunOptions | None = None,
    encodings: PathLike | None = None,
    state: State = None,
) -> Trace:
    """Run `model` on `inputs` (paths, or feed dicts), and save its tensors in the folder `output`."""
    folder, options = to_path("output", output), _check_options(options)
    include, exclude = to_list("include", include, str, "globs"), to_list("exclude", exclude, str, "globs")
    check_type("format", format, str, "a name such as 'npy'")
    check_type("force", force, int | np.bool_ | None, "True or False")
    samples = _find_inputs(inputs, preprocessing)
    check_target(folder, force, samples.paths)
    path = to_model_path("model", model, UNTIL_EXIT)
    trace = open_to_dump(path, _to_encodings(encodings), samples, options, _to_state(state))
    whole = include_insides(trace)
    ends = [spec.name for spec in trace.specs] + trace.outputs
    names = select_names(whole.names, include, exclude, kept=ends)
    return save_trace(whole, names, folder, format, options.max_memory, force)


@_guard()
def open_trace(path: PathLike, model: ModelSource | None = None) -> Trace:
    """Open a saved trace, or a vendor's dump with the float `model` that gives its names and shapes."""
    if is_model(source := to_path("path", path)):
        refuse_other_format(source)
        refuse_archive(source)
        raise TracediffError(
            f"Expected a trace folder or a vendor's dump, but {path} is a file. Dump it first."
        )
    # A Trace reads its files when asked, which may be after a change of directory.
    model = None if model is None else to_model_path("model", model, UNTIL_EXIT).absolute()
    return open_source(source.absolute(), OpenOptions(model=model))


@_guard()
def compare(
    reference: "ModelSource | Trace | torch.nn.Module",
    candidate: ModelSource | Trace | None = None,
    inputs: Given | None = None,
    model: ModelSource | None = None,
    *,
    baseline: ModelSource | Trace | None = None,
    fast: bool = False,
    preprocessing: Preprocessing | str | None = None,
    options: RunOptions | None = None,
    judge: str | Sequence[str] | Mapping[str, str | None] | None = None,
    encodings: PathLike | None = None,
    diagnose: int | None = None,
    metric: Function | str | None = None,
    labels: PathLike | Mapping[str, Any] | Sequence[Any] | None = None,
    evaluate: str | Sequence[str] | None = None,
    max_drop: float | str | None = None,
    lower_is_better: bool = False,
    state: State = None,
    generate: int | None = None,
    toolchain: str | Sequence[str] | None = None,
    calibration: Given | None = None,
    max_builds: int | None = None,
    build_timeout: float | None = None,
    reference_toolchain: str | Sequence[str] | None = None,
    target: str | None = None,
) -> Report:
    """Rank the layers of `candidate` by blame. Each side is a model, a trace or a vendor's dump.

    The reference may also be the PyTorch module that the candidate was exported from.
    With a `baseline`, an earlier candidate, they are ranked by how much worse they got.
    `judge` names the outputs that count, each as "GLOB" or "GLOB=KIND".
    `encodings` is the candidate's file from AIMET, or the quantized model that a dump was made from.
    Of many samples, all are judged, and `diagnose` so many are traced.
    `metric(outputs, expected)`, `labels` or the command `evaluate` give a figure that decides the verdict.
    `generate` judges so many tokens of greedy decoding after each prompt.
    With a `toolchain`, a command, the candidate is what that builds from the reference.
    """
    check_type("fast", fast, int | np.bool_ | None, "True or False")
    if is_module(candidate):
        raise TracediffError(
            "A PyTorch module can only be the reference. Give it first, and its export second."
        )
    calibrating = _find_any_inputs(calibration, preprocessing)
    building = make_toolchain(
        toolchain, calibrating, max_builds, build_timeout, reference_toolchain, [candidate, baseline]
    )
    task = make_metric(metric, labels, evaluate, max_drop, lower_is_better)
    wanted = CompareOptions(
        fast,
        judge=parse_choices(judge),
        diagnose=diagnose,
        metric=task,
        state=_to_state(state),
        generate=generate,
    )
    with ExitStack() as files:
        model = None if model is None else to_model_path("model", model, files)
        opening = OpenOptions(
            None, model, _check_options(options, target), encodings=_to_encodings(encodings)
        )
        if building:
            path = to_model_path("reference", reference, files)
            samples = _find_any_inputs(inputs, preprocessing)
            return compare_with_toolchain(path, building, replace(opening, inputs=samples), wanted)
        candidate = _to_source("candidate", candidate, files)
        baseline = None if baseline is None else _to_source("baseline", baseline, files)
        if is_module(reference):
            trusted, samples = _record(reference, model or candidate, inputs, preprocessing, files)
        else:
            samples = _find_any_inputs(inputs, preprocessing)
            trusted = _to_source("reference", reference, files)
        return run_comparison(trusted, candidate, baseline, replace(opening, inputs=samples), wanted)


@_guard()
def fix(
    float_model: ModelSource,
    quantized: ModelSource | None = None,
    inputs: Given | Inputs | None = None,
    output: PathLike | None = None,
    *,
    target_snr: float | None = None,
    max_float: float | None = None,
    time_limit: float | None = None,
    preprocessing: Preprocessing | str | None = None,
    options: RunOptions | None = None,
    judge: str | Sequence[str] | Mapping[str, str | None] | None = None,
    encodings: PathLike | None = None,
    metric: Function | str | None = None,
    labels: PathLike | Mapping[str, Any] | Sequence[Any] | None = None,
    evaluate: str | Sequence[str] | None = None,
    max_drop: float | str | None = None,
    lower_is_better: bool = False,
    state: State = None,
    generate: int | None = None,
    toolchain: str | Sequence[str] | None = None,
    calibration: Given | None = None,
    max_builds: int | None = None,
    build_timeout: float | None = None,
    target: str | None = None,
    max_latency: float | None = None,
    max_size: float | None = None,
    plan: PathLike | None = None,
    remedy: int | None = None,
) -> RepairResult | ListResult:
    """Repair `quantized`, write the result to `output`, and prove it on held-out samples.

    With a `toolchain`, the result is the shortest list of layers for it to keep.
    """
    if inputs is None:
        raise TracediffError(NO_INPUTS)
    calibrating = _find_any_inputs(calibration, preprocessing)
    building = make_toolchain(toolchain, calibrating, max_builds, build_timeout, None, [quantized])
    check_type("remedy", remedy, Integral | None, "a remedy's number")
    check_type("target_snr", target_snr, Real | None, "a number")
    check_type("time_limit", time_limit, Real | None, "a number")
    check_type("max_latency", max_latency, Real | None, "a number")
    check_type("max_size", max_size, Real | None, "a number")
    check_type("max_float", max_float, Real | None, "a percentage")
    task = make_metric(metric, labels, evaluate, max_drop, lower_is_better)
    wanted = RepairOptions(
        target_snr,
        max_float,
        _check_options(options, target),
        parse_choices(judge),
        time_limit,
        task,
        _to_state(state),
        generate,
        max_latency,
        max_size,
        load_remedy(None if plan is None else to_path("plan", plan), remedy),
    )
    path, written = to_model_path("float_model", float_model, UNTIL_EXIT), to_path("output", output)
    samples, scales = _find_inputs(inputs, preprocessing), _to_encodings(encodings)
    if building:
        check_outputs([written], [path, *building.list_sources()], samples)
        opening = OpenOptions(samples, run=wanted.options, encodings=scales)
        return _write_list(path, building, opening, wanted, written)
    candidate = to_model_path("quantized", quantized, UNTIL_EXIT)
    check_outputs([written], [path, candidate, scales], samples)
    with collect_warnings() as of_files:
        models = load_mapped(path), load_encoded(candidate, scales)
        result = repair(*models, samples, wanted, lambda best: save_model(best, written))
    return replace(result, warnings=list(merge_warnings(of_files, result.warnings)))


def _write_list(
    model: Path, toolchain: ToolchainOptions, options: OpenOptions, wanted: RepairOptions, output: Path
) -> ListResult:
    if output.suffix.lower() == ".onnx":
        raise TracediffError(
            f"With --toolchain, fix writes a list and no model, so not {output}. Name a .json file."
        )
    result = search_list(model, toolchain, options, wanted)
    warnings = write_settings(output, "keep", result.settings, result.basis, model)
    return replace(result, warnings=[*result.warnings, *warnings])


def _record(
    module: object,
    source: Path | Trace,
    inputs: Given | None,
    preprocessing: Preprocessing | str | None,
    comparing: ExitStack,
) -> tuple[Source, Inputs | None]:
    """Run a module on the inputs of its export, which `source` is or leads to."""
    from tracediff.pairing.eager.record import record_module

    if isinstance(source, Path) and is_trace(source):
        source = SavedTrace(source)
    given: Given | Inputs | None = inputs
    if isinstance(source, Trace):
        export, given = load_traced_model(source), find_recorded_inputs(source) if inputs is None else inputs
    else:
        is_other = source.is_dir() or is_dump_file(source) or find_native_runner(source)
        export = None if is_other else load_mapped(source)
    if export is None:
        raise TracediffError(
            "A module is compared through its ONNX export, and the candidate is no ONNX model. Name that export "
            "with model=."
        )
    if given is None:
        raise TracediffError("A module needs inputs to run. Give a tensor, or a list of them, as inputs.")
    recording, samples = record_module(module, export, given, _check_preprocessing(preprocessing))
    comparing.enter_context(name_failing_module(export, recording.modules))
    return recording, samples


def _to_source(name: str, given: object, files: ExitStack) -> Path | Trace:
    return given if isinstance(given, Trace) else to_model_path(name, given, files)


def _to_state(given: State) -> list[str]:
    if isinstance(given, Mapping):
        return [f"{output}={name}" for output, name in given.items()]
    return to_list("state", given or (), str, '"OUT=IN" or "none"')


def _to_encodings(given: PathLike | None) -> Path | None:
    return None if given is None else to_path("encodings", given)


def _find_inputs(inputs: Given | Inputs, preprocessing: Preprocessing | str | None) -> Inputs:
    preprocessing = _check_preprocessing(preprocessing)
    return inputs if isinstance(inputs, Inputs) else find_inputs(inputs, preprocessing)


def _find_any_inputs(inputs: Given | None, preprocessing: Preprocessing | str | None) -> Inputs | None:
    return None if inputs is None else _find_inputs(inputs, preprocessing)


def _check_preprocessing(preprocessing: Preprocessing | str | None) -> Preprocessing | None:
    check_type(
        "preprocessing", preprocessing, Preprocessing | str | None, "a Preprocessing or a preset's name"
    )
    return Preprocessing(preprocessing) if isinstance(preprocessing, str) else preprocessing


def _check_options(options: RunOptions | None, target: str | None = None) -> RunOptions:
    check_type("options", options, RunOptions | None, "a RunOptions")
    options = options or RunOptions()
    return options if target is None else replace(options, target=target)
