"""Pair two traces, and decide on their first sample how they are to be read."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, Tensors, is_numeric, is_text
from tracediff.base.errors import TracediffError, first_few, pluralize
from tracediff.base.layout import find_axis_order, find_transpose, without_ones
from tracediff.base.metrics import channel_rows
from tracediff.base.progress import track
from tracediff.base.resources import split_into_chunks
from tracediff.data.traces.trace import TraceInfo
from tracediff.graph.emulation import FIXABLE_OPS, name_noise
from tracediff.graph.ops import LINEAR_OPS, MOVES, RANDOM_OPS
from tracediff.graph.shapes import find_non_tensors
from tracediff.graph.topology import Node, Topology
from tracediff.judging.judge import make_judge
from tracediff.judging.kinds import Choice
from tracediff.judging.user_metric import UserMetric
from tracediff.measure.own_error import keep_own_errors
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.range_symptoms import count_symptoms
from tracediff.measure.raw_inputs import find_raw_inputs
from tracediff.measure.rescaling import find_rescaled, look_for_gains
from tracediff.measure.sample_chunk import SampleChunk
from tracediff.measure.setup import ComparisonSetup, Sides, Slices
from tracediff.measure.stats import measure_chunk
from tracediff.pairing.pairs import pair_tensors
from tracediff.pairing.unmatched import Unmatched
from tracediff.pairing.values.revision import BY_VALUE

_LEAST_SMALL_SHARE = 0.1
_NOT_CUT = ("Sequence", "SplitToSequence", "Optional", "String", "ZipMap")  # these pass inside a layer


def prepare(
    sides: Sides,
    choices: Sequence[Choice] = (),
    like: ComparisonSetup | None = None,
    metric: UserMetric | None = None,
) -> PairedTraces:
    """For a changed candidate, `like` is the first one's set-up. What that did not need is not searched for."""
    paired = PairedTraces(sides, _pair_sides(sides, like))
    seeks_gains = bool(sides.float_model and not sides.hooked and (like is None or like.rescaled))
    # Each pass through several chunks runs the models again, so this one does the work of the later ones too.
    tasks: list[Callable[[SampleChunk], object]] = [look_for_gains] if seeks_gains else []
    if sides.float_model and len(sides.reference.samples) == 1:
        tasks += [count_symptoms, keep_own_errors]
    paired, outputs = paired.with_setup(_find_unpadded(paired)), dict[str, Array]()
    for chunk in track(paired.setup.chunks, "Reading the first sample"):
        paired = paired.with_setup(_examine_chunk(paired.load(chunk[0], 0), outputs))
        is_last = chunk is paired.setup.chunks[-1]  # which stays in memory
        for task in () if is_last else [measure_chunk, *tasks]:
            paired.apply_ahead(task, chunk)
    setup = paired.setup
    judged = setup.cuts.intersection(setup.topology.outputs) if sides.candidate.traced_samples else setup.cuts
    states = sides.stream.pairs if sides.stream else ()
    judge = replace(
        make_judge(setup.topology, judged, outputs, paired.feed(0), choices, states), user_metric=metric
    )
    paired = paired.with_setup(replace(setup, judge=judge, reshaped=setup.reshaped - judge.data_shaped))
    if raw := find_raw_inputs(paired):
        paired = paired.with_setup(_unpair_inputs(paired.setup, raw))
    return paired.with_rescaled(find_rescaled(paired)) if seeks_gains else paired


def _pair_sides(sides: Sides, like: ComparisonSetup | None) -> ComparisonSetup:
    reference, candidate, model = sides.reference, sides.candidate, sides.float_model
    if len(reference.samples) != len(candidate.samples):
        raise TracediffError(
            f"The reference has {pluralize(len(reference.samples), 'sample')} and the candidate has "
            f"{len(candidate.samples)}. Give both the same inputs."
        )
    uses_values = like is None or any(
        pair.matched_by in BY_VALUE or pair.order for pair in like.pairs.values()
    )
    found, unmatched = pair_tensors(reference, candidate, model, sides.options, uses_values)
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
    upstream, sizes = {name: topology.upstream([name], cuts) for name in pairs}, reference.sizes()
    layers = {name: nodes for name, (nodes, _) in upstream.items()}
    sources = {name: read for name, (_, read) in upstream.items()}
    sizes = {name: sizes.get(pair.reference_tensor, 0) for name, pair in pairs.items()}
    chunks = split_into_chunks(_add_weights(sides, sizes, layers), sides.chunk_values, sources)
    unshared = RANDOM_OPS - FIXABLE_OPS if _share_noise(reference.info, candidate.info) else RANDOM_OPS
    noisy = pairs if any(node.op in unshared for node in topology.nodes) else ()
    random = frozenset(
        n for n in noisy if any(node.op in unshared for node in topology.upstream([n], cuts)[0])
    )
    return ComparisonSetup(topology, pairs, unmatched, cuts, sources, sizes, chunks, random, sides.answers)


