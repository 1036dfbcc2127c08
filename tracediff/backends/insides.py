"""Trace inside If, Loop and Scan nodes: a body iteration by iteration, one route's samples, or every tensor."""

import copy
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import count, islice
from typing import Any

import numpy as np
import onnx

from tracediff.backends.live import LiveTrace
from tracediff.backends.options import RunOptions, plain_options
from tracediff.backends.ort import OrtTrace
from tracediff.backends.session import Run, Session, create_session
from tracediff.base import thresholds
from tracediff.base.arrays import Tensors
from tracediff.base.errors import TracediffError, collect_warnings, merge_warnings, warn
from tracediff.base.levels import QuantParams
from tracediff.data.traces.trace import Branching, ReadDeployed, ReadSample, Selection, Trace
from tracediff.graph.model import Model, bodies, sort_nodes
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.rewrite import (
    expose_tensors,
    extract_part,
    find_branching,
    follow_route,
    rebuild_model,
    take_branch,
)
from tracediff.graph.topology import Branch, Node, Route

_SCAN_OPSET = 9  # before it, a Scan had a batch axis and lengths


def list_loops(model: Model) -> list[Node]:
    ops = ("Loop", "Scan") if model.opset >= _SCAN_OPSET else ("Loop",)
    return [
        node
        for node in model.topology.nodes
        if node.op in ops and node.outputs[0] in model.topology.activations
    ]


def name_inner(tensor: str, loop: Node, is_taken: bool) -> str:
    """Name a body's tensor, after its loop if another body has taken the name."""
    return f"{loop.outputs[0]}/{tensor}" if is_taken else tensor


class LoopBody:
    def __init__(
        self, outer: Model, node: Node, cuts: Container[str], options: RunOptions, first: Tensors
    ) -> None:
        """What the body reads from outside, it computes from the `cuts`. `first` is any feed of the outer model."""
        self.node, self._outer, self.options = node, outer, options
        proto, topology = outer.node_proto(node), outer.topology
        self._graph, self._operands = next(bodies(proto)), list(proto.input)
        captured = node.inputs[len(proto.input) :]
        given = [name for name in captured if name in cuts or name in topology.inputs]
        self._before, sources = topology.upstream((name for name in captured if name not in given), cuts)
        self._captured = list(dict.fromkeys([*given, *sources]))
        wanted = [*filter(None, self._operands), *self._captured]
        self._run_outer = Session(extract_part(outer, wanted, {}), options).run
        self._first = first

    @property
    def names(self) -> list[str]:
        """The tensors that the body computes."""
        own = {name for node in self._graph.node for name in node.output}
        return [name for name in self.model.topology.activations if name in own]

    @cached_property
    def model(self) -> Model:
        """Make the body a model. Values tell its types, which it need not declare; its shapes may change."""
        outer = self._run_outer(self._first)
        like = self._make_feed(outer, 0, self._read_start(outer))
        declared = [value for value in self._graph.input if not isinstance(like[value.name], np.ndarray)]
        whole = copy.deepcopy(self._outer.proto)
        whole.graph.input.extend(declared)
        types = {name: value.dtype for name, value in like.items() if isinstance(value, np.ndarray)}
        nodes = [*map(self._outer.node_proto, self._before), *self._graph.node]
        outputs = [value.name for value in self._graph.output]
        model = rebuild_model(
            replace(self._outer, proto=whole), nodes, outputs, types, self._graph.initializer
        )
        sort_nodes(model.proto.graph)
        return model

    def list_feeds(self, feed: Tensors) -> list[Tensors]:
        """What the body is fed in each iteration, for one sample of the outer model."""
        feeds = list(islice(self._iterate(self._run_outer(feed)), thresholds.MOST_ITERATIONS + 1))
        if len(feeds) > thresholds.MOST_ITERATIONS:
            place = f"the {self.node.op} that gives {self.node.outputs[0]}"
            warn(
                "long-loop",
                f"Only the first {thresholds.MOST_ITERATIONS:,} iterations of {place} were traced.",
            )
        inputs = self.model.topology.inputs
        return [{name: own[name] for name in inputs} for own in feeds[: thresholds.MOST_ITERATIONS]]

    @cached_property
    def _run(self) -> Run:
        return Session(self.model, self.options).run

    def _iterate(self, outer: Tensors) -> Iterator[Tensors]:
        state = self._read_start(outer)
        if self.node.op == "Scan":
            steps = range(len(self._read_scanned(outer)[0]))
        else:
            steps = range(outer[self._operands[0]].item()) if self._operands[0] else count()  # type: ignore[assignment]
        for step in steps:
            if self.node.op == "Loop" and not state[0]:
                return
            yield (feed := self._make_feed(outer, step, state))
            results = self._run(feed)
            state = [results[value.name] for value in self._graph.output[: len(state)]]

    def _read_start(self, outer: Tensors) -> list[Any]:
        """The values that are carried from one iteration to the next; for a Loop, its condition first."""
        if self.node.op == "Scan":
            return [outer[name] for name in self._operands[: -self._attributes["num_scan_inputs"]]]
        condition, *carried = self._operands[1:] or [""]
        start = _fit_rank(outer[condition] if condition else np.array(True), self._graph.input[1])
        return [start, *(outer[name] for name in carried)]

    def _read_scanned(self, outer: Tensors) -> list[Any]:
        """A Scan's inputs, each with the iterations as its first axis."""
        names = self._operands[-self._attributes["num_scan_inputs"] :]
        axes, backwards = (
            self._attributes.get(f"scan_input_{key}", [0] * len(names)) for key in ("axes", "directions")
        )
        moved = (np.moveaxis(outer[name], axis, 0) for name, axis in zip(names, axes, strict=True))
        return [values[::-1] if is_back else values for values, is_back in zip(moved, backwards, strict=True)]

    def _make_feed(self, outer: Tensors, step: int, state: list[Any]) -> Tensors:
        if self.node.op == "Scan":
            rows = (v[step] if len(v) else np.zeros(v.shape[1:], v.dtype) for v in self._read_scanned(outer))
            values = [*state, *map(np.array, rows)]
        else:
            values = [_fit_rank(np.array(step, np.int64), self._graph.input[0]), *state]
        feed = {value.name: given for value, given in zip(self._graph.input, values, strict=True)}
        return feed | {name: outer[name] for name in self._captured}

    @cached_property
    def _attributes(self) -> dict[str, Any]:
        return self._outer.attributes(self.node)


