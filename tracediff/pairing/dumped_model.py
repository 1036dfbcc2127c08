"""Read a vendor's dump as a trace of the quantized model that it was made from, which brings that model's causes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tracediff.backends.options import RunOptions, plain_options
from tracediff.backends.ort import OrtTrace
from tracediff.base.arrays import Array, Tensors
from tracediff.base.errors import TracediffError, first_few, warn
from tracediff.base.levels import QuantParams
from tracediff.data.inputs.samples import Inputs
from tracediff.data.traces.trace import Doubt, ReadSample, Trace
from tracediff.graph.model import file_sha256
from tracediff.graph.topology import Node, ValueGroups
from tracediff.pairing.dumps.entries import Dump
from tracediff.pairing.dumps.model_scales import add_float_names
from tracediff.pairing.dumps.open import open_matched
from tracediff.pairing.dumps.reference import DumpReference
from tracediff.pairing.pairs import pair_tensors

_OFF_LEVEL = 0.05  # of a step


def open_with_model(
    dump: Dump, reference: DumpReference, inputs: Inputs | None, options: RunOptions
) -> Trace:
    """Match a dump. The model behind it, if that was named, tells which float tensor each of its own stands for."""
    if (model := dump.quantized_model) is None:
        return open_matched(dump, reference)
    if inputs is None:
        raise TracediffError(f"{model.path.name} needs inputs to run. Give the dump's samples with -i.")
    run = OrtTrace(model, inputs, plain_options(options, "none"))
    pairs, _ = pair_tensors(reference.trace, run, reference.model, options)
    sure = {pair.tensor: pair.candidate_tensor for pair in pairs if pair.doubt < Doubt.UNCONFIRMED}
    matched = open_matched(add_float_names(dump, model, sure), reference)
    return DumpedModel(matched, run, {pair.tensor: pair.candidate_tensor for pair in pairs})


class DumpedModel(Trace):
    """It holds the dump's values under the model's names: as codes, wherever they lie on the model's levels."""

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
            untraced={
                name: "not in the dump" for name in model.topology.activations if name not in self._sources
            },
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
    return bool((np.abs(params.dequantize(params.quantize(real)) - real) <= _OFF_LEVEL * params.step).all())
