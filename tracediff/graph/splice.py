"""Splice layers of the float model into a candidate, joined at tensors that both have."""

import copy
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import helper

from tracediff.base.arrays import Array
from tracediff.base.errors import TracediffError
from tracediff.graph.builder import GraphBuilder
from tracediff.graph.model import Model, external_tensors, location
from tracediff.graph.ops import DEQUANTIZE, DEQUANTIZERS, QUANTIZE
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.rewrite import rename_tensors
from tracediff.graph.topology import ValueGroups


@dataclass(frozen=True)
class SplicePoint:
    """How the candidate holds one of the float model's tensors."""

    tensor: str
    stored_type: np.dtype  # in the candidate
    float_type: np.dtype
    gain: Array | None = None  # by which the candidate multiplies each channel
    transpose: tuple[int, ...] | None = None  # from the float model's order of axes to the candidate's


def share_weights_folder(first: Model, second: Model) -> tuple[Model, Model]:
    """Make both models' external weights relative to one folder, as a session needs."""
    # No folder holds two of Windows' drives, so the weights on another are embedded.
    folders, drive = [first.weights_folder, second.weights_folder], first.weights_folder.drive.lower()
    folder, moved = Path(os.path.commonpath([path for path in folders if path.drive.lower() == drive])), []
    for model in (first, second):
        is_moved = model.weight_files and model.weights_folder != folder
        proto = copy.deepcopy(model.proto) if is_moved else model.proto
        for tensor in external_tensors(proto.graph) if is_moved else ():
            if (file := model.weights_folder / location(tensor).value).is_relative_to(folder):
                location(tensor).value = file.relative_to(folder).as_posix()
            else:
                tensor.CopyFrom(model.embedded(tensor))
        moved.append(Model(proto, model.path, folder))
    return moved[0], moved[1]


def float_name(tensor: str) -> str:
    return f"{tensor}::tracediff_float"


