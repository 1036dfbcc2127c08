"""Judge geometry as geometry: boxes by their overlap, heat maps at their peaks, and the rest where those are."""

from dataclasses import dataclass, field

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, Tensors
from tracediff.graph.topology import Topology
from tracediff.judging import detections
from tracediff.judging.detections import Detections, Sides
from tracediff.judging.kinds import (
    DETECTIONS,
    HEATMAP,
    SCORE_WORDS,
    SQUASHING,
    are_rows_of,
    find_class_axis,
    find_final_op,
    find_maps_beside,
    has_word,
)
from tracediff.judging.metrics import OVERLAP, OutputMetric, name_output
from tracediff.judging.parts import Columns, Part, Spread, WorstSample, find_faint_energy
from tracediff.judging.score import Score, pool

_FAINT_SCORE = 0.05  # no application reads a lower one
_MOST_ATTRIBUTES = 16  # more are a distribution or a code, in which no one value matters


@dataclass(frozen=True, eq=False)
class Head:
    """The outputs that together hold one set of detections."""

    outputs: tuple[str, ...]
    is_final: bool = False  # the model chose the rows itself, so their number and order may differ
    map_axes: dict[str, int] = field(default_factory=dict)  # the channels of a heat map and those beside it

    def score(self, sides: Sides) -> Score | None:
        """Score one sample. None if the outputs cannot be read as detections."""
        if not self.is_final and any(first.shape != second.shape for first, second in sides.values()):
            return None
        broken = [
            name for name, pair in sides.items() if np.isfinite(pair[0]).all() > np.isfinite(pair[1]).all()
        ]
        if broken:
            return Score(
                {OutputMetric(self.outputs, broken[0], name_output(broken[0])): np.array([0, np.inf])}
            )
        if self.map_axes:
            if self.outputs[0] not in sides:
                return None
            both, peaks = detections.decode_heat_map(sides, self.map_axes)
            found = detections.match_raw("peak", *peaks)
        elif (both := detections.decode(sides, self.is_final) or []) and self.is_final:
            found, *both = detections.match_final(*both)
        elif both:
            found = detections.match_raw("detection", *both)
        else:
            indices = [
                pair for pair in sides.values() if pair[0].dtype.kind == "i" and pair[0].shape[-1:] == (3,)
            ]
            return Score({}, {self.outputs: detections.match_indices(*indices[0])}) if indices else None
        # Only the reference chooses the rows, so that the figures move smoothly with the error.
        is_read = both[0].best >= (0 if self.is_final else thresholds.LEAST_SCORE)
        read = [side.take(is_read) for side in both]
        return pool([Score({}, {self.outputs: found}), self._score_scores(*both), *self._score_rows(*read)])

    def _score_scores(self, reference: Detections, candidate: Detections) -> Score:
        if not reference.scores.size:
            return Score()
        first, second = ((side.scores - _FAINT_SCORE).clip(0)[np.newaxis] for side in (reference, candidate))
        label = name_output(self.outputs[0]) if self.map_axes else "the detections' confidence"
        metric = OutputMetric(self.outputs, self.outputs[0], label, thresholds.SCORES_DB)
        sums = metric.read(first, second)[0] + [find_faint_energy(first.size), 0]
        checks = (WorstSample.measure, Columns.measure) if np.isfinite(sums).all() else ()
        return Score.of_metric(metric, sums, [check(first, second, are_scores=True) for check in checks])

    def _score_rows(self, reference: Detections, candidate: Detections) -> list[Score]:
        scores = []
        if reference.boxes.size:
            misses = 1 - detections.compute_ious(reference.boxes, candidate.boxes)
            metric = OutputMetric(
                self.outputs, self.outputs[0], "the boxes' overlap", thresholds.SLIGHT_DB, OVERLAP
            )
            scores.append(Score.of_metric(metric, np.array([len(misses), misses.sum()])))
        for name, values in reference.extras.items():
            if values.size:
                scores.append(self._score_extra(name, values, candidate.extras[name]))
        return scores

    def _score_extra(self, name: str, reference: Array, candidate: Array) -> Score:
        label = f"{name_output(name)} at the {'peaks' if self.map_axes else 'detections'}"
        allowance = thresholds.SCORES_DB if reference.shape[1] > _MOST_ATTRIBUTES else 0
        metric = OutputMetric(self.outputs, name, label, allowance)
        sums, parts = metric.read(reference, candidate)[0], list[Part]()
        if np.isfinite(reference).all() and np.isfinite(sums).all():
            parts.append(Columns.measure(reference, candidate, are_joined=True))
            if reference.shape[1] > 3:
                parts.append(Spread.measure(reference, candidate, thresholds.SCORES_DB))
        if self.map_axes and not allowance:
            # Offsets and sizes are in cells or logarithms, so 1 is their natural unit.
            sums[0] = max(sums[0], reference.size)
        return Score.of_metric(metric, sums, parts)


def find_heads(
    topology: Topology, kinds: dict[str, str], outputs: Tensors, reordered: frozenset[str]
) -> list[Head]:
    """Group the `outputs` that hold detections. Those in `reordered` follow a choice among computed values."""

    def rank(name: str) -> tuple[bool, bool]:
        is_score = find_final_op(topology, name) in SQUASHING or has_word(name, f"{SCORE_WORDS}|logit|prob")
        return not has_word(name, "b?box(es)?"), not is_score

    heads, left = [], sorted((name for name in outputs if kinds[name] == DETECTIONS), key=rank)
    tables = [name for name in left if outputs[name].dtype.kind == "f" and outputs[name].ndim > 1]
    if not reordered.isdisjoint(tables or left):
        heads, left = [Head(tuple(left), is_final=True)], []
    for name in sorted(tables, key=lambda name: outputs[name].shape[-1] != 4):
        if name in left:
            own = [other for other in left if other == name or are_rows_of(outputs[other], outputs[name])]
            # With no graph to tell, a short list of rows was probably chosen by the model.
            width = outputs[name].shape[-1]
            is_short = width <= 7 and outputs[name].size <= detections.MOST_DETECTIONS * width
            heads.append(Head(tuple(own), is_final=is_short and not topology.nodes))
            left = [other for other in left if other not in own]
    heads += [Head((name,)) for name in left]
    free = {name: values for name, values in outputs.items() if kinds[name] != DETECTIONS}
    for name in (name for name in free if kinds[name] == HEATMAP):
        own = [name, *find_maps_beside(topology, name, free)]
        heads.append(Head(tuple(own), map_axes={n: find_class_axis(topology, n, outputs[n]) for n in own}))
    return heads
