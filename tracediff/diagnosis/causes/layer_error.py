"""One layer's own error, laid out for the tests that name its cause."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress

import numpy as np

from tracediff.backends.float_model import FloatModel
from tracediff.backends.session import can_saturate
from tracediff.base import thresholds
from tracediff.base.arrays import Array, Tensors, subsample
from tracediff.base.layout import align_to_shape
from tracediff.base.levels import Levels, find_levels
from tracediff.base.masks import find_masked
from tracediff.base.metrics import by_channel, channel_rows, energy, snr_between
from tracediff.diagnosis.causes.catalogue import Cause, LayerCause
from tracediff.diagnosis.checks.hazards import find_hazards
from tracediff.graph.ops import LINEAR_OPS, float_op
from tracediff.measure.candidate_layer import CandidateLayer, StoredWeights, read_layer_weights
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.sample_chunk import LayerValues

_MOST_VALUES, _SAMPLED_VALUES, _LEAST_POSITIONS = 1 << 19, 1 << 18, 256


class LayerError:
    """Arrays have one row per channel, and hold all of `samples` without their padding. Of a huge tensor, a part."""

    def __init__(
        self, paired: PairedTraces, model: FloatModel, tensor: str, samples: list[LayerValues], first: int
    ) -> None:
        """`first` is the number of the first sample, which is the worst."""
        self.first, self.changes_tried = first, 0  # the search counts them
        self.is_usual = False  # its error is like that of layers that were searched in vain
        setup, info = paired.setup, paired.sides.candidate.info
        self.model, self.tensor, self.samples = model, tensor, samples
        self.nodes, self.axis = setup.nodes(tensor), setup.topology.channel_axis(tensor)
        self.ops = [node.op for node in self.nodes]
        self.small = setup.small_slices.get(tensor)
        self.paired, self.candidate_trace = paired, paired.sides.candidate
        self._declared = None if tensor in setup.rescaled else paired.declared_params(tensor)
        self.is_rescaled = not setup.rescaled.isdisjoint([tensor, *setup.sources[tensor]])
        source = paired.sides.candidate_model
        # A rescaled layer's stored weights are in other units than the float ones.
        self.stored = None if self.is_rescaled else read_layer_weights(paired, model.model, tensor)
        self.own_nodes = self.stored if isinstance(self.stored, CandidateLayer) else None
        has_integers = source is not None or any(
            p.dtype.endswith("int8") for p in info.quantizations.values()
        )
        own = self.own_nodes.nodes if self.own_nodes else []
        self._is_left_to_cpu = info.is_left_to_cpu([n for n in own if float_op(n.op) in LINEAR_OPS] or own)
        self.can_saturate = has_integers and can_saturate(info.runtime, self._is_left_to_cpu)
        self.rank = samples[0].reference.ndim
        self._chosen = [_choose_positions(values, self.axis) for values in samples]
        channels = [by_channel(values.reference, self.axis).shape[1] for values in samples]
        self._is_alike = [count == channels[0] for count in channels]
        self.columns = np.concatenate(
            list(compress(self._chosen, self._is_alike))
        )  # the positions in the rows
        self.raw_replayed = self.rows(
            [values.replayed for values in samples if values.replayed is not None], False
        )
        self.raw_candidate = self.rows([values.unscaled for values in samples], False)
        self.masked = find_masked(self.raw_replayed)
        self._usable = np.isfinite(self.raw_replayed) & ~self.masked
        self.replayed, self.candidate = (
            np.where(self._usable, v, 0) for v in (self.raw_replayed, self.raw_candidate)
        )
        self.error = self.candidate - self.replayed

    def rows(self, arrays: list[Array], is_cleaned: bool = True) -> Array:
        """Lay out one array for each sample. Cleaning zeroes the masks, and where float itself is not finite."""
        parts = compress(zip(arrays, self._chosen, strict=True), self._is_alike)
        rows = np.concatenate([_take_rows(*part, self.axis) for part in parts], 1, dtype=np.float64)
        return np.where(self._usable, rows, 0) if is_cleaned else rows

    def read_others(self, tensors: Sequence[str]) -> Iterator[tuple[str, LayerValues]]:
        """Read other layers on the worst sample. That may run both models again."""
        paired = self.paired.focus(tensors)
        for name in paired.setup.in_graph_order(tensors):
            if values := paired.read(name, self.first):
                yield name, values

    def name_match(self, cause: Cause, snr_db: float | None = None, trial: str = "") -> LayerCause:
        """Give a cause that is its own evidence, and how well the `trial` of it matched."""
        evidence = f"The layer's own SNR is {self.snr_db:.1f} dB, and {cause.meaning}."
        if snr_db is not None:
            evidence += (
                f" {trial} {'exactly' if snr_db >= thresholds.FLOAT_NOISE_DB else f'to {snr_db:.0f} dB'}."
            )
        return LayerCause(cause, evidence)

    @cached_property
    def snr_db(self) -> float:
        return snr_between(self.replayed, self.candidate)

    @cached_property
    def small_snr_db(self) -> float:
        """The own SNR of the slices that are far smaller than the rest, on the worst sample."""
        values, small = self.samples[0], self.small
        if small is None or values.replayed is None:
            return np.inf
        return snr_between(small.take(values.replayed), small.take(values.unscaled))

    @cached_property
    def unfused(self) -> Array | None:
        """The candidate's result without the runtime's integer kernels, if it can be run so."""
        return None if self.is_rescaled else self._lay_out(self._run_unfused(is_rounded=True))

    @property
    def unfused_snr_db(self) -> float | None:
        return None if self.unfused is None else snr_between(self.replayed, self.unfused)

    @property
    def device(self) -> str | None:
        """What ran the candidate's nodes, unless that was onnxruntime's CPU provider or they are not at hand."""
        return self.candidate_trace.info.device if self.own_nodes and not self._is_left_to_cpu else None

    @cached_property
    def is_rounded_inside(self) -> bool:
        """Whether the error comes from quantizers between the layer's own nodes."""
        if self.stored is None or self.stored.count_quantizers() < 2:
            return False
        exact = self._lay_out(self._run_unfused(is_rounded=False))
        least = (self.unfused_snr_db or self.snr_db) + thresholds.CLEAR_DB
        return exact is not None and snr_between(self.replayed, exact) > least

    def _run_unfused(self, is_rounded: bool) -> list[Array] | None:
        if self.own_nodes:
            return self.own_nodes.run_unfused(self.samples, is_rounded)
        setup, trace = self.paired.setup, self.candidate_trace
        run = trace.run_unfused if is_rounded else trace.run_unrounded
        results = run(setup.pairs[self.tensor].candidate_tensor, [v.stored for v in self.samples]) or []
        shapes = (values.unscaled.shape for values in self.samples)
        aligned = map(partial(align_to_shape, order=setup.orders.get(self.tensor)), results, shapes)
        return [result for result in aligned if result is not None]

    def _lay_out(self, results: list[Array] | None) -> Array | None:
        fits = results and [r.shape for r in results] == [values.unscaled.shape for values in self.samples]
        return self.rows(results) if results and fits else None

    @cached_property
    def is_float16(self) -> bool:
        """Whether the candidate holds the result in float16, whatever type it is handed on in."""
        values = subsample(self.raw_candidate, 100_000)
        return (
            not self._declared
            and bool(values.any())
            and bool((values.astype(np.float16) == values).all())
            and (not self.is_quantized or not self.levels.step)
        )

    @property
    def is_quantized(self) -> bool:
        """Whether a quantizer's settings could matter here. A dump may hide that it has one."""
        if self.own_nodes:
            return self.own_nodes.model.topology.is_quantized
        return not self.paired.sides.candidate.is_converted_float

    @property
    def shares_input_scale(self) -> bool:
        paired, own = self.paired, self._declared
        given = (
            paired.declared_params(n) for n in paired.setup.sources[self.tensor] if n in paired.setup.pairs
        )
        return own is not None and any(params and params.is_same(own) for params in given)

    def find_joining(self) -> str | None:
        """Find the Concat whose scale this result has, with nothing but layers of that scale between."""
        paired, own = self.paired, self._declared
        for name in (found := [self.tensor] if own else []):
            for reader in paired.setup.readers[name]:
                if own and (params := paired.declared_params(reader)) and params.is_same(own):
                    if paired.setup.topology.op(reader) == "Concat":
                        return reader
                    found += [] if reader in found else [reader]
        return None

    @cached_property
    def hazards(self) -> dict[str, str]:
        """What `check` finds in the candidate's nodes: each code with its evidence."""
        own = self.own_nodes
        findings = find_hazards(own.graph, own.nodes) if own and own.nodes else ()
        return {finding.code: finding.evidence for finding in findings}

    @cached_property
    def uneven_type(self) -> tuple[str, Array] | None:
        """The result's type and the replay rounded to it, where its levels have no one step, as in float8."""
        if self.is_float16:
            return "float16", self.replayed.astype(np.float16)
        params = self._declared
        if params is None or params.step or params.scale.size not in (1, len(self.replayed)):
            return None
        return params.dtype, replace(params, axis=0, block_size=0).round(self.replayed)

    @property
    def weights(self) -> list[StoredWeights]:
        return self.stored.weights if self.stored else []

    @cached_property
    def levels(self) -> Levels:
        return find_levels(self.candidate, self._declared)

    @cached_property
    def pinned(self) -> Array:
        """Where the candidate sits at an end of its range, and should lie beyond it."""
        levels, margin = self.levels, (self.levels.step or 0) / 2
        below = (self.candidate <= levels.low + margin) & (self.replayed < levels.low - margin)
        return below | ((self.candidate >= levels.high - margin) & (self.replayed > levels.high + margin))

    @cached_property
    def rounding(self) -> Array:
        """The error that the step alone would cause."""
        return self.levels.snap(self.replayed) - self.replayed.clip(self.levels.low, self.levels.high)

    @cached_property
    def energies(self) -> tuple[float, float, float]:
        """The error's energy in three parts: clipping, rounding, and the rest."""
        clipping, rounding = energy(self.error[self.pinned]), energy(self.rounding)
        return clipping, rounding, max(0.0, energy(self.error) - clipping - rounding)

    def explained_by(self, prediction: Array) -> float:
        """The share of the error beyond rounding that goes away if `prediction` stands for the replay.

        Both are held to the range first, so that clipping earns the prediction nothing.
        """
        rounding = self.energies[1]
        before, after = (
            energy(self.candidate - values.clip(self.levels.low, self.levels.high)) - rounding
            for values in (self.replayed, prediction)
        )
        return min(1.0, 1 - after / before) if before > 0.1 * (energy(self.error) - rounding) > 0 else 0.0

    def replay_with(self, feeds: list[Tensors] | None = None, weights: Sequence[StoredWeights] = ()) -> Array:
        """Replay the layer on other inputs, or with some of the candidate's stored values in place of its own."""
        feeds = feeds or [values.inputs for values in self.samples]
        run = self.model.compile_part([self.tensor], feeds[0], {held.name: held.stored for held in weights})
        return self.rows([run(feed)[self.tensor] for feed in feeds])

    @cached_property
    def dead(self) -> Array:
        """Channels that are constant in the candidate, though they should vary or lie elsewhere."""
        reach = 1.5 * (self.levels.step or 0)
        is_constant = np.ptp(self.candidate, axis=1) == 0
        if self.candidate.shape[1] < 8:
            is_constant &= self.candidate[:, 0] == 0  # a few values are often equal by chance
            return is_constant & (np.abs(self.replayed).max(axis=1) > reach)
        return is_constant & (np.ptp(self.replayed, axis=1) > reach) & ~self.pinned.any(axis=1) | (
            is_constant & (np.ptp(self.candidate) == 0)
        )

    @cached_property
    def free(self) -> Array:
        """Where neither side is held by a Relu or by the range, so that a fit is unbiased."""
        margin = (self.levels.step or 0) / 2
        inside = (self.candidate > self.levels.low + margin) & (self.candidate < self.levels.high - margin)
        return inside & (self.replayed != 0) & ~self.dead[:, np.newaxis]