class Splice:
    """The candidate with the float model's `layers`, each named by its last tensor.

    A tensor that the candidate quantizes stays quantized, unless it is among the `unrounded`.
    """

    def __init__(
        self,
        float_model: Model,
        candidate: Model,
        points: Mapping[str, SplicePoint],
        layers: Collection[str],
        unrounded: Collection[str],
    ) -> None:
        self._float_model, self._candidate, self._points = float_model, candidate, points
        self._graph, self._groups = QuantizedGraph(candidate), ValueGroups(candidate.topology)
        self._layers = {name for name in layers if name in float_model.topology.producers}
        self._unrounded = unrounded
        self._builder = GraphBuilder(candidate)

    def build(self, exposed: Collection[str]) -> tuple[Model, dict[str, str]]:
        """Make the model, and say which of its outputs holds each of the `exposed` tensors as real values."""
        self._copy_layers()
        for name in filter({*self._layers, *self._unrounded}.__contains__, self._points):
            self._write(name)
        outputs = {name: self._read_exposed(name) for name in exposed}
        whole = self._builder.build(outputs.values())
        domains = {item.domain for item in whole.proto.opset_import}
        whole.proto.opset_import.extend(
            o for o in self._float_model.proto.opset_import if o.domain not in domains
        )
        functions = {(function.domain, function.name) for function in whole.proto.functions}
        whole.proto.functions.extend(
            f for f in self._float_model.proto.functions if (f.domain, f.name) not in functions
        )
        return whole, outputs

    def _copy_layers(self) -> None:
        model = self._float_model
        nodes, sources = model.topology.upstream(self._layers, self._points)
        if lacking := [name for name in sources if name not in self._points]:
            raise TracediffError(f"The candidate has no tensor that could stand for {lacking[0]}.")
        names = {name: float_name(name) for node in nodes for name in (*node.inputs, *node.outputs) if name}
        reads = names | {name: self._read(name) for name in sources}
        for node in nodes:
            proto = rename_tensors(model.node_proto(node), reads, names)
            proto.name = float_name(next(filter(None, node.outputs)))
            self._builder.insert(proto)
        for tensor in model.proto.graph.initializer:
            if tensor.name in names:
                self._builder.weights.append(copy.deepcopy(tensor))
                self._builder.weights[-1].name = names[tensor.name]

    def _list_members(self, tensor: str) -> list[str]:
        first, *others = self._groups.list_members(self._points[tensor].tensor)
        # Codes whose scale is found at run time can be neither read nor written here.
        is_dynamic = others and self._candidate.topology.op(others[0]) == DEQUANTIZE
        return others if is_dynamic and first not in self._graph.activation_params else [first, *others]

    def _is_exact(self, tensor: str) -> bool:
        members = self._list_members(tensor)
        is_rounded = len(members) > 1 or members[0] in self._graph.activation_params
        return tensor in self._layers and (tensor in self._unrounded or not is_rounded)

    def _read(self, tensor: str) -> str:
        """Name a tensor that holds this value as a float layer is to read it."""
        if self._is_exact(tensor):
            return float_name(tensor)
        point, members, topology = self._points[tensor], self._list_members(tensor), self._candidate.topology
        held, given = point.tensor, self._find_real_type(tensor)
        if (params := self._graph.activation_params.get(held)) and point.float_type.kind == "f":
            readers = [node.outputs[0] for node in topology.consumers(held) if node.op in DEQUANTIZERS]
            real = f"{held}::tracediff_real"
            held = readers[0] if readers else self._builder.convert(DEQUANTIZE, held, real, params)
        if tensor in self._unrounded and members[0] not in self._graph.activation_params:
            held = members[0]
        read = self._cast(held, f"{held}::tracediff_read", given, point.float_type)
        read = read if point.gain is None else self._multiply(read, 1 / point.gain, point.float_type)
        return self._transpose(read, np.argsort(point.transpose).tolist()) if point.transpose else read

    def _read_exposed(self, tensor: str) -> str:
        outputs = [name for name in self._list_members(tensor) if name in self._candidate.topology.outputs]
        is_real = outputs and outputs[-1] not in self._graph.activation_params
        return outputs[-1] if is_real else self._read(tensor)

    def _write(self, tensor: str) -> None:
        """Hand a float layer's result, or a value that is no longer rounded, to the candidate's own nodes."""
        (first, *others) = self._list_members(tensor)
        topology = self._candidate.topology
        coded = self._graph.activation_params
        source = float_name(tensor) if tensor in self._layers else first
        real = self._find_real_type(tensor)
        given = self._points[tensor].float_type if tensor in self._layers else real
        if tensor in self._layers and (order := self._points[tensor].transpose):
            source = self._transpose(source, list(order))
        if tensor in self._layers and (gain := self._points[tensor].gain) is not None:
            source = self._multiply(source, gain, given)
        if tensor in self._layers and first in topology.producers:
            if first in coded and self._points[tensor].float_type.kind == "f":
                self._builder.convert(QUANTIZE, source, first, coded[first])
            else:
                self._cast(source, first, given, real)
        if tensor in self._unrounded and source not in coded:
            for name in (name for name in others if topology.op(name) in DEQUANTIZERS):
                self._cast(source, name, given, real)

    def _find_real_type(self, tensor: str) -> np.dtype:
        """The type in which the candidate holds this value when it is not quantized."""
        for node in filter(None, map(self._candidate.topology.producers.get, self._list_members(tensor)[1:])):
            if (scale := self._candidate.constant(node.input(1))) is not None:
                return scale.dtype
        point = self._points[tensor]
        is_coded = point.tensor in self._graph.activation_params and point.float_type.kind == "f"
        return np.dtype(np.float32) if is_coded else point.stored_type

    def _cast(self, source: str, result: str, given: np.dtype, wanted: np.dtype) -> str:
        if given == wanted:  # onnxruntime's optimizer can crash on a Cast that changes nothing
            return self._builder.add("Identity", [source], result)
        return self._builder.add("Cast", [source], result, to=helper.np_dtype_to_tensor_dtype(wanted))

    def _transpose(self, source: str, order: list[int]) -> str:
        return self._builder.add("Transpose", [source], f"{source}::tracediff_transposed", perm=order)

    def _multiply(self, source: str, gain: Array, dtype: np.dtype) -> str:
        return self._builder.add("Mul", [source, gain.astype(dtype)], f"{source}::tracediff_scaled")
