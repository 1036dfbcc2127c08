"""Pair two traces, and decide on their first sample how they are to be read."""

from collections.abc import Sequence
from dataclasses import replace

from tracediff.diff.input_mismatch import find_raw_inputs
from tracediff.diff.paired_traces import PairedTraces
from tracediff.diff.rescaling import find_rescaled
from tracediff.diff.setup import ComparisonSetup, Sides
from tracediff.errors import TracediffError, first_few, pluralize
from tracediff.graph.fixed_noise import FIXABLE_OPS, name_noise
from tracediff.graph.ops import RANDOM_OPS
from tracediff.graph.shapes import find_non_tensors
from tracediff.graph.topology import Topology
from tracediff.judging.judge import make_judge
from tracediff.judging.kinds import Choice
from tracediff.judging.metrics import find_small_slices
from tracediff.numerics.layout import find_axis_order, without_ones
from tracediff.pairing.pairs import pair_tensors
from tracediff.pairing.unmatched import Unmatched
from tracediff.support.arrays import is_numeric
from tracediff.support.memory import split_into_chunks
from tracediff.traces.trace import TraceInfo

_NOT_CUT = ("Sequence", "SplitToSequence", "Optional", "String", "ZipMap")  # these pass inside a layer


def prepare(sides: Sides, choices: Sequence[Choice] = ()) -> PairedTraces:
    paired = PairedTraces(sides, _pair_sides(sides))
    paired = paired.with_setup(_examine_first_sample(paired, choices))
    if raw := find_raw_inputs(paired):
        paired = paired.with_setup(_unpair_inputs(paired.setup, raw))
    return paired.with_rescaled(find_rescaled(paired)) if sides.float_model and not sides.hooked else paired


def _pair_sides(sides: Sides) -> ComparisonSetup:
    reference, candidate, model = sides.reference, sides.candidate, sides.float_model
    if len(reference.samples) != len(candidate.samples):
        raise TracediffError(
            f"The reference has {pluralize(len(reference.samples), 'sample')} and the candidate has "
            f"{len(candidate.samples)}. Give both the same inputs."
        )
    found, unmatched = pair_tensors(reference, candidate, model, sides.options)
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
    unshared = RANDOM_OPS - FIXABLE_OPS if _share_noise(reference.info, candidate.info) else RANDOM_OPS
    noisy = pairs if any(node.op in unshared for node in topology.nodes) else ()
    random = frozenset(
        n for n in noisy if any(node.op in unshared for node in topology.upstream([n], cuts)[0])
    )
    return ComparisonSetup(topology, pairs, unmatched, cuts, sources, chunks, random)


def _share_noise(*sides: TraceInfo) -> bool:
    seeds = [
        {name_noise(n) for n in side.topology.nodes if n.op in FIXABLE_OPS} for side in sides if side.topology
    ]
    return all("noise" in side.runtime for side in sides) and seeds[:1] == seeds[1:]


def _examine_first_sample(paired: PairedTraces, choices: Sequence[Choice]) -> ComparisonSetup:
    setup, topology = paired.setup, paired.setup.topology
    orders, small, outputs, types, reshaped = {}, {}, {}, {}, set()
    for name in setup.pairs:
        if not (both := paired.load(name, 0).read_real(name)):
            continue
        reference, candidate = both
        types[name] = paired.load(name, 0).read_stored(name)[1].dtype, reference.dtype
        order = setup.pairs[name].order
        if order is None and without_ones(reference.shape) != without_ones(candidate.shape):
            order = find_axis_order(*both)
        if order is not None:
            orders[name] = order
        if reference.shape != candidate.shape or order is not None:
            reshaped.add(name)
        if slices := find_small_slices(topology, name, reference):
            small[name] = slices
        if name in topology.outputs:
            outputs[name] = reference
    feed = paired.feed(0)
    judge = make_judge(topology, setup.cuts, outputs, feed, choices)
    from_tokens = topology.downstream(
        name for name, values in feed.items() if is_numeric(values) and values.ndim != 4
    )
    return replace(
        setup,
        orders=orders,
        reshaped=frozenset(reshaped - judge.data_shaped),
        types=types,
        unpadded=frozenset(setup.pairs.keys() - from_tokens),
        small_slices=small,
        judge=judge,
    )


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
