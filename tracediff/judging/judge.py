"""Decide once how a model's outputs are judged, then score any run of it against the reference's."""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tracediff.base.arrays import Array, Tensors, is_numeric
from tracediff.base.metrics import channel_rows, energies
from tracediff.graph.topology import Topology, find_data_dependent
from tracediff.judging.agreement import Agreement, compare_directions, compare_labels, compare_top_classes
from tracediff.judging.detections import match_detections, match_indices
from tracediff.judging.kinds import (
    CLASSES,
    DETECTIONS,
    EMBEDDING,
    MASK,
    STATE,
    VALUES,
    Choice,
    apply_choices,
    find_class_axis,
    find_final_op,
    is_named_as_cache,
    recognise_kinds,
)
from tracediff.judging.metrics import (
    OutputMetric,
    are_probabilities,
    choose_earlier_metrics,
    choose_logit_metrics,
    choose_own_metrics,
    name_output,
)
from tracediff.judging.padding import Padding
from tracediff.judging.score import Score
from tracediff.judging.user_metric import UserMetric


@dataclass(frozen=True, eq=False)
class Judge:
    kinds: dict[str, str] = field(default_factory=dict)  # of every output that was seen
    judged: tuple[str, ...] = ()
    metrics: tuple[OutputMetric, ...] = ()
    class_axes: dict[str, int] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)  # of an output's agreement
    detections: tuple[str, ...] = ()  # the outputs that together hold them
    data_shaped: frozenset[str] = frozenset()  # the tensors whose length depends on computed values
    choices: Sequence[Choice] = ()  # the user's
    user_metric: UserMetric | None = None

    @property
    def tensors(self) -> list[str]:
        """All that `score` reads."""
        return list(
            dict.fromkeys(
                [*(m.tensor for m in self.metrics), *self.units, *self.detections, *self._task_outputs]
            )
        )

    @property
    def _task_outputs(self) -> list[str]:
        return list(self.kinds) if self.user_metric and self.user_metric.scores_samples else []

    def score_sample(self, reference: Tensors, candidate: Tensors, padding: Padding, label: str) -> Score:
        """Score a sample by the user's metric too."""
        return self.score(reference, candidate, padding) + self.score_task(reference, candidate, label)

    def score_task(self, reference: Tensors, candidate: Tensors, label: str) -> Score:
        if not (self.user_metric and self._task_outputs):
            return Score()
        ours, theirs = (
            {n: side[n] for n in self._task_outputs if n in side} for side in (reference, candidate)
        )
        return Score(task=self.user_metric.score(ours, theirs, label))

    def has_classes(self, output: str) -> bool:
        return self.kinds[output] in (CLASSES, MASK)

    @np.errstate(all="ignore")
    def score(self, reference: Tensors, candidate: Tensors, padding: Padding) -> Score:
        """Score one sample. A tensor that either side lacks is left out."""
        reference, candidate = padding.cut_prompt(reference), padding.cut_prompt(candidate)
        both = {
            name: (reference[name], candidate[name])
            for name in self.tensors
            if is_numeric(reference.get(name)) and is_numeric(candidate.get(name))
        }
        varying = self.data_shaped.intersection(self.judged).difference(self.detections)
        score = self._score_detections(both) + _score_lengths({n: both[n] for n in both if n in varying})
        both = {n: v for n, v in both.items() if n not in self.data_shaped or v[0].shape == v[1].shape}
        real = {name: self._find_real(name, pair[0], padding) for name, pair in both.items()}
        sums = {m: m.read(*both[m.tensor], real[m.tensor]) for m in self.metrics if m.tensor in both}
        agreements: dict[tuple[str, ...], Agreement] = {
            (name,): self._compare(name, first, second, real[name])
            for name, (first, second) in both.items()
            if name in self.units and first.shape == second.shape and first.size
        }
        return score + Score(sums, agreements)

    def _find_real(self, name: str, values: Array, padding: Padding) -> Array | None:
        # Labels have no channels, and the classes of a span's start and end are the tokens.
        ends_in_tokens = values.dtype.kind != "f" or (
            values.ndim == 2 and re.search("start|end", name.lower())
        )
        real = padding.find_real(values.shape, None if ends_in_tokens else self.class_axes.get(name, -1))
        # An output has its batch first. If the tokens seem to be there, its size matches by chance.
        return None if real is None or real.size == len(real) else real

    def _compare(self, name: str, reference: Array, candidate: Array, real: Array | None) -> Agreement:
        unit, axis = self.units[name], self.class_axes.get(name, -1)
        real = np.broadcast_to(True if real is None else real, reference.shape)
        if name not in self.class_axes:
            return compare_labels(unit, reference[real], candidate[real])
        if self.kinds[name] == MASK and reference.ndim < 4:  # one plane, with no axis for classes
            reference, candidate, real, axis = reference[..., None], candidate[..., None], real[..., None], -1
        first, second, real = (channel_rows(values, axis).T for values in (reference, candidate, real))
        is_bounded = are_probabilities(first)
        if not real.all():
            first, second = (np.where(real, rows, -np.inf)[real.any(axis=1)] for rows in (first, second))
        if unit == "row":
            return compare_directions(first, second)
        if first.shape[1] == 1:  # one score for yes or no
            return compare_labels(unit, first > is_bounded / 2, second > is_bounded / 2)
        return compare_top_classes(unit, first, second, is_bounded)

    def _score_detections(self, both: dict[str, tuple[Array, Array]]) -> Score:
        outputs, pairs = self.detections, {name: both[name] for name in self.detections if name in both}
        is_final = not self.data_shaped.isdisjoint(outputs)
        reference, candidate = ([pair[side] for pair in pairs.values()] for side in (0, 1))
        found = match_detections(reference, candidate, is_final)
        if found is None:
            indices = [
                pair for pair in pairs.values() if pair[0].dtype.kind == "i" and pair[0].shape[-1:] == (3,)
            ]
            return Score({}, {outputs: match_indices(*indices[0])}) if indices else self._score_alike(pairs)
        first, second = found.reference, found.candidate
        parts = {
            "the part of the detections that holds boxes": (first.boxes, second.boxes),
            "the part of the detections that holds scores": (first.scores, second.scores),
        }
        for name, pair in pairs.items():  # whatever else each detection has, such as a mask or keypoints
            if first.boxes.size and pair[0].dtype.kind == "f" and _has_rows(pair, found.counts):
                one, other = (
                    v.reshape(n, -1)[at] for v, n, at in zip(pair, found.counts, found.rows, strict=True)
                )
                parts |= {name_output(name): (one, other)} if one.shape[1] > 7 else {}
        sums = {
            OutputMetric(outputs, outputs[0], label): np.array(energies(*part))
            for label, part in parts.items()
            if part[0].size
        }
        return Score(sums, {outputs: found.agreement})

    def _score_alike(self, pairs: dict[str, tuple[Array, Array]]) -> Score:
        """Outputs that cannot be read as detections are held against each other as they are, and by their length."""
        metrics = {OutputMetric((name,), name, name_output(name)): pair for name, pair in pairs.items()}
        alike = {
            metric: metric.read(*pair) for metric, pair in metrics.items() if pair[0].shape == pair[1].shape
        }
        return Score(alike) + _score_lengths(pairs)


