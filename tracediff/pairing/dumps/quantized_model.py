"""Read a vendor's dump as a trace of the quantized model that it was made from, which brings that model's causes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tracediff.backends.options import RunOptions, plain_options
from tracediff.backends.ort import OrtTrace
from tracediff.base.arrays import Array, Tensors
from tracediff.base.errors import TracediffError, first_few, warn
from tracediff.base.levels import QuantParams, code_range
from tracediff.data.inputs.samples import Inputs
from tracediff.data.traces.trace import Doubt, ReadSample, Trace
from tracediff.graph.model import Model, file_sha256
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.shapes import estimate_sizes
from tracediff.graph.topology import Node, ValueGroups
from tracediff.pairing.dumps.dump import Dump
from tracediff.pairing.dumps.open import open_matched
from tracediff.pairing.pairs import pair_tensors
from tracediff.pairing.values.decoder import OFF_LEVEL, read_arrays
from tracediff.pairing.values.entries import CODES, Entry, Key, NameIndex
from tracediff.pairing.values.reference import SampledReference


def open_with_model(
    dump: Dump, reference: SampledReference, inputs: Inputs | None, options: RunOptions
) -> Trace:
    """Match a dump. The model behind it, if that was named, tells which float tensor each of its own stands for."""
    if (model := dump.quantized_model) is None:
        return open_matched(dump, reference)
    if inputs is None:
        raise TracediffError(f"{model.path.name} needs inputs to run. Give the dump's samples with -i.")
    run = OrtTrace(model, inputs, plain_options(options, "none"))
    pairs, _ = pair_tensors(reference.trace, run, reference.model, options)
    sure = {pair.tensor: pair.candidate_tensor for pair in pairs if pair.doubt < Doubt.UNCONFIRMED}
    matched = open_matched(_add_float_names(dump, model, sure), reference)
    return DumpedModel(matched, run, {pair.tensor: pair.candidate_tensor for pair in pairs})


class DumpedModel(Trace):
    """A dump's values under the model's names: as codes, wherever they lie on the model's levels."""

    def __init__(self, dump: Trace, run: OrtTrace, twins: Mapping[str, str]) -> None:
        """`twins` gives the model's tensor for each of the reference's."""
        self.onnx_model = model = run.model
        self._dump, self._run = dump, run
        groups, declared = ValueGroups(model.topology), run.info.quantizations
        self._sources: dict[str, str] = {}  # the dump's name for each of the model's
        coded, off_level = dict[str, QuantParams](), list[str]()
        for name in filter(twins.__contains__, dump.names):
            twin = twins[name]
            if twin in declared and _is_on_levels(dump.read(name), declared[twin]):
                coded[twin] = declared[twin]
            elif twin in declared:
                off_level.append(name)
                twin = groups.list_members(twin)[-1]
            self._sources[twin] = name
        if not self._sources.keys() - {*model.topology.inputs}:
            raise TracediffError(
                f"{model.path.name} computes none of the tensors in {dump.info.path.name}, such as "
                f"{first_few(dump.names, 3)}. Give --encodings the model that the dump was made from."
            )
        if len(off_level) > len(coded):
            warn(
                "other-scales",
                f"The values of {first_few(off_level, 3)} in {dump.info.path.name} do not lie on the levels of "
                f"{model.path.name}. The toolchain chose scales of its own or ran in float, or it was given another "
                "model. What follows from that is counted as the device's.",
            )
        # With its inputs, the model can be run again. They are known only where the dump bears them out.
        held = {groups.of.get(name) for name in self._sources}
        self._fed = [name for name in model.topology.inputs if name in held and name not in self._sources]
        lost = {name: f"not in {model.path.name}" for name in dump.names if name not in twins}
        info = replace(
            dump.info,
            model_path=model.path.absolute(),
            model_sha256=file_sha256(model.path),
            topology=model.topology,
            quantizations=coded,
            holds_real_values=False,
            untraced={n: "not in the dump" for n in model.topology.activations if n not in self._sources},
            aliases={twin: dump.info.aliases[name] for twin, name in self._sources.items()},
            unpaired=dump.info.unpaired | lost,
        )
        super().__init__([*self._fed, *self._sources], dump.samples, info)

    def reader(self, names: Sequence[str], among: Sequence[str] = ()) -> ReadSample:
        dumped = {name: self._sources[name] for name in names if name in self._sources}
        read_dump = self._dump.reader(list(dumped.values()))

        def read(sample: int) -> Tensors:
            values, feed = read_dump(sample), self._run.feed(sample) if len(dumped) < len(names) else {}
            return feed | {name: self._to_stored(name, values[source]) for name, source in dumped.items()}

        return read

    def _to_stored(self, name: str, real: Array) -> Array:
        params = self.info.quantizations.get(name)
        return params.quantize(real).astype(params.dtype) if params else real

    def feed(self, sample: int) -> Tensors:
        return self._run.feed(sample)

    def sizes(self) -> dict[str, int]:
        return self._run.sizes()

    def weights(self, node: Node) -> list[Array]:
        return self._run.weights(node)


def _is_on_levels(real: Array, params: QuantParams) -> bool:
    if params.step is None:
        return False
    return bool((np.abs(params.dequantize(params.quantize(real)) - real) <= OFF_LEVEL * params.step).all())


def add_model_scales(dump: Dump, model: Model) -> Dump:
    """Give the files the model's scales. One may be named after the codes, or after the real tensor."""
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


def _add_float_names(dump: Dump, model: Model, twins: Mapping[str, str]) -> Dump:
    """Give the files their float names. `twins` has the model's tensor for each, whatever a quantizer named it."""
    groups, changes = ValueGroups(model.topology), {}
    meanings = {name: tensor for tensor, twin in twins.items() for name in groups.list_members(twin)}
    names = NameIndex(meanings)
    for key, entry in dump.entries.items():
        if (name := _find_meant(entry, names)) in meanings and name:
            is_unrounded = name == groups.of.get(name) and entry.scale is None
            changes[key] = {"stems": (meanings[name], *entry.stems), "stage": entry.stage - int(is_unrounded)}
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
    """Find the entry's type, scale and zero point; nothing if it holds real values, or codes of another width."""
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
