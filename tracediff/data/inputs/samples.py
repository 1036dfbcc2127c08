"""Samples, each loaded as a feed when it is wanted; and seeded random ones."""

import math
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tracediff.base.arrays import Array, Shape, Tensors
from tracediff.base.errors import TracediffError, WarningRecord, first_few, warn
from tracediff.base.resources import MOST_SAMPLES, MOST_UNPACKED_BYTES, size_text
from tracediff.data.inputs.files import ARRAY_SUFFIXES, Column, load_arrays, load_sample, read_shapes
from tracediff.data.inputs.fit import Row, count_rows, divide_batch, fit_layout, fit_to_input
from tracediff.data.inputs.images import IMAGE_SUFFIXES, Preprocessing
from tracediff.data.inputs.sound import SOUND_SUFFIXES, Frame, cut_into_frames, read_sound
from tracediff.data.inputs.text import Line
from tracediff.graph.model import InputSpec

NO_INPUTS = "A model needs inputs to run. Give samples with -i, or try --random 4."

# One sample. The key is an input's name or a Column, or None for all the other inputs. A part is a path,
# a Seed, a Row, a Frame or a Line; or a value, under a name; or a function that gives a feed, under None.
Parts = Mapping[Any, Any]

_MOST_BYTES = 64 << 20  # a hundred images of 224x224


class ReferenceInput(NamedTuple):
    """How the reference takes an input, for a candidate whose converter renamed or transposed it."""

    name: str
    shape: Shape  # in the first sample
    is_channels_first: bool


class RecentSamples:
    """Remembers the samples that were read last, since both models and every experiment ask for the same ones."""

    def __init__(self) -> None:
        self._held, self._bytes, self._lock = dict[Hashable, Tensors](), 0, threading.Lock()

    def load(self, key: Hashable, read: Callable[[], Tensors]) -> Tensors:
        values = self._held.get(key) or read()
        with self._lock:
            self._bytes += _count_bytes(values) - _count_bytes(self._held.pop(key, {}))
            self._held[key] = values
            while self._bytes > _MOST_BYTES:
                self._bytes -= _count_bytes(self._held.pop(next(iter(self._held))))
        return values


def _count_bytes(values: Tensors) -> int:
    return sum(getattr(array, "nbytes", 0) for array in values.values())


