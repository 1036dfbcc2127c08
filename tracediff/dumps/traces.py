"""A dump as a Trace: raw, under the names of its files, or matched to a reference."""

import copy
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tracediff.dumps.decoder import Pairing, real_values
from tracediff.dumps.decodings import Decoding, moved_axes, size_mismatch, stated_shape, stored_values
from tracediff.dumps.entries import Dump, Entry, Key
from tracediff.dumps.map_csv import LEFT_OUT, Row, file_label
from tracediff.dumps.matcher import DumpMatch
from tracediff.dumps.reference import DumpReference
from tracediff.dumps.scales import find_stored_params
from tracediff.errors import TracediffError, WarningRecord, first_few, merge_warnings, pluralize
from tracediff.numerics.metrics import snr_between
from tracediff.preprocessing.same_input import differs_beyond_rounding
from tracediff.support.arrays import Array, shape_text
from tracediff.traces.trace import Alias, ReadSample, Trace, TraceInfo


class RawDump(Trace):
    """Reads as real values, except for integers whose scale the dump does not give."""

    def __init__(self, dump: Dump) -> None:
        unpaired, all_params = dict(dump.incomplete), {}
        self.dump = dump
        self._readings: dict[str, tuple[Key, Decoding]] = {}
        self._sizes: dict[str, int] = {}
        for entry in dump.entries.values():
            name, arrays = entry.tensor or entry.name, stored_values(entry)
            if not arrays or (entry.refusal and entry.mapped):
                unpaired[name] = entry.refusal or "not a tensor of numbers"
            elif name not in self._readings:
                reading = Decoding(arrays[0].dtype.name, (), False, entry.scale, entry.zero_point or 0.0)
                self._readings[name], self._sizes[name] = (entry.key, reading), arrays[0].size
                if quantization := find_stored_params(entry, reading, arrays[0]):
                    all_params[name] = quantization
        self.unscaled = [n for n, (_, r) in self._readings.items() if "int" in r.dtype and r.scale is None]
        info = TraceInfo(dump.kind, dump.folder.path, holds_real_values=True, warnings=dump.warnings)
        super().__init__(
            list(self._readings),
            list(dump.samples),
            replace(info, unpaired=unpaired, quantizations=all_params),
        )

    def reader(self, names: Sequence[str], among: Sequence[str] = ()) -> ReadSample:
        return lambda sample: {name: self._read(name, sample) for name in names}

    def sizes(self) -> dict[str, int]:
        return self._sizes

    def map_rows(self) -> Iterator[Row]:
        for name, (key, reading) in self._readings.items():
            file = file_label(self.dump.folder, self.dump.entries[key].file)
            yield {"file": file, "tensor": name, "dtype": reading.dtype, "scale": reading.scale}

    def _read(self, name: str, sample: int) -> Array:
        key, reading = self._readings[name]
        entry = self.dump.entry(key, sample)
        arrays = entry.file.read([reading.dtype])
        if not arrays:
            raise TracediffError(f"{entry.file.path} is not a whole file of {reading.dtype}. Copy it again.")
        return _in_usual_axes(entry, reading.real(arrays[0]))


def _in_usual_axes(entry: Entry, values: Array) -> Array:
    values = values.reshape(shape) if (shape := stated_shape(entry, values)) else values
    while values.ndim > 4 and 1 in values.shape[1:3]:  # TIDL states six axes
        values = values.squeeze(values.shape.index(1, 1))
    is_channels_last = entry.layout == "NHWC" and values.ndim == 4
    return np.ascontiguousarray(values.transpose(0, 3, 1, 2)) if is_channels_last else values


_NO_MATCH = "no match by name, and no clear one by size and value"


