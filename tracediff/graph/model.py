"""Load an ONNX model with its local functions expanded, leaving external weights where they are."""

import atexit
import copy
import hashlib
import heapq
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, EncodeError
from onnx import helper, numpy_helper

from tracediff.base.arrays import Array, shape_text
from tracediff.base.errors import TracediffError
from tracediff.base.paths import PathLike, to_path
from tracediff.base.wrong_files import (
    read_start,
    refuse_lfs_pointer,
    refuse_other_format,
    refuse_unless_onnx_like,
)
from tracediff.graph.ops import CONTRIB
from tracediff.graph.topology import Node, Topology

ModelSource = PathLike | onnx.ModelProto

# For a model that a returned Trace leads to.
UNTIL_EXIT = ExitStack()
atexit.register(UNTIL_EXIT.close)

Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: np.dtype | None  # None for a sequence or a map
    shape: tuple[int | None, ...] | None  # None where a size, or the rank, is open

    @property
    def has_open_batch(self) -> bool:
        return self.shape is None or self.shape[:1] == (None,)

    def __str__(self) -> str:
        shape = "any shape" if self.shape is None else shape_text(self.shape)
        return f"'{self.name}' ({self.dtype or 'not a tensor'}, {shape})"


@dataclass(frozen=True, eq=False)
class Model:
    """A model whose nodes are sorted. Treat `proto` as read-only: rewrites make a new Model."""

    proto: onnx.ModelProto
    path: Path  # the file that it was loaded or derived from
    weights_folder: Path  # what the locations of external weights are relative to

    @cached_property
    def topology(self) -> Topology:
        graph = self.proto.graph
        return Topology(
            nodes=tuple(map(describe_node, graph.node)),
            inputs=tuple(spec.name for spec in self.inputs),
            outputs=tuple(dict.fromkeys(output.name for output in graph.output)),
        )

    @cached_property
    def inputs(self) -> list[InputSpec]:
        """What a run must be fed. Old models list their weights as inputs too; those are left out."""
        graph = self.proto.graph
        weights = {tensor.name for tensor in graph.initializer}
        return [_input_spec(value) for value in graph.input if value.name not in weights]

    @cached_property
    def outputs(self) -> list[InputSpec]:
        return list(map(_input_spec, self.proto.graph.output))

    @cached_property
    def stored(self) -> dict[str, onnx.TensorProto]:
        """Initializers and the tensors of Constant nodes."""
        tensors = {tensor.name: tensor for tensor in self.proto.graph.initializer}
        for node in self.proto.graph.node:
            if node.op_type == "Constant" and node.attribute:
                value = helper.get_attribute_value(node.attribute[0])
                if isinstance(value, onnx.TensorProto):
                    tensors[node.output[0]] = value
                elif node.attribute[0].name.startswith(("value_float", "value_int")):
                    dtype = np.float32 if "float" in node.attribute[0].name else np.int64
                    tensors[node.output[0]] = numpy_helper.from_array(np.array(value, dtype))
        return tensors

    @property
    def opset(self) -> int:
        return next((item.version for item in self.proto.opset_import if item.domain in ("", "ai.onnx")), 0)

    def constant(self, name: str) -> Array | None:
        """The value of a stored tensor, or None if `name` is computed."""
        name = self.topology.origin(name, {"Identity"})
        if name not in self.stored:
            return None
        tensor = self.stored[name]
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor = self.embedded(tensor)
        try:
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise TracediffError(
                f"In {self.path}, the data of {name!r} does not fit its type and shape. Export the model again."
            ) from error

    def embedded(self, tensor: onnx.TensorProto) -> onnx.TensorProto:
        """Copy an external tensor, with its data inside."""
        offset, length = _extent(tensor)
        with (self.weights_folder / location(tensor).value).open("rb") as file:
            file.seek(offset)
            data = file.read(length)
        return onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=data)

    def node_proto(self, node: Node) -> onnx.NodeProto:
        return self.proto.graph.node[self.topology.index(node)]

    def attributes(self, node: Node) -> dict[str, Any]:
        return {item.name: helper.get_attribute_value(item) for item in self.node_proto(node).attribute}

    @cached_property
    def weight_files(self) -> list[Path]:
        locations = {location(tensor).value for tensor in external_tensors(self.proto.graph)}
        return [self.weights_folder / name for name in sorted(locations)]


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def load_model(path: Path) -> Model:
    refuse_unless_onnx_like(path)
    if not path.is_file():
        state = "is a folder" if path.is_dir() else "does not exist"
        raise TracediffError(f"Expected an ONNX model file, but {path} {state}. Check the path.")
    try:
        proto = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        proto = onnx.ModelProto()
    if not (proto.graph.output and proto.opset_import):
        refuse_other_format(path)

        raise TracediffError(
            f"{path} is not an ONNX model, or is truncated: it has {path.stat().st_size:,} bytes and "
            f"starts with {read_start(path)[:24]!r}. Export or copy the model again."
        )
    return make_model(proto, path)


