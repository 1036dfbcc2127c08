"""A dump as a Trace: raw, under the names of its files, or matched to a reference."""

import copy
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tracediff.base.arrays import Array, shape_text
from tracediff.base.errors import TracediffError, WarningRecord, first_few, merge_warnings, pluralize
from tracediff.base.metrics import snr_between
from tracediff.base.paths import name_folder
from tracediff.data.preprocessing.same_input import differs_beyond_rounding
from tracediff.data.traces.trace import Alias, Doubt, ReadSample, Trace, TraceInfo
from tracediff.pairing.dumps.dump import Dump
from tracediff.pairing.dumps.map_csv import LEFT_OUT, Row, file_label
from tracediff.pairing.values.decoder import (
    Decoding,
    decode_tensor,
    drop_unit_axes,
    find_stored_params,
    read_arrays,
)
from tracediff.pairing.values.entries import Entry, Key
from tracediff.pairing.values.matcher import ValueMatch
from tracediff.pairing.values.reference import SampledReference
from tracediff.pairing.values.revision import is_fitted, is_guessed


class RawDump(Trace):
    """A dump under its files' own names. It reads as real values, except for integers with no known scale."""

    def __init__(self, dump: Dump) -> None:
        unpaired, quantizations = dict(dump.incomplete), {}
        self.dump = dump
        self._decodings: dict[str, tuple[Key, Decoding]] = {}
        self._sizes: dict[str, int] = {}
        for entry in dump.entries.values():
            name, arrays = entry.tensor or entry.name, read_arrays(entry)
            if not arrays or (entry.refusal and entry.mapped):
                unpaired[name] = entry.refusal or "not a tensor of numbers"
            elif name not in self._decodings:
                decoding = Decoding(arrays[0].dtype.name, (), False, entry.scale, entry.zero_point or 0.0)
                self._decodings[name], self._sizes[name] = (entry.key, decoding), arrays[0].size
                if quantization := find_stored_params(entry, decoding, arrays[0]):
                    quantizations[name] = quantization
        self.unscaled = [n for n, (_, r) in self._decodings.items() if "int" in r.dtype and r.scale is None]
        info = TraceInfo(dump.kind, dump.folder.path, holds_real_values=True, warnings=dump.warnings)
        info = replace(info, unpaired=unpaired, quantizations=quantizations)
        super().__init__(list(self._decodings), list(dump.samples), info)

    def reader(self, names: Sequence[str], among: Sequence[str] = ()) -> ReadSample:
        return lambda sample: {name: self._read(name, sample) for name in names}

    def sizes(self) -> dict[str, int]:
        return self._sizes

    def map_rows(self) -> Iterator[Row]:
        for name, (key, decoding) in self._decodings.items():
            file = file_label(self.dump.folder, self.dump.entries[key].file)
            yield {"file": file, "tensor": name, "dtype": decoding.dtype, "scale": decoding.scale}

    def _read(self, name: str, sample: int) -> Array:
        key, decoding = self._decodings[name]
        entry = self.dump.entry(key, sample)
        arrays = entry.file.read([decoding.dtype])
        if not arrays:
            raise TracediffError(f"{entry.file.path} is not a whole file of {decoding.dtype}. Copy it again.")
        return _to_channels_first(entry, decoding.dequantize(arrays[0]))


def _to_channels_first(entry: Entry, values: Array) -> Array:
    values = values.reshape(shape) if (shape := entry.find_shape(values)) else values
    while values.ndim > 4 and 1 in values.shape[1:3]:  # TIDL states six axes
        values = values.squeeze(values.shape.index(1, 1))
    is_channels_last = entry.layout == "NHWC" and values.ndim == 4
    return np.ascontiguousarray(values.transpose(0, 3, 1, 2)) if is_channels_last else values


_NO_MATCH = "no match by name, and no clear one by size and value"


