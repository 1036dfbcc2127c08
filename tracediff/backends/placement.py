"""Which nodes and options a provider really took. onnxruntime hands other nodes to the CPU, and does not say so."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

import onnx.parser

from tracediff.backends.options import RunOptions
from tracediff.backends.providers import CPU, provider_name
from tracediff.backends.saturation import can_saturate, describe_cpu
from tracediff.backends.session import ERRORS, VERSION, WARNINGS, Session, read_log
from tracediff.base.errors import TracediffError, first_few, pluralize, warn
from tracediff.graph.model import Model
from tracediff.graph.ops import CONVERSIONS, LINEAR_OPS, MOVES, float_op

_NO_WORK = CONVERSIONS | MOVES | {"MemcpyFromHost", "MemcpyToHost"}
_EMPTY_MODEL = '<ir_version: 8, opset_import: ["" : 13]> g (float[1] x) => (float[1] y) { y = Identity(x) }'
_REFUSAL = re.compile("invalid|not valid|unknown|unrecognized", re.IGNORECASE)


def warn_of_refused_options(model: Model, options: RunOptions) -> None:
    if options.provider_options:
        empty = replace(model, proto=onnx.parser.parse_model(_EMPTY_MODEL))  # the real one compiles for long
        for line in dict.fromkeys(filter(_REFUSAL.search, read_log(empty, options, WARNINGS))):
            warn("unused-option", f"{provider_name(options)} logged: {line}. Check --provider-option.")


def record_placement(model: Model, options: RunOptions, session: Session) -> dict[str, Any]:
    """What a trace records of the nodes that compute. Refuse a provider that took none of them."""
    provider, placed = provider_name(options), session.list_placed()
    if placed is None:
        warn(
            "unknown-placement",
            f"onnxruntime {VERSION} does not tell which nodes {provider} took, so some or all may have run on the "
            "CPU. A newer one does.",
        )
        return {}
    working = [node for node in placed if node.op not in _NO_WORK] or placed
    taken, left = ([node for node in working if (node.provider == CPU) == on_cpu] for on_cpu in (False, True))
    kinds = first_few(f"{count} {op}" for op, count in Counter(node.op for node in left).most_common())
    if left and not taken:
        raise TracediffError(
            f"{provider} took none of the nodes of {model.path.name} ({kinds}), so the run would only be the CPU's. "
            + _advise(model, options)
        )
    if left:
        has_products = model.topology.is_quantized and any(float_op(node.op) in LINEAR_OPS for node in left)
        saturates = has_products and can_saturate({"cpu": describe_cpu()}, is_left_to_cpu=True)
        warn(
            "cpu-fallback",
            f"{provider} took {len(taken)} of the {pluralize(len(working), 'computing node')} of {model.path.name}. "
            f"The rest ran on the CPU: {kinds}."
            + " Its integer kernels can saturate, so an error of this run need not be the device's."
            * saturates,
        )
    return {
        "provider_nodes": [node.name or node.op for node in taken],
        "cpu_nodes": [node.name or node.op for node in left],
    }


def _advise(model: Model, options: RunOptions) -> str:
    if logged := read_log(model, options, ERRORS):
        return f"It logged: {logged[0]}. Check --provider-option."
    if any(spec.shape is None or None in spec.shape for spec in model.inputs):
        return (
            "The model's inputs have open sizes, which many devices refuse. Fix them with "
            "python -m onnxruntime.tools.make_dynamic_shape_fixed."
        )
    return "Check --provider-option, and which operators and types the provider supports."
