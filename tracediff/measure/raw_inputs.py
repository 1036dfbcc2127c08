"""Find the inputs that a candidate takes raw and preprocesses by itself, and so are not to be compared."""

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, is_numeric
from tracediff.base.metrics import snr_between
from tracediff.data.inputs.images import picture_in
from tracediff.graph.ops import LINEAR_OPS
from tracediff.graph.topology import find_data_dependent
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.setup import ComparisonSetup


def find_raw_inputs(paired: PairedTraces) -> list[str]:
    """Inputs that the candidate has under the same name, but takes raw and preprocesses by itself."""
    found = []
    for name in paired.setup.in_graph_order(paired.setup.topology.inputs):
        if is_numeric(given := paired.feed(0).get(name)) and picture_in(np.asarray(given)) is None:
            continue
        values, layer = paired.read(name, 0), find_first_layer(paired.setup, name)
        # With no view, the candidate takes another layout or size.
        reference = values.reference if values else paired.sides.reference.feed(0).get(name)
        is_picture = (
            isinstance(reference, np.ndarray)
            and reference.dtype.kind == "f"
            and picture_in(reference) is not None
        )
        is_alike = False
        if values and is_picture:
            fed = read_unquantized(paired, name, 0, values.candidate)
            is_alike = snr_between(values.reference, fed) >= thresholds.UNRELATED_DB
        if is_picture and not is_alike:
            after = paired.read(layer, 0) if layer else None
            if after and does_not_follow(after.reference, after.replayed, after.candidate):
                found.append(name)
    return found


def find_first_layer(setup: ComparisonSetup, source: str) -> str | None:
    """Find the first paired layer with weights that follows from the input `source`, in a fixed shape."""
    reached, (data_shaped, _) = {source}, find_data_dependent(setup.topology)
    for name in setup.pairs:
        if reached.intersection(setup.sources[name]) and name not in data_shaped:
            if any(node.op in LINEAR_OPS for node in setup.nodes(name)):
                return name
            reached.add(name)
    return None


def does_not_follow(reference: Array, expected: Array | None, candidate: Array) -> bool:
    if expected is None:  # with no replay, all that shows is a first layer that is right despite its input
        return snr_between(reference, candidate) > thresholds.POOR_DB
    return snr_between(expected.clip(candidate.min(), candidate.max()), candidate) < thresholds.UNRELATED_DB


def read_unquantized(paired: PairedTraces, name: str, sample: int, seen: Array) -> Array:
    """What was fed, where the trace holds that: the input's own quantizer may have clipped it."""
    topology, tap = paired.sides.candidate.info.topology, paired.setup.pairs[name].candidate_tensor
    if topology and paired.declared_params(name):
        nodes, sources = topology.upstream([tap], ())
        if len(sources) == 1 and all("quantize" in node.op.lower() for node in nodes):
            fed = paired.sides.candidate.feed(sample).get(sources[0], seen)
            return fed if fed.shape == seen.shape and is_numeric(fed) else seen
    return seen
