"""Say in a few plain sentences what the evidence supports, and no more. docs/method.md lists the thresholds."""

from collections import Counter

from tracediff.diff.advice import ADVICE, MEANING
from tracediff.diff.bench import Bench
from tracediff.diff.blame import Ranking
from tracediff.diff.calibration import calibration_mismatch
from tracediff.diff.causes import Finding
from tracediff.diff.feeds import Mistake
from tracediff.diff.gauges import pooled, worst
from tracediff.diff.report import Verdict
from tracediff.diff.survey import Survey
from tracediff.errors import counted, some
from tracediff.metrics import SNR_LIMIT_DB

SURELY_OK_DB = 30.0
OK_DB = 25.0  # unless one fault causes most of the error
_LEAST_AGREEMENT = 0.9
_MOST = 0.5  # of the outputs' error
_NOTABLE = 0.15
_CLEAR_DROP_DB = 15.0
_LONGEST_LAYER = 4  # weighted nodes; beyond that a "layer" is a stretch of the model


def decide(bench: Bench, survey: Survey, ranking: Ranking) -> tuple[Verdict, list[str]]:
    """The verdict, and the layers that it names."""
    gauge, snr = worst(pooled(list(survey.readings.values())))
    lost = [name for name in bench.topology.outputs if name in survey.misshapen]
    if lost:
        first = bench.in_graph_order(survey.misshapen)[0]
        summary = (
            f"The output {lost[0]} has another shape in the candidate. Shapes first differ at {first}: "
            f"{survey.misshapen[first]}. Check that layer's attributes, and that these are the same model."
        )
        return Verdict("inconclusive", summary), []
    if gauge is None:
        return _without_outputs(survey, ranking), []
    state = f"{gauge.label} reads {snr:.1f} dB" if snr > -SNR_LIMIT_DB else f"{gauge.label} is destroyed"
    culprits = _culprits(ranking)
    is_hidden_overflow = any(ranking.findings[name].cause == "overflow" for name in culprits[:1]) and any(
        notice.code == "observer-effect" for notice in bench.candidate.info.warnings
    )
    agrees = all(t.same_class >= _LEAST_AGREEMENT * t.positions for t in survey.outputs.values())
    if not is_hidden_overflow and (snr >= SURELY_OK_DB or (snr >= OK_DB and agrees and not culprits)):
        return _ok(bench, survey, snr, state), []
    if ranking.method == "snr":
        summary = f"The candidate differs: {state}. --fast lists victims, not causes; run without it to find the layer."
        return Verdict("inconclusive", summary), []
    if ranking.method == "drop":
        return _by_drop(ranking, state)
    first = ranking.order[0]
    stretch = bench.topology.upstream([first], bench.cuts)[0]
    if sum(node.op in ("Conv", "Gemm", "MatMul") for node in stretch) > _LONGEST_LAYER:
        summary = (
            f"The candidate differs: {state}. The error arises somewhere in the {len(stretch)} nodes that end at "
            f"{first}, but none of their tensors were paired. Dump more layers to narrow it down."
        )
        return Verdict("inconclusive", summary), []
    is_quantization_loss = not culprits or ranking.findings[first].cause in ("clipping", "coarse")
    mismatch = calibration_mismatch(bench, ranking.samples[-1]) if is_quantization_loss else None
    if mismatch:
        return Verdict("diffuse", f"The loss is spread over the model: {state}. {mismatch}"), []
    if culprits:
        return _localized(bench, ranking, culprits, state, is_hidden_overflow), culprits
    return _spread(bench, ranking, state), []


def wrong_input(survey: Survey, mistake: Mistake) -> Verdict:
    gauge, snr = worst(pooled(list(survey.readings.values())))
    result = f" As a result {gauge.label} reads {snr:.1f} dB." if gauge else ""
    summary = f"The candidate's input is not the reference's: {mistake.problem}.{result}"
    return Verdict("input", f"{summary} {mistake.finding.advice}")


def _culprits(ranking: Ranking) -> list[str]:
    """The faulty layers that matter, if together they cause most of the error."""
    faulty = [name for name in ranking.order if name in ranking.faulty]
    notable = [name for name in faulty if ranking.shares[name] >= _NOTABLE * ranking.shares[faulty[0]]]
    kernels = [name for name in faulty if ranking.findings[name].cause == "kernel"]
    culprits = [name for name in faulty if name in notable or (name in kernels and kernels[0] in notable)]
    total = sum(ranking.shares[name] for name in culprits)
    # Impacts do not add up once the outputs are wrecked, so a fault may also simply dwarf all else.
    dwarfs = total >= _NOTABLE and total >= 0.75 * sum(ranking.shares.values())
    is_few = len(culprits) <= 3 or len({ranking.findings[name].cause for name in culprits[:4]}) == 1
    return culprits if (total >= _MOST or dwarfs) and is_few else []