def _score_lengths(pairs: dict[str, tuple[Array, Array]]) -> Score:
    sums = {
        OutputMetric((name,), name, f"the length of {name}"): np.array(
            [first.size, second.size - first.size], float
        )
        ** 2
        for name, (first, second) in pairs.items()
    }
    return Score(sums)


def _has_rows(pair: tuple[Array, Array], counts: tuple[int, int]) -> bool:
    """Whether both sides' arrays have a row, of one width, for each of their detections."""
    fits = all(count in np.cumprod(values.shape) for values, count in zip(pair, counts, strict=True))
    return fits and pair[0].size * counts[1] == pair[1].size * counts[0]


def make_judge(
    topology: Topology,
    paired: Container[str],
    outputs: Tensors,
    feed: Tensors,
    choices: Sequence[Choice] = (),
) -> Judge:
    """`outputs` and `feed` are the reference's, on one sample. The `paired` tensors hold real values."""
    seen = recognise_kinds(topology, outputs, feed)
    unseen = {name: STATE if is_named_as_cache(name) else VALUES for name in topology.outputs}
    kinds, judged = apply_choices(unseen | seen, choices)
    data_shaped, reordered = find_data_dependent(topology)
    numeric = {name: outputs[name] for name in judged if is_numeric(outputs.get(name))}
    by_role = sorted(numeric, key=lambda name: "box" not in name.lower())
    detections = tuple(name for name in by_role if kinds[name] == DETECTIONS)
    # Rows that were chosen by their values are compared as detections, and the values before the choice by SNR.
    chosen = tuple(
        name for name in judged if name in data_shaped or (name in detections and name in reordered)
    )
    steady = {name for name in topology.activations if name in paired and name not in reordered}
    metrics = choose_earlier_metrics(topology, steady, chosen, chosen, "before the shapes can part")
    for name in judged:
        if name not in chosen or name not in detections:
            kind = (
                VALUES
                if name in detections and detections[1:] and find_final_op(topology, name) != "Concat"
                else kinds[name]
            )
            is_sure = "logit" in name.lower() or any(
                choice.kind and choice.matches(name) for choice in choices
            )
            found = list(_choose_metrics(topology, paired, name, kind, outputs))
            # A shift does no harm to logits. It does if they are only thought to be logits.
            shifts = [m for m in found if m.tensor == name and m.class_axis is not None and not is_sure]
            metrics += found + [
                replace(
                    m, label=f"{name_output(name)}, with its offset,", class_axis=None, counts_if_poor=True
                )
                for m in shifts
            ]
    units = {
        name: unit for name, values in numeric.items() if (unit := _choose_unit(kinds[name], values, feed))
    }
    class_axes = {
        name: -1 if units[name] == "row" else find_class_axis(topology, name, values)
        for name, values in numeric.items()
        if name in units and values.dtype.kind == "f" and find_final_op(topology, name) != "ArgMax"
    }
    return Judge(kinds, tuple(judged), tuple(metrics), class_axes, units, detections, data_shaped, choices)


def _choose_metrics(
    topology: Topology, paired: Container[str], name: str, kind: str, outputs: Tensors
) -> Iterator[OutputMetric]:
    has_labels = name in outputs and outputs[name].dtype.kind != "f"
    logits = choose_logit_metrics(
        topology, paired, name, has_labels or topology.op(name) in ("Cast", "LabelEncoder")
    )
    yield from logits
    if name not in outputs:
        yield from choose_earlier_metrics(
            topology, paired, [name], (name,), "the last paired tensor before an output"
        )
    elif is_numeric(values := outputs[name]):
        # One flipped label would outweigh all else, so labels have an SNR only if their logits have none.
        is_label = values.dtype.kind != "f" or find_final_op(topology, name) == "ArgMax"
        yield from () if logits and is_label else choose_own_metrics(topology, name, kind, values)


def _choose_unit(kind: str, values: Array, feed: Tensors) -> str | None:
    if kind == CLASSES:
        has_text = any(is_numeric(given) and given.dtype.kind in "iu" for given in feed.values())
        return "token" if has_text and values.ndim == 3 else "label"
    return {MASK: "pixel", EMBEDDING: "row"}.get(kind)
