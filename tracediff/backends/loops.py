"""Run the body of a Loop or a Scan as a model of its own, one iteration at a time."""

import copy
from collections.abc import Container, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import count, islice
from typing import Any

import numpy as np
import onnx

from tracediff.backends.options import RunOptions
from tracediff.backends.session import Run, Session
from tracediff.base import thresholds
from tracediff.base.arrays import Tensors
from tracediff.base.errors import warn
from tracediff.graph.model import Model, bodies, sort_nodes
from tracediff.graph.rewrite import extract_part, rebuild_model
from tracediff.graph.topology import Node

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
