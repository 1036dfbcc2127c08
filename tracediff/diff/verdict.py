"""Choose the verdict: say in a few plain sentences what the evidence supports, and no more."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from tracediff import thresholds
from tracediff.diff.causes.catalogue import DEVICE_KERNEL, Severity
from tracediff.diff.evidence import Evidence
from tracediff.diff.exported.verdict import judge_export
from tracediff.diff.ranking import Ranking
from tracediff.diff.result import Verdict
from tracediff.diff.wording import (
    advise,
    describe_loss,
    describe_proof,
    describe_remedy,
    describe_split,
    describe_spread,
)
from tracediff.errors import first_few, pluralize
from tracediff.numerics.metrics import SNR_LIMIT_DB
from tracediff.traces.trace import Doubt

_NEXT_STEP = "If both give wrong answers, check the preprocessing next."
_UNTRIED = (
    "Untried, since the candidate cannot be run here: 16-bit activations and per-channel weights often help."
)


@dataclass(frozen=True)
class _Case(Evidence):
    snr_db: float | None  # of the worst output metric
    loss: str  # what the user loses, as a sentence without its full stop
    culprits: list[str]
    unscored: list[str]  # judged outputs that could not be compared

    @property
    def is_sound(self) -> bool:
        least = thresholds.SURELY_OK_DB if self.culprits else thresholds.OK_DB
        return (self.snr_db or 0) >= least and self.stats.score.agrees


class Decision(NamedTuple):
    verdict: Verdict
    rule: str  # the name of the one that held


def decide(evidence: Evidence) -> Decision:
    stats, judge, mistake = evidence.stats, evidence.setup.judge, evidence.mistake
    culprits = (
        [evidence.input_mismatch.tensor] if evidence.input_mismatch else _choose_culprits(evidence.ranking)
    )
    culprits[1:] = [name for name in culprits[1:] if not evidence.setup.pairs[name].doubt]
    unscored = [n for n in judge.judged if n not in stats.not_numeric and not stats.has_scored(n, judge)]
    snr = stats.score.snr_db if stats.score.snrs else None
    case = _Case(
        **vars(evidence), snr_db=snr, loss=describe_loss(stats.score), culprits=culprits, unscored=unscored
    )
    verdict, rule = next((found, rule) for rule in _RULES if (found := rule(case)))
    # Where only a length differs, a poor figure from before that point is known to be poor.
    is_unknown = unscored and (case.is_sound or not judge.data_shaped.issuperset(unscored))
    is_blamed = verdict.status == "localized" or rule is _wrong_input
    verdict = Verdict(
        verdict.status,
        " ".join(
            [_add_split(verdict.summary, case), *evidence.remarks, *[_NEXT_STEP] * (verdict.status == "ok")]
        ),
        None if is_unknown or (mistake and mistake.spoils_figures) else snr,
        (verdict.culprits or culprits or evidence.ranking.order[:1]) if is_blamed else [],
    )
    return Decision(
        verdict, mistake.code if mistake and rule in (_spoiled, _mistaken) else rule.__name__.strip("_")
    )


def _add_split(summary: str, case: _Case) -> str:
    """Whose loss it is comes straight after how large it is."""
    if not (case.split and case.device):
        return summary
    found = (case.ranking.diagnoses.get(name) for name in case.culprits)
    kernels = {
        diagnosis.cause.detail for diagnosis in found if diagnosis and diagnosis.cause.code == "kernel"
    }
    is_blamed, opening = bool(kernels), f"{case.loss}. "
    is_fallback = is_blamed and case.has_fallback and DEVICE_KERNEL.detail not in kernels
    source = f"nodes that {case.device} left to the CPU" if is_fallback else case.device
    split = describe_split(case.split, case.stats.score, case.device, source, is_blamed)
    if not (
        is_blamed or case.split.added.is_sound or case.setup.pairs.keys() >= {*case.setup.topology.inputs}
    ):
        split += " What the device was fed is not known, and another input would have the same effect."
    if summary.startswith(opening):
        return f"{opening}{split} {summary.removeprefix(opening)}"
    return f"{summary} {split}"


def _choose_culprits(ranking: Ranking) -> list[str]:
    if ranking.method == "drop":
        first, *others = (ranking.drops_db[name] for name in ranking.order)
        is_clear = first >= max(thresholds.CLEAR_DROP_DB, max(others, default=0) + thresholds.CLEAR_DB)
        return ranking.order[:1] if is_clear else []
    proof = ranking.proof
    # NaN, or another operator, is a fault even where mending it is not enough.
    sure = [group for group in proof.groups if group.cause.severity is Severity.FAULT]
    groups = (
        proof.groups
        if proof.is_proven
        else sure
        if sum(g.share for g in sure) >= thresholds.CULPRITS_SHARE
        else []
    )
    return [name for name in ranking.order if any(name in group.layers for group in groups)]


def _spoiled(case: _Case) -> Verdict | None:
    return (
        Verdict(case.mistake.status, case.mistake.text)
        if case.mistake and case.mistake.spoils_figures
        else None
    )


def _wrong_input(case: _Case) -> Verdict | None:
    if (found := case.input_mismatch) is None:
        return None
    summary = f"{case.loss}. The candidate's input is not the reference's: {found.problem}."
    return Verdict("input", f"{summary} {found.diagnosis.cause.advice}")


def _mistaken(case: _Case) -> Verdict | None:
    if case.mistake is None or case.is_sound or case.snr_db is None:
        return None
    return Verdict(case.mistake.status, f"{case.loss}. {case.mistake.text}")


def _wrong_export(case: _Case) -> Verdict | None:
    return judge_export(case.export, case.setup, case.stats, case.loss) if case.export else None


def _wrong_shape(case: _Case) -> Verdict | None:
    misshapen = {
        n: shapes for n, shapes in case.stats.misshapen.items() if n not in case.setup.judge.data_shaped
    }
    lost = [name for name in case.setup.judge.judged if name in misshapen]
    explained = sum(case.ranking.shares.values())
    is_unexplained = (case.snr_db or 0) < thresholds.OK_DB and explained < thresholds.NOTABLE_SHARE
    if not (lost or (misshapen and is_unexplained and not case.culprits)):
        return None
    first = case.setup.in_graph_order(misshapen)[0]
    loss = f"The output {lost[0]} has another shape" if lost else case.loss
    return Verdict(
        "inconclusive",
        f"{loss}. Shapes first differ at {first}: {misshapen[first]}. "
        + (_describe_difference(case) or "Check that layer's attributes, and that these are the same model."),
    )


def _no_outputs(case: _Case) -> Verdict | None:
    """As between two vendors' dumps, which do not say what the outputs are."""
    if case.snr_db is not None:
        return None
    lowest = min(layer.snr_db for layer in case.stats.layers.values())
    layers = pluralize(len(case.stats.layers), "paired tensor")
    if lowest >= thresholds.SURELY_OK_DB and not case.stats.misshapen:
        how = "exactly" if lowest >= SNR_LIMIT_DB else f"to {lowest:.0f} dB or more"
        summary = f"No output is known, but all {layers} agree with the reference {how} on these inputs."
        return Verdict("ok", summary)
    return Verdict(
        "inconclusive",
        f"No output could be compared, so it is unknown whether the differences matter. Of {layers}, "
        f"{case.ranking.order[0]} stands out most. Name the float model with --model, and include the outputs.",
    )


