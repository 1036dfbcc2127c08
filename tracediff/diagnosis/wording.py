"""Put the loss, its place, the experiments and their advice into sentences."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

from tracediff.base import thresholds
from tracediff.base.errors import pluralize
from tracediff.base.metrics import SNR_LIMIT_DB, noise
from tracediff.base.resources import size_text
from tracediff.diagnosis.blame.trials import Outcome
from tracediff.diagnosis.ranking import Ranking
from tracediff.graph.ops import LINEAR_OPS
from tracediff.judging.metrics import LABELS, OVERLAP, name_output
from tracediff.judging.parts import Figure
from tracediff.judging.score import Score
from tracediff.measure.cpu_run import SplitScore
from tracediff.measure.setup import ComparisonSetup
from tracediff.measure.stats import ComparisonStats

_NAMED_PARTS = 3
_QUARTERS = ("first", "second", "third", "last")
_DEEPEST = 3
_LEAST_LAYERS = 8  # fewer are quicker to read than their blocks


def describe_loss(stats: ComparisonStats, score: Score | None = None) -> str:
    """Say what is lost, as in "11 of 32 labels change, and the output logits has an SNR of 3.2 dB"."""
    score = score or stats.score
    if score.worst is None:
        return "The outputs are in doubt"
    found = score.agreement
    if score.snr_db >= SNR_LIMIT_DB and not (found and (found.lost or found.added)):
        are_equal = not (
            stats.misshapen or any(own.sums.snr_db < SNR_LIMIT_DB for own in stats.outputs.values())
        )
        return "The outputs are identical" if are_equal else "What is judged of the outputs has no error"
    text = "" if score.is_count and score.of(score.worst.outputs[0]).agreement else _describe_worst(score)
    if found:
        joint = ", but " if score.agrees and not score.is_sound else ", and "
        text = joint.join(filter(None, [found.describe(), text]))
    elif text.startswith(score.worst.tensor):
        text = f"the tensor {text}"
    return text[0].upper() + text[1:]


def _describe_worst(score: Score) -> str:
    assert score.worst
    figure, only = score.figures[score.worst], "" if score.snr_db >= thresholds.OK_DB else "only "
    if score.worst.form == LABELS:
        return f"{noise(figure.snr_db):.1%} of the labels in {figure.label} change"
    if score.is_count:
        return f"{figure.label} differs by {noise(figure.snr_db) ** 0.5:.1%}"
    if score.worst.form == OVERLAP:
        return f"the boxes overlap by {only}{_describe_overlap(figure)} (mean IoU)"
    if figure.snr_db <= -SNR_LIMIT_DB:
        return f"{figure.label} holds {'values where the reference is zero' if score.is_finite else 'NaN or infinity'}"
    return f"{figure.label} has an SNR of {only}{figure.snr_db:z.1f} dB{_describe_allowance(figure)}"


def _describe_overlap(figure: Figure) -> str:
    return f"{1 - noise(figure.snr_db) ** 0.5:.2f}"


def _describe_allowance(figure: Figure) -> str:
    if figure.counted_db == figure.snr_db:
        return ""
    return f", which counts as {figure.counted_db:z.1f} dB since good models are noisy there too"


def describe_harm(score: Score) -> str:
    """Say "Accuracy breaks" unless the worst output's own decisions show no loss."""
    worst = score.worst
    found = score.of(worst.outputs[0]).agreement if worst and worst.form != OVERLAP else None
    is_kept = found and found.unit != "row" and found.is_sound and not (found.lost or found.added)
    return "The error starts" if is_kept else "Accuracy breaks"


def describe_judged(score: Score, rounds_float16: bool) -> str:
    """Say why one output's judged SNR is not its plain one, by what it is taken on."""
    metric = min(score.snrs, key=score.snrs.__getitem__)
    figure, has_tokens = score.figures[metric], score.agreement and score.agreement.unit == "token"
    label = figure.label.removesuffix(",")
    if figure.allowance_db:
        return f"{label}, plus {figure.allowance_db:.0f} dB since good models are noisy there too"
    if rounds_float16:
        return "the result that float16 hardware would give"
    if metric.tensor not in metric.outputs:
        return f"{label}, where damage shows sooner"
    if label != name_output(metric.tensor):
        return label
    if metric.class_axis is None:
        return "the real values only, without padding or masks"
    scores = "the real tokens' scores" if has_tokens else "the scores"
    return f"{scores} less their mean, since a shift changes no class"


