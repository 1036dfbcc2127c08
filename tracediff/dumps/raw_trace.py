"""A dump with nothing to place it against: the toolchain's own names, and the shapes that its files state."""

from collections.abc import Iterator, Sequence

import numpy as np

from tracediff.dumps.decodings import Decoding, stated_shape, stored_values
from tracediff.dumps.entries import Dump, Entry, Key
from tracediff.dumps.map_csv import Row, file_label
from tracediff.dumps.scales import find_stored_params
from tracediff.errors import TracediffError
from tracediff.support.arrays import Array
from tracediff.traces.trace import Reader, Trace, TraceInfo


class RawDump(Trace):
    """Reads as real values, except for integers whose scale the dump does not give."""

    def __init__(self, dump: Dump) -> None:
        info = TraceInfo(dump.kind, dump.folder.path, holds_real_values=True, unplaced=dict(dump.incomplete))
        info.warnings += dump.folder.warnings
        self.dump = dump
        self._readings: dict[str, tuple[Key, Decoding]] = {}
        self._sizes: dict[str, int] = {}
        for entry in dump.entries.values():
            name, arrays = entry.tensor or entry.name, stored_values(entry)
            if not arrays or (entry.refusal and entry.mapped):
                info.unplaced[name] = entry.refusal or "not a tensor of numbers"
            elif name not in self._readings:
                reading = Decoding(arrays[0].dtype.name, (), False, entry.scale, entry.zero_point or 0.0)
                self._readings[name], self._sizes[name] = (entry.key, reading), arrays[0].size
                if quantization := find_stored_params(entry, reading, arrays[0]):
                    info.quantizations[name] = quantization
        self.unscaled = [n for n, (_, r) in self._readings.items() if "int" in r.dtype and r.scale is None]
        super().__init__(list(self._readings), list(dump.samples), info)

    def reader(self, names: Sequence[str]) -> Reader:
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
