"""Look closer at the proven culprits: where a NaN's fault lies, which rounding costs most, and what they share."""

from dataclasses import replace

from tracediff.base import thresholds
from tracediff.base.errors import pluralize
from tracediff.diagnosis.blame.culprits import Proof
from tracediff.diagnosis.blame.diagnoses import Diagnoses
from tracediff.diagnosis.blame.groups import SuspectGroup
from tracediff.diagnosis.causes.catalogue import OPERATOR
from tracediff.diagnosis.causes.operators import list_traits
from tracediff.diagnosis.causes.table import weigh_rounding
from tracediff.measure.paired_traces import PairedTraces


def explain_culprits(paired: PairedTraces, proof: Proof, diagnoses: Diagnoses) -> Proof:
    """Correct the culprits' `diagnoses` in place, and give the proof that goes with them."""
    if not (proof.is_proven and proof.outcome):
        return proof
    found, groups = diagnoses.found, list[SuspectGroup]()
    found |= {name: diagnoses.as_coarse.pop(name) for name in proof.layers if name in diagnoses.as_coarse}
    for group in proof.groups:
        leader = found[first := group.layers[0]]
        if leader.origin in set(proof.outcome.tensors) - set(proof.layers):
            found[leader.origin] = replace(leader, cause=replace(leader.cause, code=OPERATOR.code))
            group = replace(group, layers=[leader.origin, *group.layers], blames=[0, *group.blames])
        elif leader.cause.code == "coarse" and not groups and len(paired.setup.chunks) == 1:
            found[first] = weigh_rounding(layer, leader) if (layer := diagnoses.read(first)) else leader
            group = group if found[first].cause is leader.cause else replace(group, cause=found[first].cause)
        if len(group.layers) > 1 and (shared := _describe_shared(paired, group.layers)):
            found[first] = replace(found[first], evidence=f"{found[first].evidence} {shared}")
        groups.append(group)
    return replace(proof, groups=groups)


def _describe_shared(paired: PairedTraces, culprits: list[str]) -> str | None:
    """Name what all the culprits have, and no other layer has."""
    model, setup = paired.sides.float_model, paired.setup
    if model is None or len(setup.pairs) - len(culprits) < thresholds.LEAST_PEERS:
        return None
    first, *rest = (list_traits(model, setup.computing_nodes(name)) for name in culprits)
    others = [node for name in setup.pairs if name not in culprits for node in setup.computing_nodes(name)]
    usual = set(list_traits(model, others))
    shared = [trait for trait in first if trait not in usual and all(trait in own for own in rest)]
    count = pluralize(len(culprits), "layer")
    return f"Only these {count} have {shared[0]}." if shared else None