def _ok(bench: Bench, survey: Survey, snr: float, state: str) -> Verdict:
    samples = counted(len(bench.reference.samples), "sample")
    how = "its outputs are identical" if snr >= SNR_LIMIT_DB else f"at worst, {state}"
    missing = [
        name for name in bench.topology.outputs if name not in survey.outputs.keys() | survey.not_numeric
    ]
    if missing:
        summary = (
            f"The outputs that were paired agree ({state}), but {some(missing, 3)} could not be compared."
        )
        return Verdict("inconclusive", summary)
    return Verdict(
        "ok",
        f"The candidate agrees with the reference on these inputs ({samples}): {how}. "
        "If both give wrong answers, check the preprocessing next.",
    )


def _localized(bench: Bench, ranking: Ranking, culprits: list[str], state: str, is_hidden: bool) -> Verdict:
    groups: dict[str, list[str]] = {}
    for name in culprits:
        groups.setdefault(_meaning(ranking.findings[name]), []).append(name)
    places = "; and at ".join(f"{some(names, 3)}: {meaning}" for meaning, names in list(groups.items())[:2])
    if is_hidden:
        state = "this CPU hides it by computing float16 in float32, which float16 hardware will not"
    sentences = [
        f"Accuracy breaks at {places}.",
        f"As a result {state}{_steadiness(bench, ranking, culprits)}.",
    ]
    if is_hidden:
        sentences[1] = f"{state.capitalize().replace('cpu', 'CPU')}."
    return Verdict("localized", " ".join([*sentences, ranking.findings[culprits[0]].advice]))


def _meaning(found: Finding) -> str:
    return MEANING["saturation" if found.advice == ADVICE["saturation"] else found.cause]


def _steadiness(bench: Bench, ranking: Ranking, culprits: list[str]) -> str:
    if len(ranking.samples) < 2:
        return ", on the one sample given"
    clause = f", worst on sample {bench.reference.samples[ranking.samples[0]]}"
    others = sum(leader not in culprits for leader in ranking.leaders.values())
    if others and (culprits or len(set(ranking.leaders.values())) > 1):
        clause += "; the ranking changes from sample to sample"
    return clause


def _spread(bench: Bench, ranking: Ranking, state: str) -> Verdict:
    explained = sum(ranking.shares.values())
    state += _steadiness(bench, ranking, [])
    if explained < _NOTABLE and (ranking.impacts.is_exhaustive or not ranking.shares):
        return Verdict(
            "inconclusive",
            f"The candidate differs: {state}. The layers' own errors explain only {explained:.0%} of that, so the "
            "cause lies in something that was not paired or traced. See the warnings and what was left out.",
        )
    first = ranking.order[0]
    causes = Counter[str]()
    for name, found in ranking.findings.items():
        causes[found.cause] += ranking.shares.get(name, 0)  # type: ignore[assignment]
    remedy = {
        "weights": "Per-channel or wider weights usually help most then, followed by bias correction.",
        "clipping": "Calibrating on more, and more typical, samples usually helps then.",
    }.get(
        causes.most_common(1)[0][0],
        "What usually helps then is 16-bit activations, percentile calibration or quantization-aware training.",
    )
    if ranking.shares[first] >= _MOST and explained < 1.5:
        return Verdict(
            "diffuse",
            f"No layer is faulty, but ordinary quantization loss adds up: {state}. The model is most sensitive at "
            f"{first}, with {ranking.shares[first]:.0%} of the error, so more bits there would help most.",
        )
    return Verdict("diffuse", f"The loss is spread over many layers, with no one culprit: {state}. {remedy}")


def _by_drop(ranking: Ranking, state: str) -> tuple[Verdict, list[str]]:
    first, *others = ranking.order
    drop = ranking.drops_db[first]
    is_clear = drop >= _CLEAR_DROP_DB and all(ranking.drops_db[name] < drop - 6 for name in others[:1])
    summary = (
        f"The candidate differs: {state}. The SNR falls most across {first}, by {drop:.0f} dB. "
        "That is weaker evidence than a replay, and gives no cause: name the float model with --model."
    )
    return Verdict("localized" if is_clear else "inconclusive", summary), [first] * is_clear


def _without_outputs(survey: Survey, ranking: Ranking) -> Verdict:
    lowest = min(totals.accumulated.snr_db for totals in survey.layers.values())
    layers = counted(len(survey.layers), "paired tensor")
    if lowest >= SURELY_OK_DB:
        summary = f"No output could be compared, but all {layers} agree with the reference to {lowest:.0f} dB or more."
        return Verdict("ok" if lowest >= SNR_LIMIT_DB else "inconclusive", summary)
    return Verdict(
        "inconclusive",
        f"No output could be compared, so it is unknown whether the differences matter. Of {layers}, "
        f"{ranking.order[0]} stands out most. Include the outputs, or name the float model with --model.",
    )
