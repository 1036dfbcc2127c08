"""Decide once how a model's outputs are judged, then score any run of it against the reference's."""

from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, Tensors, is_numeric, is_text, shape_text
from tracediff.base.errors import TracediffError, first_few
from tracediff.base.metrics import channel_rows, energy
from tracediff.graph.topology import Topology, find_data_dependent
from tracediff.judging.agreement import (
    Agreement,
    compare_answers,
    compare_directions,
    compare_labels,
    compare_top_classes,
)
from tracediff.judging.detections import Sides
from tracediff.judging.heads import Head, find_heads
from tracediff.judging.kinds import (
    CLASSES,
    DETECTIONS,
    EMBEDDING,
    HEATMAP,
    MASK,
    STATE,
    VALUES,
    Choice,
    apply_choices,
    check_choice,
    find_class_axis,
    find_final_op,
    guess_kind,
    has_word,
    holds_labels,
    recognise_kinds,
)
from tracediff.judging.metrics import (
    COUNT,
    LABELS,
    OutputMetric,
    are_probabilities,
    choose_earlier_metrics,
    choose_metrics,
    name_output,
)
from tracediff.judging.padding import Padding
from tracediff.judging.score import Score, pool
from tracediff.judging.user_metric import UserMetric


@dataclass(frozen=True)
class Decisions:
    """How labels, pixels or directions are read from one output."""

    kind: str
    unit: str
    axis: int | None  # of the scores; None where the output holds the labels themselves
    is_guess: bool = False
    is_yes_or_no: bool = False  # each score, by itself

    def compare(self, reference: Array, candidate: Array, real: Array | None) -> Agreement:
        real = np.broadcast_to(True if real is None else real, reference.shape)
        if (axis := self.axis) is None:
            return compare_labels(self.unit, reference[real], candidate[real])
        if self.kind == MASK and reference.ndim < 4:  # one plane, with no axis for classes
            reference, candidate, real, axis = reference[..., None], candidate[..., None], real[..., None], -1
        first, second, real = (channel_rows(values, axis).T for values in (reference, candidate, real))
        is_bounded = are_probabilities(first)
        if not real.all():
            first, second = (np.where(real, rows, -np.inf)[real.any(axis=1)] for rows in (first, second))
        if self.kind == EMBEDDING:
            return compare_directions(first, second)
        compare = compare_answers if self.is_yes_or_no or first.shape[1] == 1 else compare_top_classes
        found = compare(self.unit, first, second, is_bounded)
        return found if self.is_guess else replace(found, evidence=None)


@dataclass(frozen=True, eq=False)
class Judge:
    kinds: dict[str, str] = field(default_factory=dict)  # of every output; `values` if another is a guess
    judged: tuple[str, ...] = ()  # the outputs that have to be compared; a state is judged only if it can be
    metrics: tuple[OutputMetric, ...] = ()
    decisions: dict[str, Decisions] = field(default_factory=dict)
    heads: tuple[Head, ...] = ()
    data_shaped: frozenset[str] = frozenset()  # the tensors whose length depends on computed values
    choices: Sequence[Choice] = ()  # the user's
    user_metric: UserMetric | None = None

    @property
    def detections(self) -> list[str]:
        return [name for head in self.heads for name in head.outputs]

    @property
    def tensors(self) -> list[str]:
        """All that `score` reads."""
        measured = (name for metric in self.metrics for name in (metric.tensor, metric.signal) if name)
        return list(dict.fromkeys([*measured, *self.decisions, *self.detections, *self._task_outputs]))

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

    def find_kind(self, output: str, score: Score) -> str:
        """Give the output's kind, once all samples have confirmed or refuted a guess."""
        read = self.decisions.get(output) if (output,) in score.known_agreements else None
        return read.kind if read and (read.kind == MASK or not read.is_yes_or_no) else self.kinds[output]

    @np.errstate(all="ignore")
    def score(self, reference: Tensors, candidate: Tensors, padding: Padding) -> Score:
        """Score one sample. A tensor that either side lacks is left out."""
        reference, candidate = padding.cut_prompt(reference), padding.cut_prompt(candidate)
        pairs = {name: (reference.get(name), candidate.get(name)) for name in self.tensors}
        both = {
            name: (reference[name], candidate[name])
            for name, pair in pairs.items()
            if all(map(is_numeric, pair)) or all(map(is_text, pair))
        }
        varying = self.data_shaped.intersection(self.judged).difference(self.detections)
        scores = [_score_lengths({name: both[name] for name in both if name in varying})]
        for head in self.heads:
            sides = {name: both[name] for name in head.outputs if name in both}
            scores.append(head.score(sides) or _score_alike(sides))
        both = {n: v for n, v in both.items() if n not in self.data_shaped or v[0].shape == v[1].shape}
        real = {name: self._find_real(name, pair[0], padding) for name, pair in both.items()}
        for metric in self.metrics:
            if metric.tensor in both and (metric.signal is None or metric.signal in both):
                sums, parts = metric.read(*both[metric.tensor], real[metric.tensor])
                sums[0] = energy(both[metric.signal][0]) if metric.signal else sums[0]
                scores.append(Score.of_metric(metric, sums, parts))
        agreements: dict[tuple[str, ...], Agreement] = {
            (name,): self.decisions[name].compare(first, second, real[name])
            for name, (first, second) in both.items()
            if name in self.decisions and first.shape == second.shape and first.size
        }
        return pool([*scores, Score({}, agreements)])

    def _find_real(self, name: str, values: Array, padding: Padding) -> Array | None:
        axis = (
            self.decisions[name].axis if name in self.decisions else -1 if values.dtype.kind == "f" else None
        )
        # The classes of a span's start and end are the tokens.
        real = padding.find_real(
            values.shape, None if values.ndim == 2 and has_word(name, "start|end") else axis
        )
        # An output has its batch first. If the tokens seem to be there, its size matches by chance.
        return None if real is None or real.size == len(real) else real


