"""Find the samples that the user named, and load each as a feed when it is wanted."""

import copy
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tracediff.base.arguments import PathLike, check_type, to_path
from tracediff.base.arrays import Shape, Tensors
from tracediff.base.errors import TracediffError, WarningRecord, collect_warnings, first_few, warn
from tracediff.base.limits import MOST_SAMPLES
from tracediff.base.memory import measure_free_memory, size_text
from tracediff.base.paths import hide_home
from tracediff.base.wrong_files import refuse_lfs_pointer
from tracediff.data.inputs.files import (
    ARRAY_SUFFIXES,
    SAMPLE_SUFFIXES,
    is_test_data_set,
    load_arrays,
    load_sample,
    read_shapes,
)
from tracediff.data.inputs.fit import fit_layout, fit_to_input
from tracediff.data.inputs.folders import list_samples
from tracediff.data.inputs.images import IMAGE_SUFFIXES, Preprocessing, unit_warnings
from tracediff.data.inputs.list_file import LIST_SUFFIXES, Column, read_list
from tracediff.data.inputs.polygraphy_json import load_iterations
from tracediff.data.inputs.recent import RecentSamples
from tracediff.data.inputs.seeds import Seed
from tracediff.data.inputs.stacks import Row, count_rows, divide_batch
from tracediff.data.inputs.text import TEXT_SUFFIXES, Line, Tokenizer, read_lines
from tracediff.graph.model import InputSpec

Given = PathLike | Mapping[str, Any] | Iterable[PathLike | Mapping[str, Any]]

NO_INPUTS = "A model needs inputs to run. Give samples with -i, or try --random 4."

# One sample. The key is an input's name or a Column, or None for all the other inputs. A part is a path,
# a Seed, a Row or a Line; or a value, under a name; or a function that gives a feed, under None.
Parts = Mapping[Any, Any]


class ReferenceInput(NamedTuple):
    """How the reference takes an input, for a candidate whose converter renamed or transposed it."""

    name: str
    shape: Shape  # in the first sample
    is_channels_first: bool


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
        parts = [part for parts in self.samples for part in parts.values() if isinstance(part, Path | Row)]
        paths = dict.fromkeys(part.path if isinstance(part, Row) else part for part in parts)
        return [*self.other_files, *(file for p in paths for file in (p.glob("*.pb") if p.is_dir() else [p]))]

    def select(self, samples: Sequence[int]) -> "Inputs":
        return replace(
            self, labels=[self.labels[n] for n in samples], samples=[self.samples[n] for n in samples]
        )

    def adapt(self, specs: Sequence[InputSpec]) -> "Inputs":
        """Split stacks into samples, and fix the length of text, as a model with these inputs needs.

        If nothing changes, the result is this object.
        """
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
                {spec: shape for found in shapes.values() for spec, shape in found.items()},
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
            labels += [f"{label}#{row}" if len(rows) > 1 else label for row in rows]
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
                labels.append(
                    f"{label}#{rows.start}" + (f"-{rows.stop - 1}" if rows.stop > rows.start + 1 else "")
                )
                samples.append({**parts} | {key: Row(parts[key], rows, count, load_stack) for key in shapes})
            if not runs:
                labels.append(label)
                samples.append(parts)
        return replace(self, labels=labels, samples=samples)

    def _choose_rows(self, number: int, stacks: Parts, count: int) -> Sequence[int]:
        """A stack for one input, beside a folder for another, gives each of that folder's samples one row."""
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
        if replace(self.preprocessing, tokenizer=None) != Preprocessing() and not self.has_image(sample):
            warn("unused-preprocessing", "Preprocessing applies to images only; arrays are fed as they are.")
        return {spec.name: fit_to_input(values[spec.name], spec, label) for spec in specs}

    def has_image(self, sample: int) -> bool:
        return any(_has_suffix(part, IMAGE_SUFFIXES) for part in self.samples[sample].values())

    def _load(self, part: Any, specs: Sequence[InputSpec], is_named: bool) -> Tensors:
        if isinstance(part, Seed | Row | Line):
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
    files = {key: part for key, part in parts.items() if _has_suffix(part, ARRAY_SUFFIXES)}
    takers = {key: _find_takers(key, parts, specs) for key in files}
    return {key: read_shapes(path, takers[key]) for key, path in files.items() if takers[key]}


def _has_suffix(part: object, suffixes: set[str]) -> bool:
    return isinstance(part, Path) and part.suffix.lower() in suffixes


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


def find_inputs(given: Given, preprocessing: Preprocessing | None = None) -> Inputs:
    """Find the samples in paths, "NAME=PATH" texts and feed dicts."""
    preprocessing = preprocessing or Preprocessing()
    tokenizer = Tokenizer(Path(preprocessing.tokenizer)) if preprocessing.tokenizer else None
    files = [tokenizer.path, tokenizer.config_path] if tokenizer else []
    feeds, columns = list[Parts](), dict[str | None, list[Parts]]()
    with collect_warnings() as warnings:
        for item in _list_items(given):
            if isinstance(item, Mapping):
                feeds.append(item)
            else:
                name, path = _split_name(os.fspath(item))
                columns.setdefault(name, []).extend(_expand(path, name, tokenizer, files))
        longest = max(columns.values(), key=len, default=[])
        if tokenizer and not any(
            isinstance(p, Line) for c in columns.values() for s in c for p in s.values()
        ):
            warn("unused-tokenizer", "No input is a .txt file, so --tokenizer was not used.")
    if any(len(column) not in (1, len(longest)) for column in columns.values()):
        counts = first_few(f"{len(column)} for {name or 'the rest'}" for name, column in columns.items())
        raise TracediffError(
            f"The inputs have different numbers of samples: {counts}. Give each as many, or one to share."
        )
    samples = feeds + [
        {key: part for column in columns.values() for key, part in column[place % len(column)].items()}
        for place in range(len(longest))
    ]
    if not samples:
        raise TracediffError("Found no samples. Give at least one input file or feed.")
    labels = [f"#{number}" for number in range(len(feeds))] + _make_labels(longest)
    return _unpack_polygraphy(
        Inputs(labels, samples, preprocessing, [*unit_warnings(preprocessing), *warnings], files)
    )


