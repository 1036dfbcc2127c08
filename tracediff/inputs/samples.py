"""Find the samples that the user named, and load each as a feed when it is wanted."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.errors import TracediffError, WarningRecord, first_few, warn
from tracediff.graph.model import InputSpec
from tracediff.inputs.files import SAMPLE_SUFFIXES, fit_to_input, is_test_data_set, load_sample
from tracediff.inputs.images import IMAGE_SUFFIXES, Preprocessing, unit_warnings
from tracediff.inputs.polygraphy_json import load_iterations
from tracediff.support.arrays import Tensors

PathLike = str | os.PathLike[str]
Given = PathLike | Mapping[str, Any] | Sequence[PathLike | Mapping[str, Any]]

NO_INPUTS = "A model needs inputs to run. Give samples with -i, or try --random 4."


@dataclass(frozen=True)
class Seed:
    """Stands for a random sample."""

    number: int


# One sample. Under an input's name is its path or value; under None, a path, a Seed or a function that
# gives a feed, for all the other inputs.
Parts = Mapping[str | None, Any]


@dataclass(frozen=True)
class Inputs:
    """Samples that can be read any number of times, for any model's inputs."""

    labels: Sequence[str]
    samples: Sequence[Parts]
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    warnings: Sequence[WarningRecord] = ()
    archives: Sequence[Path] = ()  # files of several samples, which were read at once

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def paths(self) -> list[Path]:
        """The files that the samples are read from."""
        return [*self.archives, *(p for parts in self.samples for p in parts.values() if isinstance(p, Path))]

    def select(self, samples: Sequence[int]) -> "Inputs":
        return replace(
            self, labels=[self.labels[n] for n in samples], samples=[self.samples[n] for n in samples]
        )

    def feed(self, sample: int, specs: Sequence[InputSpec]) -> Tensors:
        label, parts = self.labels[sample], self.samples[sample]
        values = {}
        for name, part in parts.items():
            wanted = [spec for spec in specs if (spec.name == name if name else spec.name not in parts)]
            if name and not wanted:
                values[name] = part
            else:
                values |= self._load(part, wanted, is_named=name is not None)
        names = [spec.name for spec in specs]
        if values.keys() != set(names):
            raise TracediffError(
                f"The model's inputs are {first_few(specs, 8)}, but sample {label} gives {first_few(values, 8)}. "
                "Use a .npz keyed by input name, or -i NAME=PATH for each input."
            )
        for spec in specs:
            if getattr(values[spec.name], "dtype", None) == np.float64 and spec.dtype != np.float64:
                warn("input-cast", f"The float64 values for {spec} were rounded to its type.")
        is_image = any(isinstance(p, Path) and p.suffix.lower() in IMAGE_SUFFIXES for p in parts.values())
        if self.preprocessing != Preprocessing() and not is_image:
            warn("unused-preprocessing", "Preprocessing applies to images only; arrays are fed as they are.")
        return {spec.name: fit_to_input(values[spec.name], spec, label) for spec in specs}

    def _load(self, part: Any, specs: Sequence[InputSpec], is_named: bool) -> Tensors:
        if isinstance(part, Seed):
            generator = np.random.default_rng(part.number)
            return {spec.name: _random_value(spec, generator) for spec in specs}
        if isinstance(part, Path):
            return load_sample(part, specs, self.preprocessing)
        return {specs[0].name: part} if is_named else _for_model(part(), specs)


def _for_model(feed: Tensors, specs: Sequence[InputSpec]) -> Tensors:
    """Another model's feed. A sole input may have been renamed."""
    return {specs[0].name: next(iter(feed.values()))} if len(feed) == len(specs) == 1 else feed


