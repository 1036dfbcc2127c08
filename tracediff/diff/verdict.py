"""Choose the verdict: say in a few plain sentences what the evidence supports, and no more."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from tracediff import thresholds
from tracediff.diff.evidence import Evidence
from tracediff.diff.output_metrics import find_worst, pool
from tracediff.diff.ranking import Ranking
from tracediff.diff.result import Verdict
from tracediff.errors import first_few, pluralize
from tracediff.graph.ops import LINEAR_OPS
from tracediff.numerics.metrics import SNR_LIMIT_DB

# For loss that is spread over many layers, by the cause that weighs most.
_SPREAD_ADVICE = {
    "rounding": "What usually helps then is 16-bit activations, percentile calibration or quantization-aware training.",
    "weights": "Per-channel or wider weights usually help most then, followed by bias correction.",
    "clipping": "Calibrating on more, and more typical, samples usually helps then.",
}


@dataclass(frozen=True)
class _Case(Evidence):
    snr_db: float | None  # of the worst output metric
    state: str  # that figure in words
    culprits: list[str]


class Decision(NamedTuple):
    verdict: Verdict
    culprits: list[str]
    rule: str  # the name of the one that held


def decide(evidence: Evidence) -> Decision:
    metric, snr = find_worst(pool(list(evidence.stats.by_sample.values())))
    reading = (
        f"reads {snr:.1f} dB" if snr > -SNR_LIMIT_DB else "holds NaN or infinity, or nothing of the signal"
    )
    state = f"{metric.label} {reading}" if metric else "the outputs are in doubt"
    culprits = (
        [evidence.input_mismatch.tensor] if evidence.input_mismatch else _choose_culprits(evidence.ranking)
    )
    case = _Case(**vars(evidence), snr_db=snr if metric else None, state=state, culprits=culprits)
    verdict, rule = next((found, rule) for rule in _RULES if (found := rule(case)))
    return Decision(
        verdict, culprits if verdict.status in ("localized", "input") else [], rule.__name__.strip("_")
    )


def _choose_culprits(ranking: Ranking) -> list[str]:
    """The faulty layers that matter, if together they cause most of the error."""
    if ranking.method == "drop":
        first, *others = (ranking.drops_db[name] for name in ranking.order)
        return (
            ranking.order[:1]
            if first >= max(thresholds.CLEAR_DROP_DB, max(others, default=0) + thresholds.CLEAR_DB)
            else []
        )
    faulty = [name for name in ranking.order if name in ranking.faulty]
    notable = [
        name
        for name in faulty
        if ranking.shares[name] >= thresholds.NOTABLE_SHARE * ranking.shares[faulty[0]]
    ]
    causes = {ranking.diagnoses[name].cause.code for name in notable}
    # A kernel's fault is one finding, however many layers use that kernel.
    culprits = [n for n in faulty if n in notable or ranking.diagnoses[n].cause.code in causes & {"kernel"}]
    total = sum(ranking.shares[name] for name in culprits)
    # Impacts do not add up once the outputs are wrecked, so a fault may also simply dwarf all else.
    dwarfs = total >= thresholds.CULPRITS_SHARE / 2 and total >= thresholds.DWARFING_SHARE * sum(
        ranking.shares.values()
    )
    return (
        culprits
        if (total >= thresholds.CULPRITS_SHARE or dwarfs)
        and (len(notable) <= thresholds.MOST_CULPRITS or len(causes) == 1)
        else []
    )


def _wrong_input(case: _Case) -> Verdict | None:
    if case.input_mismatch is None:
        return None
    summary = f"The candidate's input is not the reference's: {case.input_mismatch.problem}. As a result {case.state}."
    return Verdict("input", f"{summary} {case.input_mismatch.diagnosis.cause.advice}")


def _wrong_shape(case: _Case) -> Verdict | None:
    misshapen = case.stats.misshapen
    lost = [name for name in case.setup.topology.outputs if name in misshapen]
    is_unexplained = (case.snr_db or 0) < thresholds.OK_DB and sum(
        case.ranking.shares.values()
    ) < thresholds.NOTABLE_SHARE
    if not (lost or (misshapen and is_unexplained and not case.culprits)):
        return None
    first = case.setup.in_graph_order(misshapen)[0]
    state = f"the output {lost[0]} has another shape" if lost else case.state
    return Verdict(
        "inconclusive",
        f"The candidate differs: {state}. Shapes first differ at {first}: {misshapen[first]}. "
        "Check that layer's attributes, and that these are the same model.",
    )


def _no_outputs(case: _Case) -> Verdict | None:
    """As between two vendors' dumps, which do not say what the outputs are."""
    if case.snr_db is not None:
        return None
    lowest = min(totals.accumulated.snr_db for totals in case.stats.layers.values())
    layers = pluralize(len(case.stats.layers), "paired tensor")
    if lowest >= thresholds.SURELY_OK_DB and not case.stats.misshapen:
        how = "exactly" if lowest >= SNR_LIMIT_DB else f"to {lowest:.0f} dB or more"
        summary = f"No output is known, but all {layers} agree with the reference {how} on these inputs."
        return Verdict("ok", f"{summary} If both give wrong answers, check the preprocessing next.")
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
        and case.ranking.impacts.snr_db(first) < 0 < (case.snr_db or 0) - thresholds.OK_DB
    ):
        return None
    return Verdict(
        "localized",
        f"Values overflow at {first} once they are stored in the model's own type. This runtime hides that by "
        f"computing in float32 ({case.state}), but float16 hardware will not. {found.cause.advice}",
    )