def _hidden_overflow(case: _Case) -> Verdict | None:
    """A traced tensor overflows, which would wreck the outputs, and yet they are sound."""
    first = case.ranking.order[0]
    found = case.ranking.diagnoses.get(first)
    if not (
        found
        and found.cause.code == "overflow"
        and case.ranking.impacts.snrs.get(first, 0) < 0 < (case.snr_db or 0) - thresholds.OK_DB
    ):
        return None
    return Verdict(
        "localized",
        f"{case.loss}, but values overflow at {first} once they are stored in the model's own type. This runtime "
        f"hides that by computing in float32, and float16 hardware will not. {found.cause.advice}",
    )


def _fine(case: _Case) -> Verdict | None:
    if not case.is_sound:
        return None
    if case.unscored:
        names = first_few(case.unscored, 3)
        reason = "has another length" if case.unscored[0] in case.stats.misshapen else "could not be compared"
        summary = f"What was paired agrees to {case.snr_db:.0f} dB, but the output {names} {reason}."
        return Verdict("inconclusive", f"{summary} If results are wrong, look after the last paired tensor.")
    summary = (
        f"{case.loss}: the candidate agrees with the reference on {pluralize(len(case.labels), 'sample')}"
    )
    sample, first = case.ranking.samples[0], case.ranking.order[0]
    if (lowest := case.stats.by_sample[sample].snr_db) < thresholds.POOR_DB:
        summary += f", but sample {case.labels[sample]} reads only {lowest:.1f} dB"
    elif (
        (case.snr_db or 0) < thresholds.NEGLIGIBLE_DB
        and first in case.ranking.faulty
        and case.ranking.shares[first] >= thresholds.CULPRITS_SHARE
    ):
        summary += f", and most of that error starts at {first}"
    closing = f" {case.mistake.text}" if case.mistake else ""
    return Verdict("ok", f"{summary}.{_describe_few_samples(len(case.labels))}{closing}")