@dataclass(frozen=True)
class Inputs:
    """Samples that can be read any number of times, for any model's inputs."""

    labels: Sequence[str]
    samples: Sequence[Parts]
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    warnings: Sequence[WarningRecord] = ()
    other_files: Sequence[Path] = ()  # read to find the samples: lists, text and the tokenizer
    expected: int | None = None  # the number of samples in a trace or a dump that these are held against
    reference: Sequence[ReferenceInput] = ()
    recent: RecentSamples = field(default_factory=RecentSamples, compare=False, repr=False)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def paths(self) -> list[Path]:
        """Every file that is read."""
        parts = [p for parts in self.samples for p in parts.values() if isinstance(p, Path | Row | Frame)]
        paths = dict.fromkeys(part if isinstance(part, Path) else part.path for part in parts)
        return [*self.other_files, *(file for p in paths for file in (p.glob("*.pb") if p.is_dir() else [p]))]

    def select(self, samples: Sequence[int]) -> "Inputs":
        return replace(
            self, labels=[self.labels[n] for n in samples], samples=[self.samples[n] for n in samples]
        )

    def list_alone(self) -> list["Inputs"]:
        return [self.select([sample]) for sample in range(len(self))]

    def list_unlike(self) -> list[int]:
        """List the samples whose shapes may differ. Of one file's rows or frames, the first stands for all."""
        firsts = dict[Hashable, int]()
        for sample, parts in enumerate(self.samples):
            files = tuple(part.path if isinstance(part, Row | Frame) else sample for part in parts.values())
            firsts.setdefault(files, sample)
        return list(firsts.values())

    def adapt(self, specs: Sequence[InputSpec]) -> "Inputs":
        """Split sound and stacks into samples, and fix the length of text, as a model with these inputs needs.

        If nothing changes, the result is this object.
        """
        return self._cut_sound(specs)._split_stacks(specs)

    def _cut_sound(self, specs: Sequence[InputSpec]) -> "Inputs":
        read = lru_cache(len(specs))(partial(read_sound, rate=self.preprocessing.sample_rate))
        labels, samples, is_changed = list[str](), list[Parts](), False
        for label, parts in zip(self.labels, self.samples, strict=True):
            cuts = {
                key: frames
                for key, part in parts.items()
                if has_suffix(part, SOUND_SUFFIXES)
                and (takers := _find_takers(key, parts, specs))
                and (frames := cut_into_frames(Frame(part, read), takers, self.preprocessing.frame))
            }
            if len(counts := set(map(len, cuts.values())) or {1}) > 1:
                raise TracediffError(
                    f"The sounds of {label} give {first_few(counts)} frames. Make them equally long."
                )
            rows, is_changed = range(counts.pop()), is_changed or bool(cuts)
            labels += _label_rows(label, rows)
            samples += [{**parts} | {key: frames[row] for key, frames in cuts.items()} for row in rows]
        return replace(self, labels=labels, samples=samples) if is_changed else self

    def _split_stacks(self, specs: Sequence[InputSpec]) -> "Inputs":
        load_stack = lru_cache(len(specs))(partial(load_arrays, mapped=True))
        labels, samples, is_changed = list[str](), list[Parts](), False
        for number, (label, parts) in enumerate(zip(self.labels, self.samples, strict=True)):
            lines = {
                key: part.fix_length(_find_takers(key, parts, specs))
                for key, part in parts.items()
                if isinstance(part, Line)
            }
            shapes = _read_array_shapes(parts, specs)
            count = count_rows(
                {spec: shape for own in shapes.values() for spec, shape in own.items()},
                label,
                self.expected if len(self) == 1 != self.expected else None,
            )
            is_changed |= bool(count) or any(line is not parts[key] for key, line in lines.items())
            if count is None:
                labels.append(label)
                samples.append({**parts, **lines})
                continue
            stacks = {key: parts[key] for key in shapes if count_rows(shapes[key], label, count)}
            rows = self._choose_rows(number, stacks, count)
            labels += _label_rows(label, rows)
            samples += [
                {**parts, **lines} | {key: Row(path, row, count, load_stack) for key, path in stacks.items()}
                for row in rows
            ]
        return replace(self, labels=labels, samples=samples) if is_changed else self

    def split_batches(self, specs: Sequence[InputSpec]) -> "Inputs":
        """Split each batch that a model of open batch size takes whole from .npy or .npz files."""
        load_stack = lru_cache(len(specs))(partial(load_arrays, mapped=True))
        labels, samples = list[str](), list[Parts]()
        for label, parts in zip(self.labels, self.samples, strict=True):
            shapes = _read_array_shapes(parts, specs)
            count, runs = divide_batch({s: shape for own in shapes.values() for s, shape in own.items()})
            for rows in runs:
                span = f"{rows.start}-{rows.stop - 1}" if rows.stop > rows.start + 1 else rows.start
                labels.append(f"{label}#{span}")
                samples.append({**parts} | {key: Row(parts[key], rows, count, load_stack) for key in shapes})
            if not runs:
                labels.append(label)
                samples.append(parts)
        return replace(self, labels=labels, samples=samples)

    def _choose_rows(self, number: int, stacks: Parts, count: int) -> Sequence[int]:
        """Choose all rows; or one for each sample, where the stack is beside a folder for another input."""
        first, last = self.samples[0], self.samples[-1]
        is_shared = all(first.get(key) == last.get(key) for key in stacks)
        if count == 1 or len(self) == 1 or len(stacks) == len(first) or not is_shared:
            return range(count)
        if count != len(self):
            raise TracediffError(
                f"The inputs have different numbers of samples: {count} in {first_few(stacks.values())}, and "
                f"{len(self)} for the rest. Give each as many, or one to share."
            )
        return [number]

    def feed(self, sample: int, specs: Sequence[InputSpec]) -> Tensors:
        label, parts = self.labels[sample], self.samples[sample]
        values: Tensors = {}
        for key, part in parts.items():
            if takers := _find_takers(key, parts, specs):
                values |= self._load(part, takers, is_named=key is not None)
                if isinstance(key, Column) and key.title and not key.names(takers[0].name):
                    warn(
                        "inputs-by-position",
                        f"The list's column {key.title!r} names no input, so it went by its place to "
                        f"{takers[0].name}. To choose, title each column with its input's name.",
                    )
            elif isinstance(key, Column):
                warn(
                    "unread-files",
                    f"The model has no input for the files in column {key.number} of the list.",
                )
            else:
                values |= self._load(part, [], is_named=False) if key is None else {key: part}
        if values.keys() != {spec.name for spec in specs}:
            raise TracediffError(
                f"The model's inputs are {first_few(specs, 8)}, but sample {label} gives {first_few(values, 8)}. "
                "Use a .npz keyed by input name, or -i NAME=PATH for each input."
            )
        for_images = replace(self.preprocessing, tokenizer=None, sample_rate=None, frame=None)
        if for_images != Preprocessing() and not self.has_image(sample):
            warn("unused-preprocessing", "Preprocessing applies to images only; arrays are fed as they are.")
        return {spec.name: fit_to_input(values[spec.name], spec, label) for spec in specs}

    def has_image(self, sample: int) -> bool:
        return any(has_suffix(part, IMAGE_SUFFIXES) for part in self.samples[sample].values())

    def _load(self, part: Any, specs: Sequence[InputSpec], is_named: bool) -> Tensors:
        if isinstance(part, Seed | Row | Frame | Line):
            return part.load(specs)
        if isinstance(part, Path):
            read = partial(load_sample, part, specs, self.preprocessing)
            return self.recent.load((part, repr(self.preprocessing), *specs), read)
        if is_named:
            return {specs[0].name: part}
        feed = part()  # another model's, whose sole input may have another name and layout
        if not len(feed) == len(specs) == 1:
            return feed
        return {specs[0].name: fit_layout(next(iter(feed.values())), specs[0])}


