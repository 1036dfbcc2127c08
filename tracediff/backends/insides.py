"""Trace inside If, Loop and Scan nodes: one route's samples for `compare`, or every tensor for `dump`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from tracediff.backends.live import LiveTrace
from tracediff.backends.loops import LoopBody, list_loops, name_inner
from tracediff.backends.options import plain_options
from tracediff.backends.ort import OrtTrace
from tracediff.backends.session import Session, create_session
from tracediff.base.arrays import Tensors
from tracediff.base.errors import TracediffError, collect_warnings, merge_warnings, warn
from tracediff.base.levels import QuantParams
from tracediff.data.traces.trace import Branching, ReadDeployed, ReadSample, Selection, Trace
from tracediff.graph.model import Model
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.rewrite import expose_tensors, extract_part, find_branching, follow_route, take_branch
from tracediff.graph.topology import Branch, Node, Route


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