def _describe_few_samples(count: int) -> str:
    if count >= thresholds.FEW_SAMPLES:
        return ""
    unseen = 1 - 0.05 ** (1 / count)  # the upper 95% bound on a share that was seen in none
    return f" So few prove little: a failure on up to {unseen:.0%} of all inputs could have gone unseen."


def _no_replay(case: _Case) -> Verdict | None:
    ranking = case.ranking
    if ranking.method == "blame":
        return None
    summary = f"{case.loss}."
    if ranking.method == "snr":
        return Verdict(
            "inconclusive", f"{summary} --fast lists victims, not causes; run without it to find the layer."
        )
    return Verdict(
        "localized" if case.culprits else "inconclusive",
        f"{summary} The SNR falls most across {ranking.order[0]}, by {ranking.drops_db[ranking.order[0]]:.0f} dB. "
        "That is weaker evidence than a replay, and gives no cause"
        + ("." if case.has_float_model else ": name the float model with --model."),
    )


def _too_few_pairs(case: _Case) -> Verdict | None:
    first, few = case.ranking.order[0], case.setup.describe_few_pairs()
    if case.setup.is_stretch(first):
        where = (
            f" The error arises somewhere in the {len(case.setup.nodes(first))} nodes that end at {first}."
        )
    elif few and not (case.culprits and case.ranking.proof.is_proven):
        where = ""
    else:
        return None
    advice = (
        "Dump more layers, or name the files with --write-map and --map."
        if case.is_dump
        else "Trace more layers, or compare with the very file that the candidate was made from."
    )
    opening = f"{few}, which is too few" if few else "Too few tensors could be paired"
    return Verdict("inconclusive", f"{opening} to name a layer. {case.loss}.{where} {advice}")


def _wrong_calibration(case: _Case) -> Verdict | None:
    if not case.calibration_mismatch or (
        case.culprits and not case.ranking.diagnoses[case.culprits[0]].cause.is_in_range
    ):
        return None
    return Verdict(
        "diffuse",
        f"{case.loss}. The loss is spread over the model: {case.calibration_mismatch} {_describe_remedies(case)}",
    )


