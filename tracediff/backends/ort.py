"""An ONNX model running in onnxruntime, as a Trace."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from onnx import TensorProto

from tracediff.backends.live import LiveTrace, plain_feed
from tracediff.backends.options import RunOptions
from tracediff.backends.ort_fusion import TracedModel, trace_after_fusion, trace_as_given
from tracediff.backends.providers import CPU, describe_provider, list_unknown_options, provider_name
from tracediff.backends.session import (
    ERRORS,
    VERSION,
    WARNINGS,
    Run,
    Session,
    can_saturate,
    describe_cpu,
    needs_rounding,
    parse_probe,
    read_log,
)
from tracediff.base.arrays import Array, Kept, Spool, Tensors, is_numeric
from tracediff.base.errors import TracediffError, collect_warnings, first_few, pluralize, warn
from tracediff.base.resources import find_chunk_budget
from tracediff.data.inputs.samples import Inputs
from tracediff.data.traces.trace import ReadSample, TraceInfo
from tracediff.graph.emulation import is_random
from tracediff.graph.model import Model, bodies
from tracediff.graph.ops import CONVERSIONS, LINEAR_OPS, MOVES, float_op
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.rewrite import (
    declare_inputs,
    expose_tensors,
    extract_part,
    list_traceable,
    prevent_fusion,
    size_name,
)
from tracediff.graph.shapes import estimate_sizes, infer_types
from tracediff.graph.topology import Node

_BYTES_OF_A_GUESS = 32  # that one guessed value may turn out to take, with its copies

_KEPT_IN_MEMORY = 0.125  # of a chunk's budget

_NO_WORK = CONVERSIONS | MOVES | {"MemcpyFromHost", "MemcpyToHost"}
_EMPTY_GRAPH = "g (float[1] x) => (float[1] y) { y = Identity(x) }"
_REFUSAL = re.compile("invalid|not valid|unknown|unrecognized", re.IGNORECASE)


class Pieces:
    """Runs a model piece by piece. What one hands on is kept, so that the next need not start from the inputs."""

    def __init__(
        self, model: Model, options: RunOptions, filter_plain: Callable[[Collection[str]], list[str]]
    ) -> None:
        """`filter_plain` keeps the tensors that surely hold plain numbers."""
        self._model, self._options, self._filter_plain = model, options, filter_plain
        self._spool = Spool(_KEPT_IN_MEMORY * find_chunk_budget(options.max_memory, is_rerun=False))
        self._kept = defaultdict[int, dict[str, Kept]](dict)  # by sample

    def reader(self, names: Sequence[str], among: Collection[str]) -> Callable[[int, Tensors], Tensors]:
        """Make a function from a sample and its feed to `names`. Pieces meet only at the tensors `among` all."""
        topology, sessions = self._model.topology, dict[object, tuple[Session, list[str]]]()

        def read(sample: int, feed: Tensors) -> Tensors:
            kept = self._kept[sample]
            wanted = [name for name in names if name not in kept]
            nodes, sources = topology.upstream(wanted, kept)
            values = {name: kept[name]() for name in [*names, *sources] if name in kept}
            if not wanted:
                return values
            if (key := (*wanted, None, *sorted(sources))) not in sessions:
                inside = set(nodes)
                computed = [name for node in nodes for name in node.outputs if name in among]
                handed_on = [
                    name
                    for name in computed
                    if name in topology.outputs or not inside.issuperset(topology.consumers(name))
                ]
                fed = {name: values[name] for name in sources if name in values}
                sessions[key] = self._compile([*wanted, *handed_on], fed, computed), handed_on
            session, handed_on = sessions[key]
            values |= session.run(feed | values)
            for name in handed_on:
                if is_numeric(values[name]) and not session.is_converted(name):
                    kept[name] = self._spool.keep(values[name])
            return values

        return read

    def _compile(self, outputs: list[str], fed: Tensors, computed: list[str]) -> Session:
        part = extract_part(self._model, outputs, {name: values.dtype for name, values in fed.items()})
        declare_inputs(part, fed)
        unfused = self._filter_plain(set(computed).difference(outputs))
        return Session(prevent_fusion(part, unfused), self._options)


class OrtTrace(LiveTrace):
    def __init__(self, model: Model, inputs: Inputs, options: RunOptions) -> None:
        self.model = self.onnx_model = self._deployed = model
        self.options = options
        runtime: dict[str, Any] = {
            "version": VERSION,
            **describe_provider(options),
            "opt_level": options.opt_level,
            "cpu": describe_cpu(),
        }
        if needs_rounding(model, options):
            has_bodies = any(any(bodies(node)) for node in model.proto.graph.node)
            where = " outside the bodies of If, Loop and Scan" if has_bodies else ""
            runtime["float16"] = f"every result rounded{where}"
        if options.target == "npu":
            runtime["target"] = options.target
        if is_random(model):
            runtime["noise"] = "fixed"
        # A device compiles for long, so the session that tells where the nodes run is kept for its first use.
        self._untouched = None if runtime["provider"] == CPU else Session(model, options, is_plain=True)
        # A device may compile a piece otherwise than the whole.
        self.is_thread_safe = runtime["provider"] == CPU
        self.reruns_for_each_chunk = not self.is_thread_safe
        with collect_warnings() as warnings:
            if self._untouched:
                runtime |= _record_placement(model, options, self._untouched)
                _warn_of_refused_options(options)
        if model.topology.is_quantized and (options.opt_level != "none" or self._untouched):
            self._traced = trace_after_fusion(model, options)
        else:
            self._traced = trace_as_given(model, list_traceable(model))
        info = TraceInfo(
            kind="onnxruntime",
            path=model.path,
            runtime=runtime,
            topology=model.topology,
            quantizations=self._traced.quantizations,
            untraced=_untraced(model, self._traced, is_on_cpu=not self._untouched),
            warnings=tuple(warnings),
        )
        super().__init__(list(self._traced.names), model.inputs, inputs, info)

    def derive(self, model: Model, samples: Sequence[int]) -> "OrtTrace":
        """Trace some samples through a `model` that gives the same outputs for them. It stands for this one."""
        other = OrtTrace(model, replace(self.inputs.select(samples), expected=None), self.options)
        other._deployed, runtime = self._deployed, self.info.runtime | other.info.runtime
        other._untouched = None
        other.info = replace(other.info, runtime=runtime, warnings=self.info.warnings)
        return other

    def compile(self, names: Sequence[str] | None, among: Sequence[str] = ()) -> Run:
        if names is None:
            session, self._untouched = self._untouched, None
            return (session or Session(self._deployed, self.options, is_plain=True)).run
        traced = self._traced
        wanted = [*self.model.topology.outputs, *names]
        fetched = [traced.names[name] for name in wanted]
        others = {traced.names[name] for name in among}.difference(fetched, self.model.topology.inputs)
        unfused = prevent_fusion(traced.model, self._filter_plain(others))
        session = Session(expose_tensors(unfused, fetched), self.options)

        def run(feed: Tensors) -> Tensors:
            values = session.run(feed)
            return {name: traced.restored(name, values[traced.names[name]]) for name in wanted}

        return run

    def reader(self, names: Sequence[str], among: Sequence[str] = ()) -> ReadSample:
        if self.reruns_for_each_chunk or set(names).issuperset(among):
            return super().reader(names, among)
        traced, topology = self._traced, self.model.topology
        outputs = topology.outputs if among[-1] in names else ()
        wanted = {name: traced.names[name] for name in [*names, *outputs] if name not in topology.inputs}
        read_piece = self._pieces.reader(list(wanted.values()), {traced.names[name] for name in among})

        def read(sample: int) -> Tensors:
            values = read_piece(sample, feed := self.feed(sample))
            return plain_feed(feed) | {
                name: traced.restored(name, values[own]) for name, own in wanted.items()
            }

        return read

    @cached_property
    def _pieces(self) -> Pieces:
        return Pieces(self._traced.model, self.options, self._filter_plain)

    def weights(self, node: Node) -> list[Array]:
        return [stored.values for stored in QuantizedGraph(self.model).stored_operands(node)]

    def sizes(self) -> dict[str, int]:
        return self._sizes

    @cached_property
    def _sizes(self) -> dict[str, int]:
        """Estimate the sizes; where it matters, by a run, since guesses miss attention scores, by far the largest."""
        feed = self.feed(self.largest_sample)
        shapes = {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray)}
        sizes, guessed = estimate_sizes(self.model, shapes)
        total = sum(sizes.get(name, 0) for name in self.names)
        if total * _BYTES_OF_A_GUESS < find_chunk_budget(self.options.max_memory, self.reruns_for_each_chunk):
            return sizes
        traced = self._traced.names
        unknown = self._filter_plain({traced[name] for name in guessed & traced.keys()})
        if not unknown:
            return sizes
        counted = Session(prevent_fusion(self._traced.model, unknown), self.options).run(feed)
        return sizes | {
            n: int(counted[size_name(own)]) for n, own in traced.items() if size_name(own) in counted
        }

    def _filter_plain(self, names: Collection[str]) -> list[str]:
        """Keep those of the traced model's `names` that surely hold float32 values or 8-bit codes."""
        if not names:
            return []
        traced, types = self._traced, infer_types(self.model, {})
        plain = {name for name, params in traced.quantizations.items() if params.dtype in ("int8", "uint8")}
        plain |= {name for name, kind in types.items() if kind.tensor_type.elem_type == TensorProto.FLOAT}
        return [actual for name, actual in traced.names.items() if actual in names and name in plain]


