"""Give a dump's files the scales and the meaning that they have in the quantized model that it was made from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tracediff.base.levels import QuantParams, code_range
from tracediff.graph.model import Model
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.shapes import estimate_sizes
from tracediff.graph.topology import ValueGroups
from tracediff.pairing.dumps.decoder import read_arrays
from tracediff.pairing.dumps.entries import Dump, Entry, Key
from tracediff.pairing.dumps.files import CODES
from tracediff.pairing.dumps.names import NameIndex


def add_model_scales(dump: Dump, model: Model) -> Dump:
    """A file may be named after the codes, or after the real tensor that they stand for."""
    groups, declared = ValueGroups(model.topology), QuantizedGraph(model).activation_params
    params = {
        name: declared[codes]
        for group, members in groups.members.items()
        if (codes := groups.choose_traced(group, members, declared)) in declared and codes
        for name in members
    } | declared
    shapes = {spec.name: tuple(size or 1 for size in spec.shape) for spec in model.inputs if spec.shape}
    names, sizes, changes = NameIndex(params), estimate_sizes(model, shapes)[0], {}
    for key, entry in dump.entries.items():
        if (name := _find_meant(entry, names)) in params and name and entry.scale is None:
            changes[key] = _find_scale(entry, params[name], sizes.get(name))
    return replace(_change_entries(dump, changes), quantized_model=model)


def add_float_names(dump: Dump, model: Model, twins: Mapping[str, str]) -> Dump:
    """`twins` gives the model's tensor for each float one. A quantizer may have named its own anyhow."""
    groups, changes = ValueGroups(model.topology), {}
    meanings = {name: tensor for tensor, twin in twins.items() for name in groups.list_members(twin)}
    names = NameIndex(meanings)
    for key, entry in dump.entries.items():
        if (name := _find_meant(entry, names)) in meanings and name:
            is_unrounded = name == groups.of.get(name) and entry.scale is None
            changes[key] = {"stems": (meanings[name], *entry.stems), "stage": entry.stage - is_unrounded}
    return _change_entries(dump, changes)


def _find_meant(entry: Entry, names: NameIndex) -> str | None:
    meant = {} if entry.refusal else names.meant_by(entry)
    closest = [name for name in meant if meant[name] == min(meant.values())]
    return closest[0] if len(closest) == 1 else None


def _change_entries(dump: Dump, changes: Mapping[Key, dict[str, Any]]) -> Dump:
    samples = {
        label: {key: replace(entry, **changes.get(key, {})) for key, entry in entries.items()}
        for label, entries in dump.samples.items()
    }
    return replace(dump, samples=samples)


def _find_scale(entry: Entry, params: QuantParams, size: int | None) -> dict[str, Any]:
    """The entry's type, scale and zero point; nothing if its file holds real values, or codes of another width."""
    if params.step is None or params.dtype not in CODES:
        return {}
    dtypes = sorted(entry.dtypes, key=lambda name: "int" in name and name != params.dtype)
    arrays = read_arrays(replace(entry, dtypes=tuple(dtypes)))
    stored = next((array for array in arrays if array.size == size), arrays[0] if arrays else None)
    if stored is None or stored.dtype.kind not in "iu":
        return {}
    # Numbers in text, or widened ones, are the model's own codes. Some toolchains turn signed ones unsigned.
    dtype = stored.dtype.name if stored.dtype.itemsize == np.dtype(params.dtype).itemsize else params.dtype
    low, high = code_range(dtype)
    if not low <= stored.min(initial=0) <= stored.max(initial=0) <= high:
        return {}
    zero_point = params.zero_point.item() + low - code_range(params.dtype)[0]
    return {"dtypes": (stored.dtype.name,), "scale": params.scale.item(), "zero_point": zero_point}