def make_judge(
    topology: Topology,
    paired: Container[str],
    outputs: Tensors,
    feed: Tensors,
    choices: Sequence[Choice] = (),
    states: Collection[str] = (),
) -> Judge:
    """`outputs` and `feed` are the reference's, on one sample. The `paired` tensors hold real values."""
    kinds = recognise_kinds(topology, outputs, feed) | dict.fromkeys(states, STATE)
    stated, wanted = apply_choices(kinds, choices)
    kinds |= stated
    # A state matters only through later steps, unless the user asks for it or there is nothing else.
    asked = {name for name in wanted for choice in choices if choice.kind != STATE and choice.matches(name)}
    judged = [name for name in wanted if kinds[name] != STATE or name in asked] or wanted
    seen = {name: outputs[name] for name in judged if name in outputs}
    for name in seen.keys() & stated.keys():
        check_choice(name, stated[name], seen[name])
    data_shaped, reordered = find_data_dependent(topology)
    free = {
        n: v for n, v in seen.items() if is_numeric(v) and stated.get(n, DETECTIONS) in (DETECTIONS, HEATMAP)
    }
    heads = find_heads(topology, kinds, free, reordered)
    _check_heads(heads, seen, stated)
    in_heads = {name: head for head in heads for name in head.outputs}
    metrics = _choose_metrics_before_choice(topology, paired, judged, in_heads)
    decisions = {}
    for name in wanted:
        values = outputs.get(name)
        if name in in_heads or name not in judged:
            # Nobody reads the rows where nothing is detected, but they must not be just anything.
            if values is not None and not (name in in_heads and in_heads[name].is_final):
                allowance = thresholds.UNREAD_DB if name in in_heads else thresholds.PART_DB
                form = LABELS if holds_labels(topology, name, values) else None
                metrics.append(OutputMetric((name,), name, name_output(name), allowance, form))
            continue
        metrics += choose_metrics(topology, paired, name, kinds[name], values, may_shift=name in stated)
        if values is not None:
            guess = (
                guess_kind(topology, name, values, feed)
                if kinds[name] == VALUES and name not in stated
                else None
            )
            if (kind := guess or kinds[name]) in (CLASSES, MASK, EMBEDDING):
                decisions[name] = replace(
                    _choose_decisions(topology, name, kind, values, feed), is_guess=bool(guess)
                )
    return Judge(kinds, tuple(judged), tuple(metrics), decisions, tuple(heads), data_shaped, choices)


def _check_heads(heads: list[Head], outputs: Tensors, stated: dict[str, str]) -> None:
    for head in heads:
        sides = {name: (outputs[name], outputs[name]) for name in head.outputs}
        with np.errstate(all="ignore"):
            is_refused = DETECTIONS in map(stated.get, head.outputs) and head.score(sides) is None
        if is_refused:
            found = first_few(f"{name} is {shape_text(outputs[name].shape)}" for name in head.outputs)
            raise TracediffError(
                f"--judge asks for detections, but no boxes were found: {found}. Expected rows of four "
                "coordinates, alone or followed by scores. Name the boxes too, or choose another kind."
            )


def _choose_metrics_before_choice(
    topology: Topology, paired: Container[str], judged: list[str], in_heads: dict[str, Head]
) -> list[OutputMetric]:
    """Where computed values choose an output's rows or length, judge the tensors before that choice too."""
    data_shaped, reordered = find_data_dependent(topology)
    steady = {name for name in topology.activations if name in paired and name not in reordered}
    found = tuple(name for name in judged if name in in_heads and name in reordered)
    others = tuple(name for name in judged if name in data_shaped and name not in in_heads)
    return [
        replace(metric, allowance_db=allowance)
        for names, allowance in ((found, thresholds.SCORES_DB), (others, 0.0))
        for metric in choose_earlier_metrics(topology, steady, names, names, "before the shapes can part")
    ]


def _choose_decisions(topology: Topology, name: str, kind: str, values: Array, feed: Tensors) -> Decisions:
    if kind == EMBEDDING:
        return Decisions(kind, "row", -1)
    has_text = any(is_numeric(given) and given.dtype.kind in "iu" for given in feed.values())
    unit = "pixel" if kind == MASK else "token" if has_text and values.ndim == 3 else "label"
    if values.dtype.kind != "f" or holds_labels(topology, name, values):
        return Decisions(kind, unit, None)
    is_yes_or_no = find_final_op(topology, name) == "Sigmoid"
    return Decisions(kind, unit, find_class_axis(topology, name, values), is_yes_or_no=is_yes_or_no)


def _score_alike(sides: Sides) -> Score:
    """Hold outputs that cannot be read as detections against each other as they are, and by their length."""
    metrics = {OutputMetric((name,), name, name_output(name)): pair for name, pair in sides.items()}
    alike = (
        Score.of_metric(m, *m.read(*pair)) for m, pair in metrics.items() if pair[0].shape == pair[1].shape
    )
    return pool([*alike, _score_lengths(sides)])


def _score_lengths(sides: Sides) -> Score:
    sizes = {
        name: np.array([first.size, second.size - first.size], float)
        for name, (first, second) in sides.items()
    }
    return Score(
        {
            OutputMetric((name,), name, f"the length of {name}", form=COUNT): own**2
            for name, own in sizes.items()
        }
    )
