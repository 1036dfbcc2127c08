"""Name what the samples never tried, and so what even `ok` says nothing about."""

from collections.abc import Iterator

from tracediff.base.errors import first_few
from tracediff.diagnosis.evidence import Evidence
from tracediff.judging.judge import Judge
from tracediff.judging.kinds import STATE
from tracediff.judging.padding import reaches_attention
from tracediff.measure.setup import ComparisonSetup
from tracediff.pairing.unmatched import HELPER


def list_untested(evidence: Evidence) -> list[str]:
    return [*_list_untried(evidence), *_list_unseen(evidence)]


def list_missing(setup: ComparisonSetup) -> list[str]:
    """List the reference's tensors that the candidate lacks."""
    return [entry.tensor for entry in setup.unmatched if entry.side == "reference" and entry.reason != HELPER]


def _list_untried(evidence: Evidence) -> Iterator[str]:
    topology, judge, stats = evidence.setup.topology, evidence.setup.judge, evidence.stats
    for branch in evidence.untaken:
        yield f"The {branch.name} branch of the If that gives {branch.output}: no sample takes it."
    masks = [name for name in topology.inputs if name in stats.masks and reaches_attention(topology, name)]
    if masks and not any(stats.masks.values()):
        yield f"Padding: the mask {masks[0]} hides nothing in any sample."
    states = [name for name, kind in judge.kinds.items() if kind == STATE and not _is_stated(name, judge)]
    if states and not (stats.stream or evidence.setup.answers):
        yield f"Feeding {first_few(states, 2)} back: each sample was a single step, in which no error builds up."
    agreements = [stats.score.agreements.get(head.outputs) for head in judge.heads]
    if agreements and all(found and not found.count for found in agreements):
        yield "Detections: the reference finds none in any sample."


def _is_stated(output: str, judge: Judge) -> bool:
    return any(choice.kind and choice.matches(output) for choice in judge.choices)


def _list_unseen(evidence: Evidence) -> Iterator[str]:
    setup, stats = evidence.setup, evidence.stats
    if unread := [name for name in setup.judge.judged if not stats.has_scored(name, setup.judge)]:
        yield f"The output {first_few(unread, 2)}: it could not be compared itself."
    if (unread or not setup.judge.judged) and (missing := list_missing(setup)):
        total = len(missing) + len(setup.pairs)
        yield f"{len(missing)} of the reference's {total} tensors, which the candidate lacks: {first_few(missing, 2)}."