def _list_items(given: Any) -> Iterator[Any]:
    """Yield paths and feed dicts. A generator's are copied, since it may refill one array for each."""
    is_iterable = isinstance(given, Iterable) or hasattr(given, "__getitem__")  # as a torch Dataset is
    is_one = not is_iterable or isinstance(given, str | bytes | Mapping | np.ndarray)
    items: Any = [given] if is_one else given
    is_stored, held, room = isinstance(items, list | tuple), 0, measure_free_memory() / 2
    for number, item in enumerate(items):
        if not isinstance(item, Mapping):
            to_path("inputs", item, "paths or feed dicts (give an array as {input name: array})")
        else:
            item = _copy_feed(item, number, is_deep=not is_stored)
            held += sum(getattr(value, "nbytes", 0) for value in item.values())
        if not is_stored and (number == MOST_SAMPLES or held > room):
            raise TracediffError(
                f"The inputs still go on after {number:,} samples, which take {size_text(held)}. Take a few, "
                "as with itertools.islice(inputs, 32)."
            )
        yield item


def _copy_feed(feed: Mapping[Any, Any], number: int, is_deep: bool) -> dict[str, Any]:
    for name in feed:
        check_type("A feed dict", name, str, "input names as keys")
    try:
        return copy.deepcopy(dict(feed)) if is_deep else dict(feed)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TracediffError(f"Cannot read sample #{number} ({error}). Give NumPy arrays.") from error


def _split_name(text: str) -> tuple[str | None, Path]:
    """Split NAME=PATH. Both may hold "=", so take the reading whose path exists."""
    readings = [(None, text), *((text[: m.start()], text[m.end() :]) for m in re.finditer("=", text))]
    for name, path in readings:
        if path and os.path.exists(found := to_path("inputs", path)):  # noqa: PTH110 (never raises)
            return name or None, found
    raise TracediffError(f"The input {text} does not exist. Give a file, a folder, or NAME=PATH.")


def _expand(path: Path, name: str | None, tokenizer: Tokenizer | None, files: list[Path]) -> list[Parts]:
    """List the samples of a folder, a text, a list or a plain file. Texts and lists are added to `files`."""
    if path.is_dir() and not is_test_data_set(path):
        found = list_samples(path, SAMPLE_SUFFIXES | ({".txt"} if tokenizer else set()))
        return [parts for file in found for parts in _expand(file, name, tokenizer, files)]
    refuse_lfs_pointer(path)
    if path.is_dir() or not _has_suffix(path, TEXT_SUFFIXES if tokenizer else LIST_SUFFIXES):
        if tokenizer and _has_suffix(path, LIST_SUFFIXES | {".jsonl"}):
            raise TracediffError(
                f"Cannot tell the text in {path}. Save it as .txt, with a sample on each line."
            )
        return [{name: path}]
    files.append(path)
    if tokenizer:
        return [{name: line} for line in read_lines(path, tokenizer)]
    entries = read_list(path)
    if name and any(None not in entry for entry in entries):
        raise TracediffError(
            f"{path} lists files for several inputs, so it cannot feed {name} alone. Give -i {path}."
        )
    return [{name: entry[None]} if name else entry for entry in entries]


def _make_labels(samples: list[Parts]) -> list[str]:
    """Label each sample with its file's name, and with as many folders as it takes to tell them apart."""
    parts = (next(iter(sample.values())) for sample in samples)
    paths = [Path(f"{part.path}:{part.number}") if isinstance(part, Line) else part for part in parts]
    paths = list(map(hide_home, paths))
    for depth in itertools.count(1):
        labels = ["/".join(path.parts[-depth:]) for path in paths]
        if len(set(labels)) == len(set(paths)):
            break
    return labels


def _unpack_polygraphy(inputs: Inputs) -> Inputs:
    """A file from Polygraphy's --save-inputs holds any number of samples."""
    files = [parts[None] for parts in inputs.samples if _has_suffix(parts.get(None), {".json"})]
    if len(files) < len(inputs):
        return inputs
    feeds = [
        (f"{label}#{number}", feed)
        for label, path in zip(inputs.labels, files, strict=True)
        for number, feed in enumerate(load_iterations(path))
    ]
    if not feeds:
        raise TracediffError(
            f"Found no samples in {first_few(files)}. Save them with Polygraphy's --save-inputs."
        )
    samples = [{None: feed.copy} for _, feed in feeds]
    return replace(inputs, labels=[label for label, _ in feeds], samples=samples, other_files=files)
