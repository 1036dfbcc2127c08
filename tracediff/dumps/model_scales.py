"""Give a dump's bare codes the scales of the quantized model that it was made from."""

from dataclasses import replace
from typing import Any

import numpy as np

from tracediff.dumps.decoder import read_arrays
from tracediff.dumps.entries import Dump, Entry
from tracediff.dumps.files import CODES
from tracediff.dumps.names import NameIndex
from tracediff.graph.model import Model
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.shapes import estimate_sizes
from tracediff.graph.value_groups import ValueGroups
from tracediff.numerics.levels import QuantParams, code_range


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
    names, sizes, changes = NameIndex(params), estimate_sizes(model, shapes), {}
    for key, entry in dump.entries.items():
        meant = names.meant_by(entry)
        closest = [name for name in meant if meant[name] == min(meant.values()) and name in params]
        if len(closest) == 1 and entry.scale is None and not entry.refusal:
            changes[key] = _find_scale(entry, params[closest[0]], sizes.get(closest[0]))
    samples = {
        label: {key: replace(entry, **changes.get(key, {})) for key, entry in entries.items()}
        for label, entries in dump.samples.items()
    }
    return replace(dump, samples=samples, quantized_model=model)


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