def describe_split(split: SplitScore, score: Score, device: str, source: str, is_blamed: bool) -> str:
    """Answer "is it my model, or the device?". The `source` of what the run adds `is_blamed` if it has a culprit."""
    on_cpu, added = split.on_cpu, split.added
    if added.snr_db >= thresholds.FLOAT_NOISE_DB:
        return f"The CPU gives the same outputs as {device}."
    figures = f"the same model {describe_figure(on_cpu)}. Compared with that run, {device} {describe_figure(added)}."
    gap = on_cpu.snr_db - score.snr_db
    if score.is_sound and not is_blamed:
        return f"On the CPU {figures}"
    if on_cpu.is_sound and (is_blamed or gap >= thresholds.CLEAR_DB):
        finding = f"The loss comes from {source}, not from the model"
    elif gap >= thresholds.CLEAR_DB:
        finding = f"Most of the loss comes from {source}, but the model has some of its own"
    elif is_blamed:
        finding = f"Both the model and {source} lose accuracy"
    elif on_cpu.is_sound or gap >= thresholds.NOTABLE_LOSS_DB:  # two sound runs round differently
        finding = f"Some of the loss may come from {source}, though chance can make such a gap"
    else:
        finding = f"The model has this loss without {source}"
    return f"{finding}: on the CPU{'' if source == device else ', with nothing fused,'} {figures}"


def describe_figure(score: Score) -> str:
    if not score.is_finite:
        return "gives NaN or infinity"
    if score.is_count and score.agreement and score.snr_db < thresholds.FLOAT_NOISE_DB:
        return f"has an agreement of {score.agreement.figure}"
    return (
        "is exact" if score.snr_db >= thresholds.FLOAT_NOISE_DB else f"has an SNR of {score.snr_db:z.1f} dB"
    )


def describe_change(outcome: Outcome, reference: str = "float") -> str:
    """As in "89% of labels are kept instead of 39%, and the SNR is 24.1 dB instead of 1.2 dB"."""
    before, after = outcome.before, outcome.after
    was = f"{before.snr_db:z.1f} dB" if before.is_finite else "NaN"
    text = (
        f"the SNR is {after.snr_db:z.1f} dB instead of {was}"
        if after.is_finite
        else "the outputs still hold NaN"
    )
    if after.snr_db >= SNR_LIMIT_DB:
        text = f"the outputs are those of {reference}"
    elif after.is_finite and (before.is_count or after.is_count):
        text = "" if after.is_count and after.agreement else _describe_worst(after)
    elif (worst := before.worst) and worst.form == OVERLAP and worst in after.figures:
        overlaps = (_describe_overlap(score.figures[worst]) for score in (after, before))
        text = "the boxes overlap by {} instead of {}, and {}".format(*overlaps, text)
    old = before.agreement
    new = next((after.agreements.get(key) for key, found in before.agreements.items() if found is old), None)
    task = ""
    if None not in outcome.tasks:
        task = "the metric is {1:.4g} instead of {0:.4g}".format(*outcome.tasks)
    elif old and new and (old.figure != new.figure or not text):
        task = f"{new.describe_value()} instead of {old.figure}"
    return ", and ".join(filter(None, [task, text])) or _describe_worst(after)


def describe_proof(
    outcome: Outcome, culprits: Collection[str], sample_count: int, reference: str = "float", how: str = ""
) -> str:
    """`how` the culprits were mended, unless they were put in the `reference`."""
    what = "that layer" if len(culprits) == 1 else "those layers"
    if set(outcome.tensors) - set(culprits):
        what += f" and {'its' if len(culprits) == 1 else 'their'} neighbours"
    samples = _describe_subset(outcome, sample_count)
    opening = (
        f"Checked by a run{samples}" if outcome.is_verified else f"This is a prediction{samples}, and no run"
    )
    why = f" No run was possible. {outcome.not_run}" if outcome.not_run else ""
    if outcome.trial.is_rough and outcome.after.is_finite and not outcome.after.is_surely_sound:
        why += f" On only {pluralize(outcome.trial.value_count, 'value')}, luck can move that by several dB."
    return f"{opening}: with {what} {how or f'in {reference}'}, {describe_change(outcome, reference)}.{why}"


def describe_remedy(outcome: Outcome, sample_count: int) -> str:
    opening = ("Tried" if outcome.is_verified else "Predicted") + _describe_subset(outcome, sample_count)
    size = f", in {size_text(outcome.trial.file_bytes)}" if outcome.trial.file_bytes else ""
    return f"{outcome.action}. {opening}: {describe_change(outcome)}{size}."


