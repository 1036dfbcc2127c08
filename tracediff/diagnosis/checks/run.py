"""Choose the checks that suit a file and a target."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tracediff.backends.options import RunOptions, plain_options
from tracediff.backends.table import NO_ENCODINGS, choose_encodings
from tracediff.base.errors import TracediffError, pluralize, warn
from tracediff.base.wrong_files import refuse_lfs_pointer, refuse_other_format
from tracediff.data.inputs.samples import Inputs
from tracediff.data.traces.statistics import gather_statistics
from tracediff.diagnosis.checks import fp16
from tracediff.diagnosis.checks.dpu_caffe import check_caffemodel, check_fix_info, check_prototxt
from tracediff.diagnosis.checks.dpu_onnx import check_onnx
from tracediff.diagnosis.checks.hazards import HAZARDS, find_hazards
from tracediff.diagnosis.checks.result import NOT_CHECKED, WARNING, CheckResult, Finding
from tracediff.graph.encodings import apply_encodings
from tracediff.graph.model import Model, bodies, load_model
from tracediff.graph.quantized import QuantizedGraph
from tracediff.sources import OpenOptions, open_source

_CAFFE_READERS = {".caffemodel": check_caffemodel, ".prototxt": check_prototxt}
_CAFFE_READERS |= dict.fromkeys((".txt", ".csv", ".tsv", ".log"), check_fix_info)
_NOT_ENOUGH = {
    ".json": "vai_q_pytorch's quant_info.json does not say which weights belong to which output",
    ".xml": "OpenVINO models are not checked",
}


def check_file(
    path: Path, target: str | None, inputs: Inputs | None, options: RunOptions, encodings: Path | None = None
) -> CheckResult:
    """Check a file for a `target`: "dpu", "fp16", or None for the hazards of quantization in general."""
    suffix = path.suffix.lower()
    if not path.is_file():
        refuse_other_format(path)
        state = "is a folder" if path.is_dir() else "does not exist"
        raise TracediffError(f"{path} {state}. Give an ONNX model, deploy.caffemodel or quantize_info.txt.")
    refuse_lfs_pointer(path)
    if suffix in _NOT_ENOUGH:
        raise TracediffError(f"Cannot check {path}: {_NOT_ENOUGH[suffix]}. Give the model as ONNX.")
    if suffix not in _CAFFE_READERS:
        model = load_model(path)
        if target != "fp16" and (encodings := choose_encodings(path, encodings)):
            model = apply_encodings(model, encodings)
        result = _check_model(model, target, inputs, options)
    elif target == "fp16":
        raise TracediffError(f"--for fp16 needs an ONNX model, but found {path}. Try --for dpu.")
    else:
        result = _CAFFE_READERS[suffix](path)
    if inputs and target != "fp16":
        warn("unused-inputs", "Only --for fp16 runs the model, so -i was not used.")
    return result


def _check_model(model: Model, target: str | None, inputs: Inputs | None, options: RunOptions) -> CheckResult:
    try:
        with np.errstate(all="ignore"):
            if target == "fp16":
                result = _check_fp16(model, inputs, options)
            else:
                result = check_onnx(QuantizedGraph(model)) if target == "dpu" else _check_hazards(model)
    except (IndexError, ValueError) as error:  # no runtime has vouched for this graph
        raise TracediffError(
            f"{model.path} is not a valid model: a node lacks an input, or a weight or scale has the wrong "
            f"size ({error}). Export or copy it again."
        ) from error
    if model.proto.functions or any(any(bodies(node)) for node in model.proto.graph.node):
        warn("not-checked", "The nodes inside If, Loop and Scan bodies and local functions were not checked.")
    return result


def _check_hazards(model: Model) -> CheckResult:
    scope = f"Checked {pluralize(len(model.topology.nodes), 'node')} for {len(HAZARDS)} known hazards."
    if not model.topology.is_quantized:
        scope += " This is a float model, and most hazards show only in the quantized one."
    return CheckResult(list(find_hazards(QuantizedGraph(model))), scope)


def _check_fp16(model: Model, inputs: Inputs | None, options: RunOptions) -> CheckResult:
    findings = list(fp16.check_constants(model))
    if inputs is None:
        evidence = "Computed tensors were not checked for overflow."
        advice = "That needs real inputs: give them with -i."
        findings.append(Finding(NOT_CHECKED, WARNING, None, None, evidence, advice))
        return CheckResult(findings, "Checked the constants against the range of float16.")
    if options.runtime != RunOptions.runtime:
        warn("unused-option", f"--for fp16 needs every tensor in float32, so {options.runtime} was not used.")
        options = plain_options(options)
    unfused = replace(options, opt_level="none")
    trace = open_source(model.path, OpenOptions(inputs, run=unfused, encodings=NO_ENCODINGS))
    for record in trace.info.warnings:
        warn(record.code, record.message)
    statistics = gather_statistics(trace, options.max_memory, count_levels=False)
    masks = {finding.tensor for finding in findings if finding.code == "fp16-mask" and finding.tensor}
    scope = (
        f"Checked the constants, and {pluralize(len(statistics), 'tensor')} on {pluralize(len(inputs), 'sample')}, "
        "against the range of float16. Inside an operator, only a norm's squares are seen."
    )
    computed = [*fp16.check_tensors(model, statistics, masks), *fp16.check_norms(model, statistics)]
    return CheckResult([*computed, *findings], scope)