def _guessed_pairs(case: _Case) -> Verdict | None:
    """A fitted scale can hide a fault until a later layer, and so can a tensor that could not be paired."""
    first = case.culprits[0] if case.culprits else None
    found = case.ranking.diagnoses.get(first or "")
    least = Doubt.GAP if found and found.cause.survives_guesses else Doubt.UNCONFIRMED
    if first is None or case.setup.pairs[first].doubt < least:
        return None

    guessed = "names or scales" if case.is_dump else "pairs"
    advice = " Check them with --write-map, and give them with --map." * case.is_dump
    return Verdict(
        "inconclusive",
        f"{case.loss}. The error shows first at {first}, but {guessed} had to be guessed there, so it may start a "
        f"few layers earlier.{advice}",
    )


def _localized(case: _Case) -> Verdict | None:
    ranking, findings = case.ranking, defaultdict(list)
    if not (case.culprits and ranking.proof.trial):
        return None
    for name in case.culprits:
        findings[ranking.diagnoses[name].cause.meaning].append(name)
    shown = list(findings.items())[: thresholds.MOST_CULPRITS]
    places = "; and at ".join(
        f"{first_few(names, 1 if names[2:] else 2)}: {meaning}" for meaning, names in shown
    )
    trial = ranking.proof.trial
    parts = [
        f"{case.loss}. Accuracy breaks at {places}.",
        *(
            loop.describe_leader()
            for loop in case.loops
            if loop.diagnosis and case.culprits[0] in loop.layers
        ),
        describe_proof(trial, case.culprits, len(case.labels)),
    ]
    if not ranking.proof.is_proven:
        parts.append("So something else is wrong too: mend this first, and compare again.")
    elif not trial.after.is_sound:
        parts.append("So some loss lies elsewhere too.")
    advice = (advise(ranking, names[0]) or "" for _, names in shown)
    parts += dict.fromkeys(advice)
    return Verdict("localized", " ".join(parts) + _describe_doubt(case))


def _spread(case: _Case) -> Verdict:
    ranking, trial = case.ranking, case.ranking.proof.trial
    if (explained := ranking.impacts.explained) < thresholds.NOTABLE_SHARE:
        if difference := _describe_difference(case):
            return Verdict("inconclusive", f"{case.loss}. No layer's values explain that. {difference}")
        return Verdict(
            "inconclusive",
            f"{case.loss}. The layers' own errors explain only {explained:.0%} of that, so the cause lies in something "
            "that was not paired or traced. See the warnings and what was left out.",
        )
    first = ranking.order[0]
    if trial and ranking.shares[first] >= thresholds.CULPRITS_SHARE:
        cause = ranking.diagnoses[first].cause
        opening = (
            f"{case.loss}. Most of the error seems to start at {first}: {cause.meaning}. But that is not the whole "
            f"story. {describe_proof(trial, ranking.proof.layers, len(case.labels))}"
        )
    else:
        opening = f"{case.loss}. The loss is spread over many layers. {describe_spread(case.setup, ranking)}"
    return Verdict("diffuse", f"{opening} {_describe_remedies(case)}{_describe_doubt(case)}")


def _describe_difference(case: _Case) -> str:
    return (
        "The models differ at {}: {}. That is the likely cause.".format(*case.difference)
        if case.difference
        else ""
    )


def _describe_remedies(case: _Case) -> str:
    best = [describe_remedy(trial) for trial in case.ranking.remedies[:1]]
    if case.ranking.can_run:
        return best[0] if best else "None of the usual quantizer settings that were tried gains a decibel."
    return " ".join([*best, _UNTRIED])


def _describe_doubt(case: _Case) -> str:
    count = len(case.labels)
    if count < thresholds.EXAMINED_SAMPLES:
        return f" This rests on only {pluralize(count, 'sample')}."
    return f" The loss is worst on sample {case.labels[case.ranking.samples[0]]}."


# The first rule that holds gives the verdict.
_RULES = (
    _spoiled,
    _wrong_input,
    _mistaken,
    _wrong_export,
    _wrong_shape,
    _no_outputs,
    _hidden_overflow,
    _fine,
    _no_replay,
    _too_few_pairs,
    _wrong_calibration,
    _guessed_pairs,
    _localized,
    _spread,
)