def _fit_rank(value: Any, declared: onnx.ValueInfoProto) -> Any:
    """Reshape a Loop's counter or condition, which is a scalar in some bodies and has one axis in others."""
    return value.reshape([1] * len(declared.type.tensor_type.shape.dim))


def find_routes(trace: Trace) -> list[Route]:
    """Each sample's route; an empty one where the trace cannot show the inside of an If."""
    samples = range(len(trace.samples))
    routes = {sample: own.route for own in trace.info.branchings for sample in own.samples}
    if isinstance(trace, OrtTrace):
        routes = _decide(trace, trace.model, samples, ())
    return [routes.get(sample, ()) for sample in samples]


def select_route(trace: Trace, route: Route, samples: Sequence[int]) -> Trace:
    if not route and len(samples) == len(trace.samples):
        return trace
    if isinstance(trace, OrtTrace):
        return trace.derive(follow_route(trace.model, route), samples)
    graphs = {own.route: own.graph for own in trace.info.branchings}
    return Selection(trace, samples, graphs.get(route, trace.info.topology))


def _decide(trace: OrtTrace, model: Model, samples: Sequence[int], route: Route) -> dict[int, Route]:
    """Open each If in turn. One stays closed if the runtime refuses the model without it."""
    problem = None
    if node := find_branching(model):
        try:
            return _open(trace, model, node, samples, route)
        except TracediffError as error:
            problem = (
                f"The branches of the If that gives {node.outputs[0]} were not traced. Without it, {error}"
            )
    if route or problem:
        # Such as before opset 14, where no Identity can hand on a branch's sequence.
        create_session(model, plain_options(trace.options, "none"))
    if problem:
        warn("untraced-body", problem)
    return dict.fromkeys(samples, route)


def _open(
    trace: OrtTrace, model: Model, node: Node, samples: Sequence[int], route: Route
) -> dict[int, Route]:
    condition, takers, routes = node.inputs[0], defaultdict(list), dict[int, Route]()
    run = Session(extract_part(model, [condition], {}), trace.options).run
    for sample in samples:
        takers[Branch(node.outputs[0], bool(run(trace.feed(sample))[condition]))].append(sample)
    for taken, chosen in takers.items():
        opened = take_branch(model, node, taken, is_first=not route)
        routes |= _decide(trace, opened, chosen, (*route, taken))
    return routes


@dataclass(frozen=True)
class _Part:
    """The samples of one route, and where their inner tensors come from."""

    trace: OrtTrace
    samples: list[int]
    looped: dict[str, tuple[LoopBody, str]]  # by the name in the trace: the body, and the name there


def include_insides(trace: Trace) -> Trace:
    if not (isinstance(trace, OrtTrace) and (find_branching(trace.model) or list_loops(trace.model))):
        return trace
    with collect_warnings() as warnings:
        whole = _WholeTrace(trace)
    whole.info = replace(whole.info, warnings=merge_warnings(whole.info.warnings, warnings))
    return whole