def find_inputs(given: Given, preprocessing: Preprocessing | None = None) -> Inputs:
    """Inputs from paths, "NAME=PATH" texts, or feed dicts."""
    items = [given] if isinstance(given, str | os.PathLike | Mapping) else given
    columns: dict[str | None, list[Path]] = {}
    labels, samples = [], list[Parts]()
    for item in items:
        if isinstance(item, Mapping):
            labels.append(f"#{len(samples)}")
            samples.append(dict(item.items()))
        elif isinstance(item, str | os.PathLike):
            name, path = _split(os.fspath(item))
            columns.setdefault(name, []).extend(_sample_paths(path))
        else:
            raise TracediffError(
                f"Expected paths or feed dicts as inputs, but found a {type(item).__name__}. "
                "Give an array as {input name: array}."
            )
    longest = max(columns.values(), key=len, default=[])
    if any(len(paths) not in (1, len(longest)) for paths in columns.values()):
        counts = first_few(f"{len(paths)} for {name or 'the rest'}" for name, paths in columns.items())
        raise TracediffError(
            f"The inputs have different numbers of samples: {counts}. Give each as many, or one to share."
        )
    is_unique = len({path.name for path in longest}) == len(longest)
    labels += [path.name if is_unique else f"{path.parent.name}/{path.name}" for path in longest]
    for place in range(len(longest)):
        samples.append({name: paths[place % len(paths)] for name, paths in columns.items()})
    if not samples:
        raise TracediffError("Found no samples. Give at least one input file or feed.")
    preprocessing = preprocessing or Preprocessing()
    return _unpack_polygraphy(Inputs(labels, samples, preprocessing, unit_warnings(preprocessing)))


def _unpack_polygraphy(inputs: Inputs) -> Inputs:
    """A file from Polygraphy's --save-inputs holds any number of samples."""
    paths = [parts.get(None) for parts in inputs.samples]
    files = [path for path in paths if isinstance(path, Path) and path.suffix.lower() == ".json"]
    if len(files) < len(paths):
        return inputs
    feeds = {f"{path.name}#{n}": feed for path in files for n, feed in enumerate(load_iterations(path))}
    if not feeds:
        raise TracediffError(
            f"Found no samples in {first_few(files)}. Save them with Polygraphy's --save-inputs."
        )
    return replace(
        inputs, labels=list(feeds), samples=[{None: f.copy} for f in feeds.values()], archives=files
    )


def random_inputs(count: int) -> Inputs:
    message = "The inputs are random. They do not look like real data, so these results prove little."
    return Inputs(
        [f"random-{number}" for number in range(count)],
        [{None: Seed(number)} for number in range(count)],
        warnings=[WarningRecord("random-inputs", message)],
    )


def natural_order(path: Path) -> list[tuple[int, str]]:
    """A sort key that puts 2 before 10."""
    return [(int(digits or 0), text) for digits, text in re.findall(r"([0-9]+)|([^0-9]+)", path.name.lower())]


def _split(text: str) -> tuple[str | None, Path]:
    """Both a path and an input's name may hold "=", so take the reading whose path exists."""
    readings = [(None, text), *((text[: m.start()], text[m.end() :]) for m in re.finditer("=", text))]
    for name, path in readings:
        if path and os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111 (these never raise)
            return name, Path(path).expanduser()
    raise TracediffError(f"The input {text} does not exist. Give a file, a folder, or NAME=PATH.")


def _sample_paths(path: Path) -> list[Path]:
    if not path.is_dir() or is_test_data_set(path):
        return [path]
    entries = sorted((entry for entry in path.iterdir() if not entry.name.startswith(".")), key=natural_order)
    found = [entry for entry in entries if entry.suffix.lower() in SAMPLE_SUFFIXES or is_test_data_set(entry)]
    if not found:
        raise TracediffError(
            f"Expected .npy, .npz, .bin, .raw or image files, or test_data_set_N folders, in {path}, "
            f"but found {first_few(entry.name for entry in entries)}."
        )
    return found


def _random_value(spec: InputSpec, generator: np.random.Generator) -> Any:
    if spec.dtype is None or spec.shape is None or spec.dtype.kind == "O":
        raise TracediffError(f"Cannot make random values for the input {spec}. Give it a file with -i.")
    if None in spec.shape[1:] and len(spec.shape) > 3:
        raise TracediffError(f"The size of the input {spec} is open, so --random cannot fill it. Use -i.")
    shape = [size or (8 if axis else 1) for axis, size in enumerate(spec.shape)]
    if spec.dtype.kind in "iub":
        # Wider integers are usually indices or masks, for which only 0 and 1 are surely valid.
        return generator.integers(0, 256 if spec.dtype == np.uint8 else 2, shape).astype(spec.dtype)
    return np.asarray(generator.standard_normal(shape)).astype(spec.dtype)
