"""Say whether an export is its module, and if not, which submodule differs."""

from collections import defaultdict

from tracediff.base import thresholds
from tracediff.base.errors import first_few
from tracediff.diagnosis.blame.trials import Outcome
from tracediff.diagnosis.exported.causes import CLOSE_CALLS, FROZEN_SIZE
from tracediff.diagnosis.exported.ranking import ExportCheck
from tracediff.diagnosis.result import Answers, Verdict
from tracediff.diagnosis.wording import describe_loss, describe_proof
from tracediff.diagnosis.wrong_comparison import is_other_checkpoint
from tracediff.graph.ops import LINEAR_OPS
from tracediff.measure.setup import ComparisonSetup
from tracediff.measure.stats import ComparisonStats


def judge_export(check: ExportCheck, setup: ComparisonSetup, stats: ComparisonStats) -> Verdict | None:
    """Return None for an export that is sound, or where the usual rules say all there is to say."""
    misshapen = setup.in_graph_order(stats.misshapen.keys() - setup.judge.data_shaped)
    loss = f"{describe_loss(stats)}."

    def doubt(**answers: str) -> Verdict:
        return Verdict.of("inconclusive", {"loss": loss, **answers})

    if check.proof is None:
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
        for name, diagnosis in check.ranking.diagnoses.items():
            if diagnosis.cause is CLOSE_CALLS:
                why = f"In {_name(check, [name])}, {diagnosis.cause.meaning}. {diagnosis.evidence}"
                return doubt(why=why, advice=diagnosis.cause.advice)
        return doubt(
            where="Run on the module's own values, no layer of the export differs.",
            why="So the loss comes from the runtime or device, from rounding that the model amplifies, or from a "
            "tensor that was left out.",
        )
    weighted = {name for name in stats.layers if any(node.op in LINEAR_OPS for node in setup.nodes(name))}
    count, culprits = len(weighted.intersection(check.wrong)), check.proof.tensors
    leading = check.ranking.diagnoses[culprits[0]]
    is_frozen = leading.cause.code == "operator"
    if is_other_checkpoint(count, len(weighted)) and not is_frozen:
        return doubt(
            where=f"{count} of {len(weighted)} layers with weights differ, so no one module is at fault.",
            why="The export was probably made from another checkpoint, or the reference ran in training mode or in "
            "less precision.",
            advice="Load the checkpoint, call .eval(), and export again.",
        )
    computed = [name for name in stats.layers if name not in setup.topology.inputs]
    is_deep = sum(map(setup.topology.has_weights, setup.topology.nodes)) > 1
    if is_deep and set(computed) <= set(check.wrong) and not is_frozen:
        return doubt(
            where="No value of the reference is found in the export, so the fault cannot be placed.",
            advice="Check that the two are the same model and checkpoint, and that its submodules can be hooked: "
            "scripted ones cannot.",
        )
    findings = defaultdict(list)
    for name in culprits:
        findings[check.ranking.diagnoses[name].cause].append(name)
    shown = list(findings.items())[: thresholds.MOST_CULPRITS]
    places = "; and in ".join(f"{_name(check, names)}: {cause.meaning}" for cause, names in shown)
    where, why = f"The export is wrong in {places}.", leading.evidence
    first = setup.in_graph_order(culprits)[0]
    if not check.holds_inputs and set(setup.sources[first]) <= set(setup.topology.inputs):
        unsure = "That is the first layer, and the folder holds no input: it may have been made from another."
        return doubt(where=where, why=why, confidence=unsure)
    advice = list(dict.fromkeys(cause.advice for cause, _ in shown))
    proof = _describe_proof(check.proof, check.sample_count)
    answers: Answers = {"loss": loss, "where": where, "why": why, "advice": advice, "confidence": proof}
    return Verdict.of("localized", answers, culprits)


def _name(check: ExportCheck, tensors: list[str]) -> str:
    modules = dict.fromkeys(module for name in tensors for module in check.modules.get(name, ()))
    noun = "modules" if len(modules) > 1 else "module"
    return f"the {noun} {first_few(modules, 3)}" if modules else first_few(tensors, 3)


def _describe_proof(proof: Outcome, sample_count: int) -> str:
    if proof.not_run:
        return f"No run was possible. {proof.not_run}"
    rest = "" if proof.after.is_sound else " So something else differs too."
    return describe_proof(proof, proof.tensors, sample_count, reference="PyTorch") + rest