def _add_weights(sides: Sides, sizes: dict[str, int], layers: Mapping[str, list[Node]]) -> dict[str, int]:
    """The reference's session and the replay each hold a copy of a chunk's weights: half of what a value takes."""
    if sides.float_model is None or sides.reruns_for_each_chunk:
        return sizes
    weights = {name: math.prod(tensor.dims) for name, tensor in sides.float_model.stored.items()}
    packed = {name: (node for node in nodes if node.op in LINEAR_OPS) for name, nodes in layers.items()}
    return {
        name: size + sum(weights.get(held, 0) for node in packed[name] for held in node.inputs) // 2
        for name, size in sizes.items()
    }


def _share_noise(*sides: TraceInfo) -> bool:
    seeds = [
        {name_noise(n) for n in side.topology.nodes if n.op in FIXABLE_OPS} for side in sides if side.topology
    ]
    return all("noise" in side.runtime for side in sides) and seeds[:1] == seeds[1:]


def _find_unpadded(paired: PairedTraces) -> ComparisonSetup:
    setup = paired.setup
    from_tokens = setup.topology.downstream(
        name
        for name, values in paired.load(setup.chunks[0][0], 0).feed().items()
        if is_numeric(values) and values.ndim != 4
    )
    return replace(setup, unpadded=frozenset(setup.pairs.keys() - from_tokens))


def _examine_chunk(chunk: SampleChunk, outputs: Tensors) -> ComparisonSetup:
    """Add to the set-up what the first sample shows of these tensors, and to `outputs` the reference's."""
    setup, topology = chunk.setup, chunk.setup.topology
    orders, transposes, small, types, shapes, reshaped = {}, {}, {}, {}, {}, set()
    for name in chunk.tensors:
        stored, order = chunk.read_stored(name), setup.pairs[name].order
        if name in topology.outputs and all(map(is_text, stored)):
            outputs[name] = stored[0]
        if not all(map(is_numeric, stored)):
            continue
        reference = chunk.sides.reference.real(setup.pairs[name].reference_tensor, stored[0])
        types[name], shapes[name] = (stored[1].dtype, reference.dtype), reference.shape
        is_alike = without_ones(reference.shape) == without_ones(stored[1].shape)
        if order is None and not is_alike and (both := chunk.read_real(name)):
            order = find_axis_order(*both)
        if order is not None:
            orders[name] = order
        if reference.shape != stored[1].shape or order is not None:
            reshaped.add(name)
            if transpose := find_transpose(reference.shape, stored[1].shape, order):
                transposes[name] = transpose
        if slices := _find_small_slices(topology, name, reference):
            small[name] = slices
        if name in topology.outputs:
            outputs[name] = reference
    return replace(
        setup,
        orders=setup.orders | orders,
        reshaped=setup.reshaped | reshaped,
        transposes=setup.transposes | transposes,
        types=setup.types | types,
        shapes=setup.shapes | shapes,
        small_slices=setup.small_slices | small,
    )


def _find_small_slices(topology: Topology, tensor: str, values: Array) -> Slices | None:
    """In what a Concat joined, find the slices that are far smaller than the rest."""
    if topology.op(topology.origin(tensor, MOVES)) != "Concat" or values.dtype.kind != "f" or not values.size:
        return None
    parts = []
    for axis in range(values.ndim):
        with np.errstate(all="ignore"):
            rms = np.sqrt(np.square(channel_rows(values, axis), dtype=np.float64).mean(axis=1))
        small = rms < thresholds.SMALL_SLICE * rms.max()
        if small.mean() >= _LEAST_SMALL_SHARE and rms[small].any():
            parts.append(Slices(axis, tuple(small.tolist())))
    # With one value to a slice, "small" would only mean "near zero this time".
    sound = [part for part in parts if values.size >= 4 * len(part.chosen)]
    return max(sound, key=lambda part: np.mean(part.chosen), default=None)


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