def make_model(proto: onnx.ModelProto, path: Path) -> Model:
    _check_intact(proto.graph, path)
    inline_functions(proto)
    sort_nodes(proto.graph)
    return Model(proto, path, _resolve_weights(proto.graph, path))


def to_model_path(name: str, given: object, lifetime: ExitStack) -> Path:
    """Make a path of the argument `name`. A ModelProto is saved in a file that is deleted with `lifetime`."""
    given = getattr(given, "model_proto", given)  # of what torch.onnx.export returns
    if not isinstance(given, onnx.ModelProto):
        return to_path(name, given, "a path or an onnx.ModelProto")
    if not given.graph.output:
        raise TracediffError(f"The ModelProto given as {name} has no outputs. Load or build it again.")
    if any(external_tensors(given.graph)):
        raise TracediffError(
            f"The ModelProto given as {name} keeps its weights in other files. Give the path of the model instead."
        )
    path = Path(lifetime.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)), f"{name}.onnx")
    try:
        if given.ByteSize() > onnx.checker.MAXIMUM_PROTOBUF:
            raise EncodeError
        path.write_bytes(given.SerializeToString())
    except EncodeError as error:
        raise TracediffError(
            f"The ModelProto given as {name} is over protobuf's limit of 2 GB. Save it with "
            "onnx.save(model, path, save_as_external_data=True), and give that path."
        ) from error
    return path


def bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def external_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    held = [attribute.t for node in graph.node for attribute in node.attribute if attribute.HasField("t")]
    yield from (tensor for tensor in [*graph.initializer, *held] if tensor.data_location == tensor.EXTERNAL)
    for node in graph.node:
        for body in bodies(node):
            yield from external_tensors(body)


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Put producers before consumers, moving as little as possible."""
    order = find_order([(list_reads(node), node.output) for node in graph.node])
    if order != sorted(order):
        ordered = [graph.node[place] for place in order]
        graph.ClearField("node")
        graph.node.extend(ordered)


def find_order(nodes: Sequence[tuple[Iterable[str], Iterable[str]]]) -> list[int]:
    """Give the places of nodes in that order, from what each reads and writes."""
    producers = {name: place for place, (_, outputs) in enumerate(nodes) for name in outputs if name}
    needs = [{producers[name] for name in reads if name in producers} for reads, _ in nodes]
    if all(earlier < place for place, needed in enumerate(needs) for earlier in needed):
        return list(range(len(nodes)))
    sorter, ready, order = TopologicalSorter(dict(enumerate(needs))), list[int](), []
    try:
        sorter.prepare()
    except CycleError as error:
        raise TracediffError("The model's graph has a cycle, so it cannot run. Export it again.") from error
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        order.append(ready[0])
        sorter.done(heapq.heappop(ready))
    return order


def _check_intact(graph: onnx.GraphProto, path: Path) -> None:
    """Refuse damage that protobuf lets through: an unknown type, or a name that is not UTF-8 and reads as bytes."""
    texts: list[object] = [graph.name, *(tensor.name for tensor in graph.initializer)]
    texts += [value.name for value in [*graph.input, *graph.output]]
    texts += [text for node in graph.node for text in (node.name, node.op_type, *node.input, *node.output)]
    kinds = {value.type.tensor_type.elem_type for value in graph.input}
    kinds |= {tensor.data_type for tensor in graph.initializer}
    damage = [f"the name {text!r}, which is not UTF-8" for text in texts if isinstance(text, bytes)]
    damage += [f"the unknown type {kind}" for kind in kinds.difference(onnx.TensorProto.DataType.values())]
    if damage:
        raise TracediffError(f"{path} is damaged: it holds {damage[0]}. Export or copy the model again.")


def list_reads(node: onnx.NodeProto) -> list[str]:
    """List a node's inputs, then the outer tensors that its bodies read."""
    captured = []
    for body in bodies(node):
        local = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
        local.update(name for inner in body.node for name in inner.output)
        read = [name for inner in body.node for name in list_reads(inner)] + [out.name for out in body.output]
        captured += [name for name in read if name not in local]
    return [*node.input, *dict.fromkeys(captured)]


def describe_node(node: onnx.NodeProto) -> Node:
    axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), None)
    return Node(node.name, node.op_type, tuple(list_reads(node)), tuple(node.output), axis)


