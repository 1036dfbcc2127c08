"""Say whether an export is its module, and if not, which submodule differs."""

from collections import defaultdict

from tracediff.base import thresholds
from tracediff.base.errors import first_few, pluralize
from tracediff.diagnosis.exported.causes import CLOSE_CALLS, FROZEN_SIZE
from tracediff.diagnosis.exported.ranking import ExportCheck
from tracediff.diagnosis.result import Answers, Verdict
from tracediff.diagnosis.wording import describe_loss
from tracediff.graph.ops import LINEAR_OPS
from tracediff.measure.setup import ComparisonSetup
from tracediff.measure.stats import ComparisonStats


def judge_export(check: ExportCheck, setup: ComparisonSetup, stats: ComparisonStats) -> Verdict | None:
    """Return None for an export that is sound, or where the usual rules say all there is to say."""
    misshapen = setup.in_graph_order(stats.misshapen.keys() - setup.judge.data_shaped)
    loss = f"{describe_loss(stats.score)}."

    def doubt(**answers: str) -> Verdict:
        return Verdict.of("inconclusive", {"loss": loss, **answers})

    if not check.culprits:
        if misshapen and not (check.is_exact and set(misshapen).isdisjoint(setup.topology.outputs)):
            first = misshapen[0]
            resized = {
                "loss": "The export gives another shape than the module.",
                "where": f"Shapes first differ in {_name(check, [first])} ({first}): {stats.misshapen[first]}.",
                "advice": FROZEN_SIZE.advice,
            }
            return Verdict.of("localized", resized, [first])
        if stats.score.is_sound or not stats.score.snrs:
            return None
        for name, found in check.ranking.diagnoses.items():
            if found.cause is CLOSE_CALLS:
                why = f"In {_name(check, [name])}, {found.cause.meaning}. {found.evidence}"
                return doubt(why=why, advice=found.cause.advice)
        return doubt(
            where="Run on the module's own values, no layer of the export differs.",
            why="So the loss comes from the runtime or device, from rounding that the model amplifies, or from a "
            "tensor that was left out.",
        )
    weighted = {name for name in stats.layers if any(node.op in LINEAR_OPS for node in setup.nodes(name))}
    count = len(weighted.intersection(check.wrong))
    if count >= max(thresholds.LEAST_PEERS, thresholds.MOST * len(weighted)) and not _is_frozen(check):
        return doubt(
            where=f"{count} of {len(weighted)} layers with weights differ, so no one module is at fault.",
            why="The export was probably made from another checkpoint, or the reference ran in training mode or in "
            "less precision.",
            advice="Load the checkpoint, call .eval(), and export again.",
        )
    computed = [name for name in stats.layers if name not in setup.topology.inputs]
    is_deep = sum(map(setup.topology.has_weights, setup.topology.nodes)) > 1
    if is_deep and set(computed) <= set(check.wrong) and not _is_frozen(check):
        return doubt(
            where="No value of the reference is found in the export, so the fault cannot be placed.",
            advice="Check that the two are the same model and checkpoint, and that its submodules can be hooked: "
            "scripted ones cannot.",
        )
    findings = defaultdict(list)
    for name in check.culprits:
        findings[check.ranking.diagnoses[name].cause].append(name)
    shown = list(findings.items())[: thresholds.MOST_CULPRITS]
    places = "; and in ".join(f"{_name(check, names)}: {cause.meaning}" for cause, names in shown)
    where, why = f"The export is wrong in {places}.", check.ranking.diagnoses[check.culprits[0]].evidence
    first = setup.in_graph_order(check.culprits)[0]
    if not check.holds_inputs and set(setup.sources[first]) <= set(setup.topology.inputs):
        unsure = "That is the first layer, and the folder holds no input: it may have been made from another."
        return doubt(where=where, why=why, confidence=unsure)
    advice = list(dict.fromkeys(cause.advice for cause, _ in shown))
    answers: Answers = {"loss": loss, "where": where, "why": why, "advice": advice}
    return Verdict.of("localized", {**answers, "confidence": _describe_proof(check)}, check.culprits)


def _is_frozen(check: ExportCheck) -> bool:
    return check.ranking.diagnoses[check.culprits[0]].cause.code == "operator"


def _name(check: ExportCheck, tensors: list[str]) -> str:
    modules = dict.fromkeys(module for name in tensors for module in check.modules.get(name, ()))
    return (
        f"the module{'s' * (len(modules) > 1)} {first_few(modules, 3)}" if modules else first_few(tensors, 3)
    )


def _describe_proof(check: ExportCheck) -> str:
    if check.proof is None:
        return ""
    before, after, count = check.proof
    rest = "" if after.is_sound else " So something else differs too."
    return (
        f"In a run on {pluralize(count, 'sample')} with the module's results there, the outputs' SNR is "
        f"{after.snr_db:.1f} dB instead of {before.snr_db:.1f}.{rest}"
    )
