"""A model's inputs, from a dump that holds them, or else made up."""

import math
from functools import partial
from itertools import islice, product

import numpy as np

from tracediff.dumps.decodings import Decoding, list_decodings, stated_shape, stored_values
from tracediff.dumps.entries import Dump, Entry
from tracediff.dumps.names import NameIndex
from tracediff.errors import TracediffError
from tracediff.graph.model import InputSpec, Model
from tracediff.inputs.samples import Inputs
from tracediff.support.arrays import Array, Shape, Tensors

_MOST_TRIED = 4


def list_dumped_inputs(dump: Dump, model: Model) -> list[Inputs]:
    """The ways to read the dump's copy of the inputs, the likeliest first; none if it has no usable copy."""
    names = NameIndex(model.topology.activations)
    choices = []
    for spec in model.inputs:
        entries = [entry for entry in dump.entries.values() if not entry.refusal]
        named = [entry for entry in entries if spec.name in names.meant_by(entry)]
        likely = [entry for entry in entries if entry.is_input and len(model.inputs) == 1]
        usable = {entry: found for entry in named or likely if (found := _readings(entry, spec))}
        if not usable or (len(usable) > 1 and not named):
            return []
        entry = min(usable, key=lambda entry: (entry.tensor is None, abs(entry.stage)))  # before any rounding
        choices.append([(spec, entry, reading) for reading, _ in usable[entry]])
    return [
        Inputs(
            list(dump.samples), [{None: partial(_feed, dump, n, choice)} for n in range(len(dump.samples))]
        )
        for choice in islice(product(*choices), _MOST_TRIED)
    ]


def make_blank_inputs(model: Model) -> Inputs:
    """One sample that serves only to find the shapes."""
    feed: dict[str | None, Array] = {}
    for spec in model.inputs:
        if spec.dtype is None or spec.shape is None or None in spec.shape[1:]:
            raise TracediffError(
                f"The dump does not hold the input {spec}, whose size is open, so the shapes of its tensors are "
                "unknown. Give the samples that it was made from, with -i."
            )
        feed[spec.name] = np.zeros([size or 1 for size in spec.shape], spec.dtype)
    return Inputs(["blank"], [feed])


def _readings(entry: Entry, spec: InputSpec) -> list[tuple[Decoding, Array]]:
    found = []
    for array in stored_values(entry):
        for shape in _shapes(spec, stated_shape(entry, array), array.size):
            found += list_decodings(entry, [array], shape, spec.dtype or array.dtype)
    found = [(reading, values) for reading, values in found if not reading.needs_scale]
    # Bytes that are codes could pass as narrow floats, so only the likeliest type counts.
    is_likeliest = not entry.file.is_raw or spec.dtype is None or spec.dtype.kind != "f"
    found = [pair for pair in found if is_likeliest or pair[0].dtype in (entry.dtypes[0], spec.dtype)]
    return sorted(found, key=lambda pair: pair[0].layout != (entry.layout or "NCHW"))


def _shapes(spec: InputSpec, stated: Shape | None, size: int) -> list[Shape]:
    """The input's shape, with its open sizes filled in from the file."""
    if spec.shape is None:
        return [stated or (size,)]
    if None not in spec.shape[1:]:
        known = math.prod(filter(None, spec.shape))
        return [tuple(wanted or size // known for wanted in spec.shape)]
    last = ((1,) * len(spec.shape) + (stated or (size,)))[-len(spec.shape) :]
    orders = [last, (last[0], last[-1], *last[1:-1])][: 1 + (len(last) > 2)]
    return [
        s for s in dict.fromkeys(orders) if all(b in (a, None) for a, b in zip(s, spec.shape, strict=True))
    ]


def _feed(dump: Dump, sample: int, choice: tuple[tuple[InputSpec, Entry, Decoding], ...]) -> Tensors:
    feed = {}
    for spec, first, chosen in choice:
        entry = dump.entry(first.key, sample)
        found = [pair for pair in _readings(entry, spec) if pair[0].order == chosen.order]
        if not found:
            raise TracediffError(f"{entry.file.path} does not fit the input {spec}. Copy the dump again.")
        reading, values = found[0]
        feed[spec.name] = reading.real(values).astype(spec.dtype)
    return feed