def _label_rows(label: str, rows: Sequence[int]) -> list[str]:
    return [f"{label}#{row}" if len(rows) > 1 else label for row in rows]


def _find_takers(key: str | Column | None, parts: Parts, specs: Sequence[InputSpec]) -> list[InputSpec]:
    """The inputs that a sample's part under `key` feeds."""
    unnamed = [spec for spec in specs if spec.name not in parts]
    if isinstance(key, Column):  # by its title, or else the remaining columns and inputs in order
        columns = [column for column in parts if isinstance(column, Column)]
        takers = {column: spec for column in columns for spec in unnamed if column.names(spec.name)}
        others = [spec for spec in unnamed if spec not in takers.values()]
        takers |= zip([column for column in columns if column not in takers], others, strict=False)
        return [takers[key]] if key in takers else []
    return unnamed if key is None else [spec for spec in specs if spec.name == key]


def _read_array_shapes(parts: Parts, specs: Sequence[InputSpec]) -> dict[Any, dict[InputSpec, Shape]]:
    """Read the shapes in those of a sample's parts that are .npy or .npz files."""
    files = {key: part for key, part in parts.items() if has_suffix(part, ARRAY_SUFFIXES)}
    takers = {key: _find_takers(key, parts, specs) for key in files}
    return {key: read_shapes(path, takers[key]) for key, path in files.items() if takers[key]}


def has_suffix(part: object, suffixes: set[str]) -> bool:
    return isinstance(part, Path) and part.suffix.lower() in suffixes


@dataclass(frozen=True)
class Seed:
    """One random sample."""

    number: int

    def load(self, specs: Sequence[InputSpec]) -> Tensors:
        generator = np.random.default_rng(self.number)
        return {spec.name: _draw(spec, generator) for spec in specs}


def _draw(spec: InputSpec, generator: np.random.Generator) -> Array:
    if spec.dtype is None or spec.shape is None or spec.dtype.kind == "O":
        raise TracediffError(f"Cannot make random values for the input {spec}. Give it a file with -i.")
    if None in spec.shape[1:] and len(spec.shape) > 3:
        raise TracediffError(f"The size of the input {spec} is open, so --random cannot fill it. Use -i.")
    shape = [size or (8 if axis else 1) for axis, size in enumerate(spec.shape)]
    if math.prod(shape) * spec.dtype.itemsize > MOST_UNPACKED_BYTES:
        raise TracediffError(
            f"The input {spec} is over the limit of {size_text(MOST_UNPACKED_BYTES)} for --random. Use -i."
        )
    if spec.dtype.kind in "iub":
        # Wider integers are usually indices or masks, for which only 0 and 1 are surely valid.
        return generator.integers(0, 256 if spec.dtype == np.uint8 else 2, shape).astype(spec.dtype)
    return np.asarray(generator.standard_normal(shape)).astype(spec.dtype)


def random_inputs(count: int) -> Inputs:
    if count > MOST_SAMPLES:
        raise TracediffError(
            f"--random takes at most {MOST_SAMPLES:,} samples, but found {count:,}. A few will do."
        )
    message = "The inputs are random. They do not look like real data, so these results prove little."
    return Inputs(
        [f"random-{number}" for number in range(count)],
        [{None: Seed(number)} for number in range(count)],
        warnings=[WarningRecord("random-inputs", message)],
    )