def _input_spec(value: onnx.ValueInfoProto) -> InputSpec:
    tensor = value.type.tensor_type
    if not tensor.elem_type:
        return InputSpec(value.name, None, None)
    sizes = (dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    shape = tuple(sizes) if tensor.HasField("shape") else None
    return InputSpec(value.name, np.dtype(helper.tensor_dtype_to_np_dtype(tensor.elem_type)), shape)


def location(tensor: onnx.TensorProto) -> onnx.StringStringEntryProto:
    entries = (entry for entry in tensor.external_data if entry.key == "location")
    return next(entries, onnx.StringStringEntryProto())


def _extent(tensor: onnx.TensorProto) -> tuple[int, int]:
    """An external tensor's offset and length in bytes. Both are optional in the file."""
    where = {entry.key: int(entry.value) for entry in tensor.external_data if entry.value.isdecimal()}
    return where.get("offset", 0), where["length"] if "length" in where else count_bytes(tensor)


def count_bytes(tensor: onnx.TensorProto) -> int:
    """Count the bytes of a tensor's data. Types of under 8 bits are packed."""
    kind = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    packed = re.search(r"(?:int|float)([24])(?!\d)", kind.name)
    return -(-math.prod(tensor.dims) * (int(packed[1]) if packed else 8 * kind.itemsize) // 8)


def _resolve_weights(graph: onnx.GraphProto, path: Path) -> Path:
    """Follow symlinks, as in a Hugging Face cache, and make locations relative to the real folder."""
    locations, real, sizes = [], {}, defaultdict[str, int](int)
    for tensor in external_tensors(graph):
        locations.append(location(tensor))
        sizes[locations[-1].value] = max(sizes[locations[-1].value], sum(_extent(tensor)))
    for name, needed in sizes.items():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise TracediffError(
                f"{path} keeps weights in {name!r}, outside its folder. Save it with its weights beside it."
            )
        real[name] = (path.parent / name).resolve()
        if not real[name].is_file():
            raise TracediffError(f"{path} keeps weights in {name!r}, which is missing. Copy that file too.")
        refuse_lfs_pointer(real[name])
        if (held := real[name].stat().st_size) < needed:
            raise TracediffError(
                f"{path} keeps {needed:,} bytes of weights in {name!r}, which has {held:,}. "
                "It is truncated: copy it again."
            )
    if not real:
        return path.resolve().parent
    folder = Path(os.path.commonpath([file.parent for file in real.values()]))
    for entry in locations:
        entry.value = real[entry.value].relative_to(folder).as_posix()
    return folder


def walk_nodes(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those in their bodies."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from walk_nodes(attribute.g.node)


def rename_everywhere(graph: onnx.GraphProto, rename: Callable[[str], str]) -> None:
    """Rename the tensors of a graph and its bodies, in place."""
    for value in [*graph.input, *graph.output, *graph.value_info]:
        value.name = rename(value.name)
    for tensor in graph.initializer:
        tensor.name = rename(tensor.name)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [rename(name) if name else "" for name in names]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                rename_everywhere(attribute.g, rename)


def inline_functions(model: onnx.ModelProto) -> None:
    """Expand each call in place. Its tensors are named after it, so that they keep their names in a quantized copy.

    onnx's own inliner numbers them instead.
    """
    # A runtime has its own kernels for these domains.
    local = {(f.domain, f.name, f.overload): f for f in model.functions if f.domain not in ("", CONTRIB)}
    if not local:
        return
    _expand_calls(model.graph, local)
    versions = {item.domain: item for function in local.values() for item in function.opset_import}
    known = {item.domain for item in model.opset_import}
    model.opset_import.extend(item for domain, item in versions.items() if domain not in known)
    others = [f for f in model.functions if (f.domain, f.name, f.overload) not in local]
    model.ClearField("functions")
    model.functions.extend(others)


def _expand_calls(graph: onnx.GraphProto, functions: Functions) -> None:
    nodes, uses = list[onnx.NodeProto](), Counter(node.name for node in graph.node)
    for node in graph.node:
        if (key := (node.domain, node.op_type, node.overload)) in functions:
            prefix = node.name if node.name and uses[node.name] == 1 else next(filter(None, node.output), "")
            body = _bind(functions[key], node, f"{prefix}/")
            _expand_calls(body, {other: function for other, function in functions.items() if other != key})
            nodes += body.node
            continue
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _expand_calls(attribute.g, functions)
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)


def _bind(function: onnx.FunctionProto, call: onnx.NodeProto, prefix: str) -> onnx.GraphProto:
    """Copy the function's nodes, with the call's tensors and attributes."""
    body = onnx.GraphProto(node=function.node)
    bound = dict.fromkeys(function.input, "") | dict(zip(function.input, call.input, strict=False))
    bound |= {formal: actual for formal, actual in zip(function.output, call.output, strict=False) if actual}
    rename_everywhere(body, lambda name: bound.get(name, prefix + name))
    given = {attribute.name: attribute for attribute in [*function.attribute_proto, *call.attribute]}
    for node in list(walk_nodes(body.node)):
        node.name = prefix + node.name if node.name else ""
        for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
            node.attribute.remove(attribute)
            if attribute.ref_attr_name in given:
                node.attribute.append(copy.copy(given[attribute.ref_attr_name]))
                node.attribute[-1].name = attribute.name
    return body