def _choose_positions(values: LayerValues, axis: int) -> Array:
    """Mark those that are no padding. Of a huge tensor take a seeded sample, and any that hold much of the error."""
    before, channels, after = by_channel(values.reference, axis).shape
    chosen = np.ones(before * after, bool)
    if values.real is not None and channels:
        chosen = (
            np.broadcast_to(values.real, values.reference.shape)
            .take([0], axis if values.reference.ndim > axis else -1)
            .ravel()
        )
    count = max(_LEAST_POSITIONS, _SAMPLED_VALUES // max(1, channels))
    if values.reference.size <= _MOST_VALUES or chosen.sum() <= count or values.replayed is None:
        return chosen
    both = by_channel(values.unscaled, axis), by_channel(values.replayed, axis)
    errors = np.concatenate(
        [
            np.square(np.subtract(*(cube[start : start + count] for cube in both), dtype=np.float32))
            .sum(axis=1)
            .ravel()
            for start in range(0, before, count)
        ]
    )
    errors = np.where(chosen, np.nan_to_num(errors, nan=np.inf), 0)
    sampled = np.zeros_like(chosen)
    sampled[np.random.default_rng(0).choice(np.flatnonzero(chosen), count, replace=False)] = True
    worst = np.argsort(errors)[-count // 2 :]
    if errors[worst].sum(dtype=float) > errors.sum(dtype=float) / 2:
        sampled[worst] = chosen[worst]
    return sampled


def _take_rows(array: Array, chosen: Array, axis: int) -> Array:
    if chosen.all():
        return channel_rows(array, axis)
    cube = by_channel(array, axis)
    before, after = np.divmod(np.flatnonzero(chosen), cube.shape[2])
    return cube[before, :, after].T