def _untraced(model: Model, traced: TracedModel, is_on_cpu: bool) -> dict[str, str]:
    fused = "fused away by the runtime" + ("; --opt-level none traces it" if is_on_cpu else "")
    constant = "a constant: it does not depend on the inputs"
    reasons = {
        name: fused if name in model.topology.activations else constant
        for name in model.topology.producers
        if name not in traced.names
    }
    for node in model.proto.graph.node:
        inner = (name for body in bodies(node) for step in body.node for name in step.output)
        reason = f"inside the body of {node.op_type} {node.name!r}, which was not traced or never ran"
        reasons |= {name: reason for name in inner if name and name not in traced.names}
    return reasons


def _warn_of_refused_options(options: RunOptions) -> None:
    for key in list_unknown_options(options):
        warn(
            "unused-option",
            f"{provider_name(options)} seems to have no option {key!r}. Check its spelling.",
        )
    if options.provider_options:
        empty = parse_probe(_EMPTY_GRAPH)  # the real one compiles for long
        for line in dict.fromkeys(filter(_REFUSAL.search, read_log(empty, options, WARNINGS))):
            warn("unused-option", f"{provider_name(options)} logged: {line}. Check --provider-option.")


def _record_placement(model: Model, options: RunOptions, session: Session) -> dict[str, Any]:
    """Record which nodes the provider took, and refuse one that took none. onnxruntime falls back silently."""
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
        caveat = " Its integer kernels can saturate, so an error of this run need not be the device's."
        warn(
            "cpu-fallback",
            f"{provider} took {len(taken)} of the {pluralize(len(working), 'computing node')} of {model.path.name}. "
            f"The rest ran on the CPU: {kinds}.{caveat if saturates else ''}",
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