def _describe_subset(outcome: Outcome, sample_count: int) -> str:
    """Figures from fewer samples differ from the verdict's own."""
    count = len(outcome.observed.records)
    return "" if count == sample_count or outcome.evaluated else f" on {pluralize(count, 'sample')}"


def advise(ranking: Ranking, tensor: str, sample_count: int) -> str | None:
    """A quantizer's setting is advised as it was tried, or else marked as untried."""
    if (found := ranking.diagnoses.get(tensor)) is None or not found.cause.is_setting:
        return found.cause.advice if found else None
    proof, advised = ranking.proof.outcome, ranking.advised
    if ranking.is_for_npu and ranking.proof.is_proven and ranking.can_run and not advised:
        return "No integer remedy that was tried comes close to float here. Try fix with --target npu."
    if not (
        proof and advised and ranking.proof.is_proven and advised.is_verified and tensor in proof.tensors
    ):
        return f"Untried: {found.cause.advice[0].lower()}{found.cause.advice[1:]}"
    if advised is not proof:
        return describe_remedy(advised, sample_count)
    has_rivals = any(outcome.is_verified and outcome is not proof for outcome in ranking.outcomes)
    return proof.action + (": no other setting that was tried comes close." if has_rivals else ".")


def describe_blocks(setup: ComparisonSetup, ranking: Ranking, is_placed: bool = False) -> str:
    """Where the worst block is just a layer, the layer says it all. Quarters add nothing once a layer `is_placed`."""
    shares = share_by_block(list(setup.pairs), ranking.shares, or_quarters=not is_placed)
    return (
        ""
        if max(shares, key=shares.__getitem__, default=None) in setup.pairs
        else _describe_largest("block", shares)
    )


def share_by_block(
    names: Sequence[str], shares: Mapping[str, float], or_quarters: bool = True
) -> dict[str, float]:
    """Each block's part of the outputs' error. `names` and the result are in graph order."""
    totals = defaultdict[str, float](float)
    for name, block in _name_blocks(names, or_quarters).items() if len(names) >= _LEAST_LAYERS else ():
        totals[block] += shares.get(name, 0.0)
    return totals


def _name_blocks(names: Sequence[str], or_quarters: bool) -> dict[str, str]:
    """Exporters name tensors after their module, as in /layer.3/fc. Where they have not, take the model's quarters."""
    for depth in range(_DEEPEST):  # the first number may be in a name that all share, as in /wav2vec2
        blocks = {name: _find_block(name.removesuffix("_output_0"), depth) for name in names}
        sizes = Counter(blocks.values())
        if len(sizes) <= len(names) / 2 >= max(sizes.values()):
            return blocks
    quarters = {name: f"the {_QUARTERS[4 * index // len(names)]} quarter" for index, name in enumerate(names)}
    return quarters if or_quarters else {}


def _find_block(name: str, depth: int) -> str:
    """Cut the name after a number, passing over `depth` of them. With none left, cut off its last part."""
    ends = [found.start() for found in re.finditer(r"(?<=\d)[/._](?=\D)", name)]
    if ends[depth:]:
        return name[: ends[depth]]
    return name if not depth and re.search(r"\d", name) else name.rpartition("/")[0] or name


def describe_operators(setup: ComparisonSetup, ranking: Ranking) -> str:
    shares = defaultdict[str, float](float)
    for name, share in ranking.shares.items():
        ops = [node.op for node in setup.computing_nodes(name)] or ["the input"]
        shares[next((op for op in ops if op in LINEAR_OPS), ops[-1])] += share
    return _describe_largest("operator", shares)


def _describe_largest(kind: str, shares: dict[str, float]) -> str:
    largest = sorted(shares, key=lambda key: -shares[key])[:_NAMED_PARTS]
    largest = [key for key in largest if shares[key] >= thresholds.NEGLIGIBLE_SHARE]
    parent = "".join(largest[0].rpartition("/")[:2]) if largest else ""  # is said once
    names = [*largest[:1], *(key if parent == "/" else key.removeprefix(parent) for key in largest[1:])]
    parts = [f"{shares[key]:.0%} in {name}" for key, name in zip(largest, names, strict=True)]
    return f"The error by {kind}: {', '.join(parts)}." if parts else ""


def name_group(names: Sequence[str]) -> str:
    if len(names) > _NAMED_PARTS:
        return f"{names[0]} and {pluralize(len(names) - 1, 'more layer')}"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def to_sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."
