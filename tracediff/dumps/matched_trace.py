"""A dump as a Trace with the reference's names and shapes."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from tracediff.dumps.decoder import Decoder, Pairing, real_values
from tracediff.dumps.decodings import moved_axes, size_mismatch
from tracediff.dumps.entries import Dump
from tracediff.dumps.map_csv import LEFT_OUT, Row, file_label
from tracediff.dumps.matcher import DumpMatcher
from tracediff.dumps.pair_by_name import match_by_name
from tracediff.dumps.reference import DumpReference
from tracediff.dumps.scales import find_stored_params
from tracediff.errors import TracediffError, WarningRecord, first_few, pluralize
from tracediff.numerics.metrics import energy, snr_between
from tracediff.support.arrays import Array, shape_text
from tracediff.traces.trace import Alias, Reader, Trace, TraceInfo

_SAME_INPUT_DB = 45.0
_NO_MATCH = "no match by name, and no clear one by size and value"


class MatchedDump(Trace):
    def __init__(self, dump: Dump, reference: DumpReference) -> None:
        self.dump, self.reference = dump, reference
        decoder = Decoder(reference)
        claims = match_by_name(dump, reference, decoder)
        placed = DumpMatcher(reference, decoder, claims).placed
        self._fits = {name: placed[name] for name in reference.shapes if name in placed}
        self._unplaced = claims.refused | dict.fromkeys(claims.free, _NO_MATCH)
        self._borrowed: list[str] = []
        info = TraceInfo(dump.kind, dump.folder.path, holds_real_values=True)
        info.unplaced = dump.incomplete | {entry.name: reason for entry, reason in self._unplaced.items()}
        for name, fit in self._fits.items():
            info.aliases[name] = Alias(fit.entry.name, fit.matched_by)
            if fit.entry.codes or fit.entry.scale:
                stored = fit.entry.file.read([fit.reading.dtype])[0]
                if quantization := find_stored_params(fit.entry, fit.reading, stored):
                    info.quantizations[name] = quantization
        super().__init__(list(self._fits), list(dump.samples), info)
        info.warnings += [*dump.folder.warnings, *self._notices()]

    def stand_for_model(self) -> None:
        """Take on the graph, and any inputs that the dump lacks, as a reference must to be replayed."""
        self.info.topology = topology = self.reference.topology
        if self.reference.has_values:
            self._borrowed = [name for name in topology.inputs if name not in self._fits]
            self.names[:0] = self._borrowed
        self.info.untraced = {
            name: "not in the dump" for name in topology.activations if name not in self.names
        }

    def reader(self, names: Sequence[str]) -> Reader:
        return lambda sample: {name: self._read(name, sample) for name in dict.fromkeys(names)}

    def sizes(self) -> dict[str, int]:
        return {name: self.reference.size(name) for name in self.names}

    def _read(self, name: str, sample: int) -> Array:
        if name in self._borrowed:
            return self.reference.trace.feed(sample)[name]
        fit, shape = self._fits[name], self.reference.shapes[name]
        entry = self.dump.entry(fit.entry.key, sample)
        arrays = entry.file.read([fit.reading.dtype])
        size = arrays[0].size if arrays else -1
        if sample and (size != math.prod(shape) or self.reference.has_open_shapes):
            shape = self.reference.shape_in(name, sample)
        if arrays and size != math.prod(shape) and self.reference.is_sized_by_values(name, sample):
            return fit.reading.real(arrays[0].ravel())  # the comparison reports the other shape
        if size != math.prod(shape) or len(shape) != len(fit.reading.order):
            raise TracediffError(
                f"Cannot use {entry.file.path} ({size_mismatch(entry, arrays, name, shape)}). Copy it again."
            )
        return real_values(arrays, fit, shape, self.reference)

    def map_rows(self) -> Iterator[Row]:
        """What was decided, as rows of a map. An entry that was not placed is left for the user to name."""
        fits = {fit.entry: fit for fit in self._fits.values()}
        for entry in self.dump.entries.values():
            row: Row = {"file": file_label(self.dump.folder, entry.file)}
            if fit := fits.get(entry):
                reading, shape = fit.reading, self.reference.shapes[fit.tensor]
                row |= {"tensor": fit.tensor, "dtype": reading.dtype}
                row["shape"] = shape_text(tuple(shape[axis] for axis in reading.order)) if shape else ""
                row["layout"] = reading.layout if len(shape) > 2 or reading.layout != "NCHW" else ""
                yield row | (
                    {"scale": reading.scale, "zero_point": reading.zero_point} if reading.scale else {}
                )
            elif entry in self._unplaced:
                yield row | {
                    "tensor": LEFT_OUT if entry.refusal else "",
                    "shape": entry.shape and shape_text(entry.shape),
                }

    def _notices(self) -> Iterator[WarningRecord]:
        fits, dump = self._fits.values(), self.dump.folder.path.resolve().name
        if fitted := [fit.tensor for fit in fits if fit.reading.needs_scale and fit.reading.scale]:
            yield WarningRecord(
                "fitted-scale",
                f"{dump} holds {pluralize(len(fitted), 'tensor')} as integers with no scale, so a scale was fitted to "
                "each. A gain error, such as a wrong scale or zero point, is then invisible. Give the true scales "
                "with --map, or dump real values.",
            )
        if unscaled := [fit.tensor for fit in fits if fit.reading.needs_scale and not fit.reading.scale]:
            yield WarningRecord(
                "unknown-scale",
                f"{first_few(unscaled, 3)} in {dump} read as integers: there is no scale, and no input to fit "
                "one from.",
            )
        if misfits := [entry.name for entry, reason in self._unplaced.items() if reason.startswith("size")]:
            yield WarningRecord(
                "size-mismatch",
                f"Left out, because the size in {dump} is not that of the tensor named: {first_few(misfits, 3)}. "
                "Check that the dump is whole, and comes from this model and input size.",
            )
        strays = [entry.name for entry, reason in self._unplaced.items() if reason == _NO_MATCH]
        if strays and 2 * sum(fit.matched_by == "value" for fit in fits) > len(fits):
            yield WarningRecord(
                "paired-by-value",
                f"The names in {dump} are no help, and {pluralize(len(strays), 'file')} could not be paired by value: "
                f"{first_few(strays, 3)}. If one is a broken layer, the blame falls on a later one. Name them with "
                "--write-map and --map.",
            )
        if turned := self._unusually_ordered():
            yield WarningRecord(
                "transposed",
                f"{dump} holds {first_few(turned, 3)} in another order of axes than its other tensors; "
                "they were compared after reordering.",
            )
        yield from dict.fromkeys(entry.if_unpaired for entry in self._unplaced if entry.if_unpaired)
        if self.reference.has_values:
            yield from self._input_notices()

    def _unusually_ordered(self) -> list[str]:
        def is_moved(fit: Pairing) -> bool:
            axes = moved_axes(fit.reading.order, self.reference.shapes[fit.tensor])
            return list(axes) != sorted(axes)

        images = [
            fit for fit in self._fits.values() if sum(n > 1 for n in self.reference.shapes[fit.tensor]) > 2
        ]
        layouts = Counter(fit.reading.layout for fit in images).most_common(1)
        usual = layouts[0][0] if layouts else "NHWC"
        return [
            f.tensor
            for f in self._fits.values()
            if is_moved(f) and f.reading.layout != usual and not f.entry.mapped
        ]

    def _input_notices(self) -> Iterator[WarningRecord]:
        for name in filter(self._fits.__contains__, self.reference.topology.inputs):
            differing = {}
            for sample, label in enumerate(self.reference.trace.samples[: len(self.samples)]):
                given, held = self.reference.trace.feed(sample).get(name), self._read(name, sample)
                if given is not None and given.shape == held.shape and _differs(given, held):
                    differing[label] = snr_between(given, held)
            if differing:
                yield WarningRecord(
                    "different-inputs",
                    f"The input that the dump holds is not the one given: {name} agrees to only "
                    f"{min(differing.values()):.1f} dB, in samples {first_few(differing, 3)}. Check that both are the "
                    "same frame with the same preprocessing, or leave out -i to use the dump's own input.",
                )


def _differs(given: Array, held: Array) -> bool:
    """By more than quantizing the input explains."""
    levels = np.unique(held[np.isfinite(held)]).astype(np.float64)
    if levels.size < 2:
        return snr_between(given, held) < _SAME_INPUT_DB
    step = np.diff(levels).min()
    within = given.clip(levels[0], levels[-1]).astype(np.float64)
    return energy(within - held) > held.size * step**2 / 2 and snr_between(within, held) < _SAME_INPUT_DB