class MatchedDump(Trace):
    def __init__(self, dump: Dump, reference: SampledReference, match: ValueMatch, with_graph: bool) -> None:
        """`with_graph` gives it the float model's graph, which a reference needs."""
        self.dump, self.reference, self.samples = dump, reference, list(dump.samples)
        self._match, self._pairings = match, match.pairings
        self._unpaired = {**match.refused, **dict.fromkeys(match.unmatched, _NO_MATCH)}
        quantizations = {}
        for name, pairing in self._pairings.items():
            if (entry := pairing.entry).codes or entry.scale:
                stored = entry.file.read([pairing.decoding.dtype])[0]
                quantizations[name] = find_stored_params(entry, pairing.decoding, stored)
        topology = reference.topology if with_graph else None
        activations = topology.activations if topology else {}
        info = TraceInfo(
            dump.kind,
            dump.folder.path,
            topology=topology,
            quantizations={name: params for name, params in quantizations.items() if params},
            holds_real_values=True,
            untraced={name: "not in the dump" for name in activations if name not in self._pairings},
            warnings=merge_warnings(dump.warnings, self._list_guesses(), self._list_warnings()),
            aliases={
                n: Alias(p.entry.name, p.matched_by, match.doubts.get(n, Doubt.NONE))
                for n, p in self._pairings.items()
            },
            unpaired=dump.incomplete | {entry.name: reason for entry, reason in self._unpaired.items()},
        )
        super().__init__(list(self._pairings), self.samples, info)

    def with_inputs(self) -> "MatchedDump":
        """Make a copy that also holds the model's inputs, which a reference needs in order to be replayed."""
        whole, inputs = copy.copy(self), self.reference.topology.inputs if self.reference.has_values else ()
        whole.names = [*(name for name in inputs if name not in self._pairings), *self.names]
        return whole

    def reader(self, names: Sequence[str], among: Sequence[str] = ()) -> ReadSample:
        return lambda sample: {name: self._read(name, sample) for name in dict.fromkeys(names)}

    def sizes(self) -> dict[str, int]:
        return {name: self.reference.size(name) for name in self.names}

    def _read(self, name: str, sample: int) -> Array:
        if name not in self._pairings:
            return self.reference.trace.feed(sample)[name]
        pairing, shape = self._pairings[name], self.reference.shapes[name]
        entry = self.dump.entry(pairing.entry.key, sample)
        arrays = entry.file.read([pairing.decoding.dtype])
        size = arrays[0].size if arrays else -1
        if sample and (size != math.prod(shape) or self.reference.has_open_shapes):
            shape = self.reference.shape_in(name, sample)
        if arrays and size != math.prod(shape) and self.reference.is_sized_by_values(name, sample):
            return pairing.decoding.dequantize(arrays[0].ravel())  # the comparison reports the other shape
        if size != math.prod(shape) or len(shape) != len(pairing.decoding.order):
            mismatch = entry.describe_mismatch(arrays, name, shape)
            raise TracediffError(f"Cannot use {entry.file.path} ({mismatch}). Copy it again.")
        return decode_tensor(arrays, pairing.decoding, shape, self.reference.dtypes[name])

    def map_rows(self) -> Iterator[Row]:
        """Yield the match as rows of a map. An entry that was not paired is left for the user to name."""
        pairings = {pairing.entry: pairing for pairing in self._pairings.values()}
        for entry in self.dump.entries.values():
            row: Row = {"file": file_label(self.dump.folder, entry.file)}
            if pairing := pairings.get(entry):
                decoding, shape = pairing.decoding, self.reference.shapes[pairing.tensor]
                row |= {"tensor": pairing.tensor, "dtype": decoding.dtype}
                row["shape"] = shape_text(tuple(shape[axis] for axis in decoding.order)) if shape else ""
                row["layout"] = decoding.layout if len(shape) > 2 or decoding.layout != "NCHW" else ""
                if decoding.scale:
                    row |= {"scale": decoding.scale, "zero_point": decoding.zero_point}
                guessed = {"tensor": is_guessed(pairing), "scale": is_fitted(pairing) and decoding.scale}
                yield row | {"guessed": " ".join(filter(guessed.get, guessed))}
            elif entry in self._unpaired:
                row["shape"] = entry.shape and shape_text(entry.shape)
                yield row | {"tensor": LEFT_OUT if entry.refusal else ""}

    def _list_guesses(self) -> Iterator[WarningRecord]:
        pairings, dump = self._pairings.values(), name_folder(self.dump.folder.path)
        if fitted := [p.tensor for p in pairings if is_fitted(p) and p.decoding.scale]:
            yield WarningRecord(
                "fitted-scale",
                f"{dump} holds {pluralize(len(fitted), 'tensor')} as integers with no scale, so a scale was fitted to "
                "each. A gain error, such as a wrong scale or zero point, is then invisible. Give the true scales "
                "with --map, or dump real values.",
            )
        unmatched = [entry.name for entry in self._match.unmatched if entry not in self._match.copies]
        if unmatched and 2 * sum(map(is_guessed, pairings)) > len(pairings):
            yield WarningRecord(
                "paired-by-value",
                f"The names in {dump} are no help, and {pluralize(len(unmatched), 'file')} could not be paired by "
                f"value: {first_few(unmatched, 3)}. If one is a broken layer, the blame falls on a later one. "
                "Name them with --write-map and --map.",
            )

    def _list_warnings(self) -> Iterator[WarningRecord]:
        pairings, dump = self._pairings.values(), name_folder(self.dump.folder.path)
        if unscaled := [p.tensor for p in pairings if p.decoding.needs_scale and not p.decoding.scale]:
            yield WarningRecord(
                "unknown-scale",
                f"{first_few(unscaled, 3)} in {dump} read as integers: there is no scale, and no input to fit "
                "one from.",
            )
        if wrong_size := [entry.name for entry in self._match.wrong_size]:
            yield WarningRecord(
                "size-mismatch",
                f"Left out, because the size in {dump} is not that of the tensor named: {first_few(wrong_size, 3)}. "
                "Check that the dump is whole, and comes from this model and input size.",
            )
        if transposed := self._list_transposed():
            yield WarningRecord(
                "transposed",
                f"{dump} holds {first_few(transposed, 3)} in another order of axes than its other tensors; "
                "they were compared after reordering.",
            )
        yield from dict.fromkeys(entry.if_unpaired for entry in self._unpaired if entry.if_unpaired)
        if self.reference.has_values:
            yield from self._compare_inputs()

    def _list_transposed(self) -> list[str]:
        """List the tensors that are stored neither in the reference's axis order nor in the dump's usual one."""
        pairings, shapes = self._pairings.values(), self.reference.shapes
        axes = {p.tensor: list(drop_unit_axes(p.decoding.order, shapes[p.tensor])) for p in pairings}
        layouts = Counter(p.decoding.layout for p in pairings if len(axes[p.tensor]) > 2).most_common(1)
        usual = layouts[0][0] if layouts else "NHWC"
        unusual = [p.tensor for p in pairings if p.decoding.layout != usual and not p.entry.mapped]
        return [name for name in unusual if axes[name] != sorted(axes[name])]

    def _compare_inputs(self) -> Iterator[WarningRecord]:
        for name in filter(self._pairings.__contains__, self.reference.topology.inputs):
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
