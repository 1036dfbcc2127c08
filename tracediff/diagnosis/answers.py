"""The verdict's sentences. Each function answers the reader's questions for one rule of verdict.py.

Unless it gives a headline of its own, the verdict opens with what is lost.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from tracediff.base import thresholds
from tracediff.base.errors import first_few, pluralize
from tracediff.base.metrics import SNR_LIMIT_DB, find_unseen_share
from tracediff.diagnosis.blame.trials import Outcome
from tracediff.diagnosis.causes.catalogue import DEVICE_KERNEL, LayerCause
from tracediff.diagnosis.evidence import Evidence
from tracediff.diagnosis.result import Answers
from tracediff.diagnosis.wording import (
    advise,
    describe_blocks,
    describe_harm,
    describe_loss,
    describe_operators,
    describe_proof,
    describe_remedy,
    describe_split,
    name_group,
    to_sentence,
)
from tracediff.judging.judge import Judge
from tracediff.judging.kinds import STATE
from tracediff.judging.padding import reaches_attention
from tracediff.measure.setup import ComparisonSetup
from tracediff.pairing.unmatched import HELPER

_NEXT_STEP = "If both models give wrong answers, check the preprocessing next."
_IN_THE_INPUT = "In what the model was fed, and not in a layer."
# By cause, where "in float" would suggest that precision is the trouble.
_MENDED = {"layout": "read in the right order", "operator": "as in the reference"}
_UNTRIED = (
    "Untried, since the candidate cannot be run here: 16-bit activations and per-channel weights often help."
)


@dataclass(frozen=True)
class Case(Evidence):
    """The evidence, with the few facts that follow from it and that both the rules and their sentences need."""

    snr_db: float | None  # of the worst output metric
    culprits: list[str]
    unscored: list[str]  # judged outputs that could not be compared

    @property
    def is_sound(self) -> bool:
        """A proven culprit raises the bar, and one that is no matter of rounding or range raises it further."""
        if (task := self.stats.assess_task(self.setup.judge)) and task.status != "inconclusive":
            return task.status == "ok"
        score = self.stats.score
        if self.snr_db is None or not self.culprits:
            return self.snr_db is not None and score.is_sound
        causes = [
            self.ranking.diagnoses[name].cause for name in self.culprits if name in self.ranking.diagnoses
        ]
        if causes and all(cause.is_setting for cause in causes):
            score = score.as_read(1 - thresholds.SURE_AGREEMENT)
        return score.is_surely_sound


def wrong_input(problem: str, advice: str) -> Answers:
    return {
        "where": _IN_THE_INPUT,
        "why": f"The candidate's input is not the reference's: {problem}.",
        "advice": advice,
    }


def mistaken(case: Case, mistake: Answers) -> Answers:
    is_input = case.mistake and case.mistake.status == "input"
    return {"where": _IN_THE_INPUT if is_input else "", **mistake}


def wrong_shape(case: Case, first: str, lost: list[str]) -> Answers:
    difference = _describe_difference(case)
    return {
        "loss": f"The output {lost[0]} has another shape." if lost else "",
        "where": f"Shapes first differ at {first}: {case.stats.misshapen[first]}.",
        "why": difference,
        "advice": "" if difference else "Check that layer's attributes, and that these are the same model.",
    }


def layers_agree(case: Case, lowest_db: float) -> Answers:
    layers = pluralize(len(case.stats.layers), "paired tensor")
    how = "exactly" if lowest_db >= SNR_LIMIT_DB else f"to {lowest_db:.0f} dB or more"
    return {
        "loss": f"No output is known, but all {layers} agree with the reference {how} on these inputs.",
        "advice": _NEXT_STEP,
    }


def no_outputs(case: Case) -> Answers:
    return {
        "loss": "No output could be compared, so it is unknown whether the differences matter.",
        "where": f"Of {pluralize(len(case.stats.layers), 'paired tensor')}, {case.ranking.order[0]} stands out most.",
        "advice": "Name the float model with --model, and include the outputs.",
    }


def hidden_overflow(case: Case, first: str) -> Answers:
    return {
        "where": f"But values overflow at {first} once they are stored in the model's own type.",
        "why": "This runtime hides that by computing in float32, and float16 hardware will not.",
        "advice": case.ranking.diagnoses[first].cause.advice,
    }


def unscored(case: Case) -> Answers:
    reason = "has another length" if case.unscored[0] in case.stats.misshapen else "could not be compared"
    names = first_few(case.unscored, 3)
    return {
        "loss": f"What was paired agrees to {case.snr_db:.0f} dB, but the output {names} {reason}.",
        "advice": "If results are wrong, look after the last paired tensor.",
    }


def fine(case: Case) -> Answers:
    ranking, count = case.ranking, len(case.labels)
    first, where, score = ranking.order[0], "", case.stats.score.as_read()
    if (
        (case.snr_db or 0) < thresholds.NEGLIGIBLE_DB
        and first in ranking.faulty
        and ranking.shares[first] >= thresholds.CULPRITS_SHARE
    ):
        where = f"Most of that small error starts at {first}."
    given = (
        pluralize(len(case.stats.stream.stream.labels), "step")
        if case.stats.stream
        else pluralize(count, "sample")
    )
    confidence = f"This holds for the {given} given."
    if count < thresholds.FEW_SAMPLES:
        unseen = find_unseen_share(count)
        confidence += (
            f" So few prove little: a failure on up to {unseen:.0%} of all inputs could have gone unseen."
        )
    elif (found := score.agreement) and found.unit in ("label", "token") and found.margins.any():
        low, high = found.changed_range
        changed = f"{low:.0%} to {high:.0%} of {found.unit}s"
        confidence += f" Going by how close the choices are, {changed} may change on such inputs."
    return {
        "loss": f"{describe_loss(case.stats, score)}: the candidate agrees with the reference.",
        "where": where,
        "advice": _NEXT_STEP,
        "confidence": confidence,
        "notes": case.mistake.text if case.mistake else "",
    }


def not_examined() -> Answers:
    return {"advice": "--fast lists victims, not causes; run without it to find the layer."}


def largest_drop(case: Case) -> Answers:
    first = case.ranking.order[0]
    return {
        "where": f"The SNR falls most across {first}, by {case.ranking.drops_db[first]:.0f} dB.",
        "advice": "" if case.has_float_model else "Name the float model with --model.",
        "confidence": "A fall in SNR is weak evidence, and gives no cause: no float layer could be run to check it.",
    }


def too_few_pairs(case: Case) -> Answers:
    first, few = case.ranking.order[0], case.setup.describe_few_pairs()
    opening = f"{few}, which is too few" if few else "Too few tensors could be paired"
    where = f"The error arises somewhere in the {len(case.setup.nodes(first))} nodes that end at {first}."
    return {
        "loss": f"{opening} to name a layer. {describe_loss(case.stats)}.",
        "where": where if case.setup.is_span(first) else "",
        "advice": "Dump more layers, or name the files with --write-map and --map."
        if case.is_dump
        else "Trace more layers, or compare with the very file that the candidate was made from.",
    }


def wrong_calibration(case: Case) -> Answers:
    return {
        "where": "The loss is spread over the model.",
        "why": case.ranking.miscalibration or "",
        "advice": _describe_remedies(case),
        "confidence": _describe_samples(case),
    }


def guessed_pairs(case: Case) -> Answers:
    guessed = "names or scales" if case.is_dump else "pairs"
    return {
        "where": f"The error shows first at {case.culprits[0]}.",
        "advice": "Check the pairs with --write-map, and give them with --map." if case.is_dump else "",
        "confidence": f"It may start a few layers earlier, since {guessed} had to be guessed there.",
    }


def localized(case: Case, proof: Outcome) -> Answers:
    """Several faults are numbered, so that each long name is said once."""
    ranking, by_meaning = case.ranking, defaultdict(list)
    for name in case.culprits:
        by_meaning[ranking.diagnoses[name].cause.meaning].append(name)
    groups = list(by_meaning.values())[: thresholds.MOST_CULPRITS]
    marks = [f"({number}) " if len(groups) > 1 else "" for number in range(1, len(groups) + 1)]
    found = {mark: ranking.diagnoses[names[0]] for mark, names in zip(marks, groups, strict=True)}
    by_advice = defaultdict[str, str](str)
    for mark, names in zip(marks, groups, strict=True):
        by_advice[advise(ranking, names[0], len(case.labels)) or ""] += mark
    rest = "" if proof.after.is_sound else " So some loss lies elsewhere too: mend this, and compare again."
    if not ranking.proof.is_proven:
        rest = " So something else is wrong too: mend this first, and compare again."
    opening = describe_harm(case.stats.score)
    loops = [loop for loop in case.loops if loop.diagnosis and case.culprits[0] in loop.layers]
    return {
        "where": [
            *(f"{mark}{opening} at {name_group(names)}." for mark, names in zip(marks, groups, strict=True)),
            *(loop.describe_leader() for loop in loops),
            describe_blocks(case.setup, ranking, is_placed=True),
        ],
        "why": [mark + to_sentence(diagnosis.cause.meaning) for mark, diagnosis in found.items()],
        "evidence": [mark + _describe_evidence(diagnosis) for mark, diagnosis in found.items()],
        # Keeping all the culprits in float mends every fault.
        "advice": [
            advice
            if len(by_advice) == 1 or advice.startswith(proof.action)
            else f"For {mark.strip()}: {advice}"
            for advice, mark in by_advice.items()
        ],
        "confidence": f"{_describe_proof(case, proof, case.culprits)}{rest} {_describe_samples(case)}",
    }


def unexplained(case: Case) -> Answers:
    if difference := _describe_difference(case):
        return {"why": f"No layer's values explain that. {difference}"}
    return {
        "where": f"The layers' own errors explain only {case.ranking.impacts.explained:.0%} of that, so the cause "
        "lies in something that was not paired or traced.",
        "advice": "See the warnings and what was left out.",
    }


def one_leader(case: Case, proof: Outcome) -> Answers:
    first = case.ranking.order[0]
    found, run = case.ranking.diagnoses[first], _describe_proof(case, proof, case.ranking.proof.layers)
    return {
        "where": [f"Most of the error seems to start at {first}.", describe_blocks(case.setup, case.ranking)],
        "why": to_sentence(found.cause.meaning),
        "evidence": _describe_evidence(found),
        "advice": _describe_remedies(case),
        "confidence": f"That layer is not the whole story. {run} {_describe_samples(case)}",
    }


def spread(case: Case) -> Answers:
    setup, ranking = case.setup, case.ranking
    why = "No one fault was found: the errors of many layers add up."
    if ranking.activations_share is not None:
        share = ranking.activations_share
        why += f" The activations' steps cause {share:.0%} of the error; weights and clipping cause the rest."
    rough = "" if ranking.impacts.adds_up else "The layers' errors interact, so these shares are rough."
    return {
        "where": [
            "The loss is spread over many layers.",
            describe_blocks(setup, ranking),
            describe_operators(setup, ranking),
        ],
        "why": why,
        "advice": _describe_remedies(case),
        "confidence": f"{rough} {_describe_samples(case)}",
    }


def describe_device(case: Case) -> str:
    """Answer "is it my model, or the device?"."""
    if not (case.split and case.device):
        return ""
    found = (case.ranking.diagnoses.get(name) for name in case.culprits)
    kernels = {
        diagnosis.cause.detail for diagnosis in found if diagnosis and diagnosis.cause.code == "kernel"
    }
    is_blamed = bool(kernels)
    is_fallback = is_blamed and case.has_fallback and DEVICE_KERNEL.detail not in kernels
    source = f"nodes that {case.device} left to the CPU" if is_fallback else case.device
    split = describe_split(case.split, case.stats.score, case.device, source, is_blamed)
    if is_blamed or case.split.added.is_sound or case.setup.pairs.keys() >= {*case.setup.topology.inputs}:
        return split
    return f"{split} What the device was fed is not known, and another input would have the same effect."


def _describe_proof(case: Case, proof: Outcome, layers: list[str]) -> str:
    diagnoses = case.ranking.diagnoses
    ways = {_MENDED.get(diagnoses[name].cause.code, "") for name in layers if name in diagnoses}
    return describe_proof(proof, layers, len(case.labels), how=ways.pop() if len(ways) == 1 else "")


def _describe_evidence(found: LayerCause) -> str:
    """Another operator is its own evidence, and has just been named."""
    return found.evidence.replace(f", and {found.cause.meaning}", "")


def _describe_difference(case: Case) -> str:
    return (
        "The models differ at {}: {}. That is the likely cause.".format(*case.difference)
        if case.difference
        else ""
    )


def _describe_remedies(case: Case) -> list[str]:
    best = [describe_remedy(outcome, len(case.labels)) for outcome in filter(None, [case.ranking.advised])]
    if case.ranking.can_run:
        return best or ["None of the usual quantizer settings that were tried gains a decibel."]
    return [*best, _UNTRIED]


def _describe_samples(case: Case) -> str:
    count = len(case.labels)
    if count < thresholds.EXAMINED_SAMPLES:
        return f"This rests on only {pluralize(count, 'sample')}."
    if stream := case.stats.stream:
        worst = min(stream.scores, key=lambda span: stream.scores[span].snr_db)
        return f"The loss is worst from {stream.stream.labels[worst.start]} on."
    return f"The loss is worst on sample {case.labels[case.ranking.samples[0]]}."


def list_untested(evidence: Evidence) -> list[str]:
    """Name what the samples never tried, and so what even `ok` says nothing about."""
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