class _WholeTrace(Trace):
    """Holds every tensor: empty in a sample that does not compute it, and in a loop with the iterations first."""

    reruns_for_each_chunk = True

    def __init__(self, outer: OrtTrace) -> None:
        self._outer, self._parts, takers = outer, list[_Part](), defaultdict(list)
        for sample, route in enumerate(find_routes(outer)):
            takers[route].append(sample)
        branchings, quantizations = [], dict[str, QuantParams]()
        for route, samples in takers.items():
            trace = outer.derive(follow_route(outer.model, route), samples) if route else outer
            self._parts.append(_Part(trace, samples, dict(_list_looped(trace))))
            branchings += [Branching(route, tuple(samples), trace.model.topology)] if route else []
            quantizations |= trace.info.quantizations | _find_looped_params(self._parts[-1])
        inner = (name for part in self._parts for name in [*part.trace.names, *part.looped])
        names = dict.fromkeys([*outer.names, *inner])
        reasons = outer.info.untraced | {
            n: why for part in self._parts for n, why in part.trace.info.untraced.items()
        }
        info = replace(
            outer.info,
            quantizations=quantizations | outer.info.quantizations,
            untraced={name: reason for name, reason in reasons.items() if name not in names},
            branchings=tuple(branchings),
        )
        super().__init__(list(names), outer.samples, info)

    def reader(self, names: Sequence[str], among: Sequence[str] = ()) -> ReadSample:
        known = set(self._outer.names)
        read_outer = LiveTrace.reader(self._outer, *([n for n in of if n in known] for of in (names, among)))
        inner = [name for name in names if name not in known]
        read_part = cache(lambda place: _make_reader(self._parts[place], inner))

        def read(sample: int) -> Tensors:
            place = next(place for place, part in enumerate(self._parts) if sample in part.samples)
            held = read_part(place)(self._parts[place].samples.index(sample)) if inner else {}
            return read_outer(sample) | {name: held.get(name, np.empty(0, np.float32)) for name in inner}

        return read

    def deployed_reader(self) -> ReadDeployed:
        read_outer = self._outer.deployed_reader()

        def read(sample: int, traced: Tensors) -> Tensors:
            outputs, noted = read_outer(sample, traced), self._outer.info
            others = (record for record in self.info.warnings if record.code != "observer-effect")
            warnings = merge_warnings(others, noted.warnings)
            self.info = replace(self.info, observer_snr_db=noted.observer_snr_db, warnings=warnings)
            return outputs

        return read

    def sizes(self) -> dict[str, int]:
        return {name: size for part in self._parts for name, size in part.trace.sizes().items()}


def _list_looped(trace: OrtTrace) -> Iterator[tuple[str, tuple[LoopBody, str]]]:
    taken = set(trace.model.topology.producers)
    for node in list_loops(trace.model):
        try:
            body = LoopBody(trace.model, node, trace.model.topology.activations, trace.options, trace.feed(0))
            body.list_feeds(trace.feed(0))
        except TracediffError as error:
            warn(
                "untraced-body",
                f"The body of the {node.op} that gives {node.outputs[0]} was not traced. {error}",
            )
            continue
        for name in body.names:
            yield name_inner(name, node, name in taken), (body, name)
            taken.add(name)


def _make_reader(part: _Part, names: Sequence[str]) -> ReadSample:
    trace, wanted = part.trace, defaultdict[LoopBody, dict[str, str]](dict)
    for label in filter(part.looped.__contains__, names):
        body, name = part.looped[label]
        wanted[body][label] = name
    runs = {
        body: Session(expose_tensors(body.model, own.values()), trace.options).run
        for body, own in wanted.items()
    }
    held = list(set(names).intersection(trace.names))
    read_branch = trace.reader(held) if held else lambda sample: {}

    def read(sample: int) -> Tensors:
        values = read_branch(sample)
        for body, own in wanted.items():
            steps = list(map(runs[body], body.list_feeds(trace.feed(sample))))
            values |= {label: _stack([step[name] for step in steps]) for label, name in own.items() if steps}
        return values

    return read


def _stack(values: list[Any]) -> Any:
    """Stack the iterations, unless the shape changes from one to the next."""
    is_even = all(isinstance(value, np.ndarray) and value.shape == values[0].shape for value in values)
    return np.stack(values) if is_even else values


def _find_looped_params(part: _Part) -> dict[str, QuantParams]:
    """Find the quantization of bodies' tensors that have one scale, which holds for the stacked iterations too."""
    read = cache(lambda body: QuantizedGraph(body.model).activation_params)
    by_label = {label: read(body).get(name) for label, (body, name) in part.looped.items()}
    return {label: params for label, params in by_label.items() if params and params.scale.size == 1}
