"""Pair two traces, and decide on their first sample how they are to be read."""

from dataclasses import replace

from tracediff.diff.input_mismatch import find_raw_inputs
from tracediff.diff.output_metrics import choose_inner_metrics, choose_output_metrics, find_small_slices
from tracediff.diff.paired_traces import PairedTraces
from tracediff.diff.pairing import pair_tensors
from tracediff.diff.rescaling import find_rescaled
from tracediff.diff.result import Unmatched
from tracediff.diff.setup import ComparisonSetup, Sides
from tracediff.errors import TracediffError, first_few, pluralize
from tracediff.graph.shapes import find_non_tensors
from tracediff.graph.topology import Topology
from tracediff.numerics.layout import find_axis_order, without_ones
from tracediff.support.memory import split_into_chunks

_NOT_CUT = ("Sequence", "SplitToSequence", "Optional", "String", "ZipMap")  # these pass inside a layer


def prepare(sides: Sides) -> PairedTraces:
    paired = PairedTraces(sides, _pair_sides(sides))
    paired = paired.with_setup(_examine_first_sample(paired))
    if raw := find_raw_inputs(paired):
        paired = paired.with_setup(_unpair_inputs(paired.setup, raw))
    return paired.with_rescaled(find_rescaled(paired)) if sides.float_model else paired


def _pair_sides(sides: Sides) -> ComparisonSetup:
    reference, candidate, model = sides.reference, sides.candidate, sides.float_model
    if len(reference.samples) != len(candidate.samples):
        raise TracediffError(
            f"The reference has {pluralize(len(reference.samples), 'sample')} and the candidate has "
            f"{len(candidate.samples)}. Give both the same inputs."
        )
    found, unmatched = pair_tensors(reference, candidate)
    pairs = {pair.tensor: pair for pair in found}
    topology = (model.topology if model else reference.info.topology) or Topology((), (), ())
    if pairs.keys() <= (inputs := set(topology.inputs if topology.nodes else ())):
        raise TracediffError(
            f"No tensors could be paired. The reference has {first_few(n for n in reference.names if n not in inputs)}"
            f"; the candidate has {first_few([*candidate.names, *candidate.info.unpaired])}. "
            "Check that both come from one model; for a vendor's dump, pair them with --map."
        )
    cuts = frozenset(name for name in pairs if not (topology.op(name) or "").startswith(_NOT_CUT))
    cuts -= find_non_tensors(model) if model else set()
    sources, sizes = {name: topology.upstream([name], cuts)[1] for name in pairs}, reference.sizes()
    sizes = {name: sizes.get(pair.reference_tensor, 0) for name, pair in pairs.items()}
    copies = 4 if model else 2  # both sides; and the replay, with working room
    chunks = split_into_chunks(list(pairs), sizes, copies, sides.options.max_memory)
    return ComparisonSetup(topology, pairs, unmatched, cuts, sources, chunks)


def _examine_first_sample(paired: PairedTraces) -> ComparisonSetup:
    setup, topology = paired.setup, paired.setup.topology
    orders, small, metrics = {}, {}, choose_inner_metrics(topology, setup.cuts)
    for name in setup.pairs:
        if not (both := paired.load(name, 0).read_real(name)):
            continue
        reference, candidate = both
        if without_ones(reference.shape) != without_ones(candidate.shape) and (
            order := find_axis_order(*both)
        ):
            orders[name] = order
        if slices := find_small_slices(topology, name, reference):
            small[name] = slices
        if name in topology.outputs:
            metrics += choose_output_metrics(topology, setup.cuts, name, reference)
    return replace(setup, orders=orders, small_slices=small, metrics=tuple(metrics))


def _unpair_inputs(setup: ComparisonSetup, raw: list[str]) -> ComparisonSetup:
    """Stop comparing some inputs, so that the replay is fed the reference's."""
    reason = "the candidate takes it raw, and preprocesses it"
    return replace(
        setup,
        pairs={name: pair for name, pair in setup.pairs.items() if name not in raw},
        unmatched=[*setup.unmatched, *(Unmatched(name, "reference", reason) for name in raw)],
        chunks=[kept for chunk in setup.chunks if (kept := [name for name in chunk if name not in raw])],
        raw_inputs=tuple(raw),
    )
