"""Find the branches that each sample takes, and trace the samples of one route."""

from collections import defaultdict
from collections.abc import Sequence

from tracediff.backends.options import plain_options
from tracediff.backends.ort import OrtTrace
from tracediff.backends.session import Session, create_session
from tracediff.base.errors import TracediffError, warn
from tracediff.data.traces.selection import Selection
from tracediff.data.traces.trace import Trace
from tracediff.graph.branches import find_branching, follow_route, take_branch
from tracediff.graph.model import Model
from tracediff.graph.rewrite import extract_part
from tracediff.graph.topology import Branch, Node, Route


def find_routes(trace: Trace) -> list[Route]:
    """Each sample's route; an empty one where the trace cannot show the inside of an If."""
    samples = range(len(trace.samples))
    found = {sample: own.route for own in trace.info.branchings for sample in own.samples}
    if isinstance(trace, OrtTrace):
        found = _decide(trace, trace.model, samples, ())
    return [found.get(sample, ()) for sample in samples]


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
    condition, takers, found = node.inputs[0], defaultdict(list), dict[int, Route]()
    run = Session(extract_part(model, [condition], {}), trace.options).run
    for sample in samples:
        takers[Branch(node.outputs[0], bool(run(trace.feed(sample))[condition]))].append(sample)
    for taken, chosen in takers.items():
        opened = take_branch(model, node, taken, is_first=not route)
        found |= _decide(trace, opened, chosen, (*route, taken))
    return found