class MatchedDump(Trace):
    def __init__(
        self, dump: Dump, reference: DumpReference, match: DumpMatch, with_graph: bool = False
    ) -> None:
        """`with_graph` gives it the float model's graph, which a reference needs."""
        self.dump, self.reference, self._match, self._fits = dump, reference, match, match.pairings
        self.samples = list(dump.samples)
        self._unpaired = {**match.refused, **dict.fromkeys(match.unmatched, _NO_MATCH)}
        coded = {name: fit for name, fit in self._fits.items() if fit.entry.codes or fit.entry.scale}
        stored = {
            n: find_stored_params(f.entry, f.reading, f.entry.file.read([f.reading.dtype])[0])
            for n, f in coded.items()
        }
        guesses, topology = list(self._list_guesses()), reference.topology if with_graph else None
        info = TraceInfo(
            dump.kind,
            dump.folder.path,
            topology=topology,
            quantizations={name: params for name, params in stored.items() if params},
            holds_real_values=True,
            untraced={
                name: "not in the dump"
                for name in (topology.activations if topology else ())
                if name not in self._fits
            },
            warnings=merge_warnings(dump.warnings, guesses, self._notices()),
            aliases={name: Alias(fit.entry.name, fit.matched_by) for name, fit in self._fits.items()},
            unpaired=dump.incomplete | {entry.name: reason for entry, reason in self._unpaired.items()},
            guesses=tuple(guess.code for guess in guesses),
        )
        super().__init__(list(self._fits), self.samples, info)

    def with_inputs(self) -> "MatchedDump":
        """A copy that also holds the inputs that the dump lacks, as a reference must to be replayed."""
        whole, inputs = copy.copy(self), self.reference.topology.inputs if self.reference.has_values else ()
        whole.names = [*(name for name in inputs if name not in self._fits), *self.names]
        return whole

    def reader(self, names: Sequence[str], among: Sequence[str] = ()) -> ReadSample:
        return lambda sample: {name: self._read(name, sample) for name in dict.fromkeys(names)}

    def sizes(self) -> dict[str, int]:
        return {name: self.reference.size(name) for name in self.names}

    def _read(self, name: str, sample: int) -> Array:
        if name not in self._fits:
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
            elif entry in self._unpaired:
                yield row | {
                    "tensor": LEFT_OUT if entry.refusal else "",
                    "shape": entry.shape and shape_text(entry.shape),
                }

    def _list_guesses(self) -> Iterator[WarningRecord]:
        fits, dump = self._fits.values(), self.dump.folder.path.resolve().name
        if fitted := [fit.tensor for fit in fits if fit.reading.needs_scale and fit.reading.scale]:
            yield WarningRecord(
                "fitted-scale",
                f"{dump} holds {pluralize(len(fitted), 'tensor')} as integers with no scale, so a scale was fitted to "
                "each. A gain error, such as a wrong scale or zero point, is then invisible. Give the true scales "
                "with --map, or dump real values.",
            )
        strays = [entry.name for entry in self._match.unmatched]
        if strays and 2 * sum(fit.matched_by == "value" for fit in fits) > len(fits):
            yield WarningRecord(
                "paired-by-value",
                f"The names in {dump} are no help, and {pluralize(len(strays), 'file')} could not be paired by value: "
                f"{first_few(strays, 3)}. If one is a broken layer, the blame falls on a later one. Name them with "
                "--write-map and --map.",
            )

    def _notices(self) -> Iterator[WarningRecord]:
        fits, dump = self._fits.values(), self.dump.folder.path.resolve().name
        if unscaled := [fit.tensor for fit in fits if fit.reading.needs_scale and not fit.reading.scale]:
            yield WarningRecord(
                "unknown-scale",
                f"{first_few(unscaled, 3)} in {dump} read as integers: there is no scale, and no input to fit "
                "one from.",
            )
        if misfits := [entry.name for entry in self._match.wrong_size]:
            yield WarningRecord(
                "size-mismatch",
                f"Left out, because the size in {dump} is not that of the tensor named: {first_few(misfits, 3)}. "
                "Check that the dump is whole, and comes from this model and input size.",
            )
        if turned := self._unusually_ordered():
            yield WarningRecord(
                "transposed",
                f"{dump} holds {first_few(turned, 3)} in another order of axes than its other tensors; "
                "they were compared after reordering.",
            )
        yield from dict.fromkeys(entry.if_unpaired for entry in self._unpaired if entry.if_unpaired)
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
                if given is not None and given.shape == held.shape and differs_beyond_rounding(given, held):
                    differing[label] = snr_between(given, held)
            if differing:
                yield WarningRecord(
                    "different-inputs",
                    f"The input that the dump holds is not the one given: {name} agrees to only "
                    f"{min(differing.values()):.1f} dB, in samples {first_few(differing, 3)}. Check that both are the "
                    "same frame with the same preprocessing, or leave out -i to use the dump's own input.",
                )
