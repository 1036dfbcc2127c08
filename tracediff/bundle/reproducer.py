"""The smallest reproducer: one layer as its own model, with its real inputs and both outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from tracediff.bundle import submodel
from tracediff.diff.result import LayerValues, Report, ReportData
from tracediff.errors import TracediffError, pluralize
from tracediff.graph.model import Model
from tracediff.graph.rewrite import extract_part
from tracediff.numerics.metrics import snr_between
from tracediff.runners.options import RunOptions
from tracediff.runners.session import Session
from tracediff.support.arrays import Array, Tensors, is_numeric

_MOST_MATRICES = 4  # beyond that a "layer" is a stretch of the model
_MOST_WEIGHTS = 1 << 28  # a gigabyte of float32; no ticket takes that, and ONNX stops at two
_SAME_DB = 60.0


class NotIncluded(Exception):
    """Why a model is not in the bundle."""


@dataclass(frozen=True)
class Reproducer:
    tensor: str
    inputs: Tensors
    expected: Array
    observed: Array
    model: onnx.ModelProto
    weights: int  # values stored in `model`
    all_weights: int  # and in the whole float model
    model_inputs: Sequence[str]  # where the layer reads one of these, the bundle holds a user's sample


def cut_reproducer(report: Report) -> Reproducer:
    """The first culprit, or with none the leading suspect."""
    tensor = next(iter(report.run.get("culprits", ())), report.rows[0].tensor)
    data = report.data
    if report.verdict.status == "ok":
        raise NotIncluded("the candidate agrees with the reference, so there is no fault to reproduce")
    if data is None or data.float_model is None:
        raise NotIncluded("no float model was replayed. Leave out --fast, and name that model with --model")
    whole = data.float_model
    if tensor in whole.topology.inputs:
        raise NotIncluded(f"the error is already in the model's input {tensor}, before any layer")
    view = data.layers[tensor].values if tensor in data.layers else None
    if view is None or view.replayed is None or not all(map(is_numeric, view.inputs.values())):
        raise NotIncluded(f"{tensor} could not be replayed on its own inputs")
    part = _part(whole, tensor, view.inputs)
    weights, all_weights = (sum(map(math.prod, submodel.weight_shapes(m.proto))) for m in (part, whole))
    matrices = len(submodel.matrix_sizes(part.proto))
    if matrices > _MOST_MATRICES or (matrices > 1 and weights > all_weights / 2):
        raise NotIncluded(
            f"the layer that ends at {tensor} spans {pluralize(len(part.topology.nodes), 'node')}, and would give "
            f"away {weights / all_weights:.0%} of the model's weights. Dump more tensors to narrow it down"
        )
    if weights > _MOST_WEIGHTS:
        raise NotIncluded(f"the layer that ends at {tensor} holds {weights:,} weights, too many to send")
    model = submodel.standalone(part, view.inputs, {tensor: view.replayed})
    _run(replace(part, proto=model), view.inputs)
    observed = view.unscaled.astype(view.replayed.dtype)
    return Reproducer(
        tensor, view.inputs, view.replayed, observed, model, weights, all_weights, whole.topology.inputs
    )


def cut_candidate(report: Report, found: Reproducer) -> tuple[onnx.ModelProto, str]:
    """The candidate's own layer on the same data set, and a sentence on how well it reproduces the fault."""
    data = report.data
    if data is None or data.candidate_model is None:
        raise NotIncluded("the candidate is not an ONNX model at hand")
    whole, view = data.candidate_model, data.layers[found.tensor].values
    theirs = {row.tensor: row.candidate_tensor for row in report.rows}
    target = theirs[found.tensor]
    nodes, sources = whole.topology.upstream([target], set(theirs.values()))
    inputs = {name: theirs[name] for name in found.inputs if theirs.get(name) in sources}
    if not nodes or set(inputs.values()) != set(sources) or not _holds_the_same(data, view, inputs):
        raise NotIncluded("the candidate's layer reads other inputs than the float layer")
    part = _part(whole, target, {name: view.stored[name] for name in sources})
    if sum(submodel.matrix_sizes(part.proto)) > 2 * found.weights:
        raise NotIncluded("the candidate's layer holds the weights of other layers too")
    outputs = {found.tensor: found.expected}
    part = submodel.with_real_ends(part, whole, inputs, (found.tensor, target), view.stored, outputs)
    model = submodel.standalone(part, found.inputs, outputs)
    return model, _fidelity(replace(part, proto=model), found)


def _fidelity(candidate: Model, found: Reproducer) -> str:
    """A runtime may fuse a layer by itself that it left unfused in the whole model, so both ways are tried."""
    fused, unfused = (_run(candidate, found.inputs, level)[found.tensor] for level in ("all", "none"))
    if fused.shape != found.observed.shape:
        raise NotIncluded("the candidate's layer gives its result in another shape than the float layer")
    if (agreement := snr_between(found.observed, fused)) >= _SAME_DB:
        return "Run on this CPU, candidate.onnx gives the observed output."
    if snr_between(found.observed, unfused) >= _SAME_DB:
        return "Run on this CPU with graph optimizations off, candidate.onnx gives the observed output."
    return (
        f"Run on this CPU, candidate.onnx matches the observed output to only {agreement:.1f} dB. "
        "The provider, its settings, or fusion with neighbouring layers may explain the rest."
    )


def _part(whole: Model, tensor: str, inputs: Tensors) -> Model:
    part = extract_part(whole, [tensor], {name: values.dtype for name, values in inputs.items()})
    submodel.drop_unused_functions(part.proto)
    return part


def _holds_the_same(data: ReportData, view: LayerValues, inputs: dict[str, str]) -> bool:
    """Not so where the candidate keeps an input transposed, or rescaled by channel."""
    for ours, theirs in inputs.items():
        if theirs not in view.stored:
            return False
        params = None if data.candidate.holds_real_values else data.candidate.quantizations.get(theirs)
        real = params.dequantize(view.stored[theirs]) if params else view.stored[theirs]
        if not np.array_equal(real.astype(view.inputs[ours].dtype), view.inputs[ours], equal_nan=True):
            return False
    return True


def _run(model: Model, inputs: Tensors, opt_level: str = "all") -> Tensors:
    """Nothing goes into the bundle that has not run by itself."""
    try:
        return Session(model, RunOptions(opt_level=opt_level)).run(inputs)
    except TracediffError as error:
        raise NotIncluded(f"plain onnxruntime cannot run the layer by itself ({error})") from error