def _fine(case: _Case) -> Verdict | None:
    snr, stats = case.snr_db or 0.0, case.stats
    agrees = all(
        totals.same_class >= thresholds.LEAST_AGREEMENT * totals.positions
        for totals in stats.outputs.values()
    )
    if snr < thresholds.SURELY_OK_DB and (snr < thresholds.OK_DB or case.culprits or not agrees):
        return None
    missing = [
        name for name in case.setup.topology.outputs if name not in {*stats.outputs, *stats.not_numeric}
    ]
    if missing:
        lost = first_few(missing, 3)
        summary = f"What was paired agrees ({case.state}), but the output {lost} could not be compared."
        return Verdict("inconclusive", f"{summary} If results are wrong, look after the last paired tensor.")
    samples = pluralize(len(case.labels), "sample")
    how = "its outputs are identical" if snr >= SNR_LIMIT_DB else case.state
    sample = case.ranking.samples[0]
    if (lowest := find_worst(stats.by_sample[sample])[1]) < thresholds.POOR_DB:
        how += f", but sample {case.labels[sample]} reads only {lowest:.1f} dB"
    elif case.culprits and snr < thresholds.NEGLIGIBLE_DB:
        how += f", and most of that error starts at {case.culprits[0]}"
    return Verdict(
        "ok",
        f"The candidate agrees with the reference on these inputs ({samples}): {how}. "
        "If both give wrong answers, check the preprocessing next.",
    )


def _no_replay(case: _Case) -> Verdict | None:
    ranking = case.ranking
    if ranking.method == "blame":
        return None
    summary = f"The candidate differs: {case.state}."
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
    first = case.ranking.order[0]
    nodes = case.setup.nodes(first)
    if sum(node.op in LINEAR_OPS for node in nodes) <= thresholds.LONGEST_LAYER:
        return None
    return Verdict(
        "inconclusive",
        f"The candidate differs: {case.state}. The error arises somewhere in the {len(nodes)} nodes that end at "
        f"{first}, but none of their tensors were paired. Dump more layers to narrow it down.",
    )


def _wrong_calibration(case: _Case) -> Verdict | None:
    if not case.calibration_mismatch or (
        case.culprits and not case.ranking.diagnoses[case.culprits[0]].cause.is_in_range
    ):
        return None
    return Verdict("diffuse", f"The loss is spread over the model: {case.state}. {case.calibration_mismatch}")


def _guessed_pairs(case: _Case) -> Verdict | None:
    """A fitted scale hides a fault until a later layer, and a badly broken tensor cannot be paired by value."""
    first = case.culprits[0] if case.culprits and case.guesses else None
    if first is None or case.ranking.diagnoses[first].cause.survives_guesses:
        return None
    return Verdict(
        "inconclusive",
        f"The candidate differs: {case.state}. The error shows first at {first}, but the dump's names or scales had "
        f"to be guessed (see {first_few(case.guesses)}), so it may start a few layers earlier. Give them with --map.",
    )


def _localized(case: _Case) -> Verdict | None:
    if not case.culprits:
        return None
    groups = defaultdict(list)
    for name in case.culprits:
        groups[case.ranking.diagnoses[name].cause.meaning].append(name)
    places = "; and at ".join(
        f"{first_few(names, 2)}: {meaning}" for meaning, names in list(groups.items())[:2]
    )
    advice = case.ranking.diagnoses[case.culprits[0]].cause.advice
    return Verdict(
        "localized", f"Accuracy breaks at {places}. As a result {case.state}{_steadiness(case)}. {advice}"
    )


def _spread(case: _Case) -> Verdict:
    ranking, state = case.ranking, case.state + _steadiness(case)
    explained, first = sum(ranking.shares.values()), ranking.order[0]
    if not ranking.diagnoses.keys() & ranking.shares.keys() or (
        explained < thresholds.NOTABLE_SHARE and ranking.impacts.is_exhaustive
    ):
        return Verdict(
            "inconclusive",
            f"The candidate differs: {state}. The layers' own errors explain only {explained:.0%} of that, so the "
            "cause lies in something that was not paired or traced. See the warnings and what was left out.",
        )
    if ranking.shares[first] >= max(thresholds.CULPRITS_SHARE, thresholds.LEADING_SHARE * explained):
        return Verdict(
            "diffuse",
            f"No layer looks faulty, but ordinary quantization loss adds up: {state}. The model is most sensitive "
            f"at {first}, with about {ranking.shares[first]:.0%} of the error, so more bits there would help most.",
        )
    weight: dict[str, float] = defaultdict(float)
    for name, found in ranking.diagnoses.items():
        weight[found.cause.code] += ranking.shares.get(name, 0)
    advice = _SPREAD_ADVICE.get(max(weight, key=weight.__getitem__), _SPREAD_ADVICE["rounding"])
    return Verdict("diffuse", f"The loss is spread over many layers, with no one culprit: {state}. {advice}")


def _steadiness(case: _Case) -> str:
    ranking = case.ranking
    if len(ranking.samples) < 2:
        return ", on the one sample given"
    changes = len(ranking.leaders) > 1
    return f", worst on sample {case.labels[ranking.samples[0]]}" + (
        "; the ranking changes from sample to sample" if changes else ""
    )


# The first rule that holds gives the verdict.
_RULES = (
    _wrong_input,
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
