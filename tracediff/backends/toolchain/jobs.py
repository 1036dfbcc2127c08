"""Make what a toolchain is handed: the float model or a cut of it, with its samples and the nodes to keep."""

import copy
import io
import json
import zipfile
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx
from google.protobuf.message import EncodeError, Message
from onnx import helper

from tracediff.backends.float_model import FloatModel
from tracediff.backends.live import LiveTrace
from tracediff.backends.options import RunOptions
from tracediff.backends.session import infer_all_types
from tracediff.base.arrays import Tensors, is_numeric, shape_text
from tracediff.base.errors import TracediffError
from tracediff.data.inputs.samples import Inputs
from tracediff.graph.model import Model
from tracediff.graph.ops import ACTIVATIONS, LINEAR_OPS, MOVES
from tracediff.graph.rewrite import extract_part, rebuild_model, rename_tensors
from tracediff.graph.topology import Node, find_data_dependent, make_name

_FUSED = ACTIVATIONS | {"BatchNormalization", "HardSwish", "LeakyRelu", "PRelu"}  # into the node before
# Exporters write a LayerNorm, a GELU or an attention in such steps, and compilers put them together again.
_STEPS = {"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Reciprocal", "ReduceMean", "Erf", "Tanh", "Sigmoid"}
_STEPS |= {"HardSigmoid", "MatMul", "Softmax", "Where", "Cast", "Expand", "Shape"}
_TELLING_STEPS = {"ReduceMean", "Erf", "Pow", "Softmax", "Sigmoid", "HardSigmoid"}

_FIRST_IR_WITH_PLAIN_WEIGHTS = 4  # before it, weights had to be listed as inputs


@dataclass(frozen=True)
class Job:
    model: bytes
    calibration: Tensors  # each input's samples, stacked
    inputs: Tensors
    outputs: Tensors  # with the types and shapes of one sample's
    keep: Sequence[Node] = ()
    is_repeat: bool = False  # so that the first build's result is not taken for it

    def to_files(self) -> dict[str, bytes]:
        return {
            "model.onnx": self.model,
            "calibration.npz": to_npz(self.calibration),
            "inputs.npz": to_npz(self.inputs),
            "keep.json": json.dumps(list_kept(self.keep)).encode(),
        }


def list_kept(nodes: Sequence[Node]) -> dict[str, list[str]]:
    """Name the nodes both ways, as keep.json does."""
    return {
        "tensors": [name for node in nodes for name in node.outputs if name],
        "nodes": [node.name or make_name(node.op, node.outputs[0]) for node in nodes],
    }


class Jobs:
    def __init__(self, trace: LiveTrace, calibration: Inputs, options: RunOptions) -> None:
        """`trace` runs the float model."""
        assert trace.onnx_model
        self.trace, self.model, self.topology = trace, trace.onnx_model, trace.onnx_model.topology
        self.inputs = _stack_feeds(trace.inputs, trace)
        self.calibration = _stack_feeds(calibration.adapt(trace.given_specs), trace, like=self.inputs)
        self._named = replace(self.model, proto=copy.deepcopy(self.model.proto))
        for proto, name in zip(
            self._named.proto.graph.node, list_kept(self.topology.nodes)["nodes"], strict=True
        ):
            proto.name = name
        self._float = FloatModel(self.model, options)
        self.like = {
            name: np.broadcast_to(np.zeros((), values[name].dtype), values[name].shape)
            for _, chunk, values in trace.stream(trace.names, options.max_memory, "Reading shapes", [0])
            for name in chunk
            if is_numeric(values[name])
        }
        varying, self.nodes = set(self.topology.inputs), list[Node]()  # those that compute on the values
        for node in self.topology.nodes:
            if node.op not in ("Shape", "Size") and not varying.isdisjoint(node.inputs):
                varying.update(filter(None, node.outputs))
                self.nodes.append(node)
        self.plain = self._make(self.topology.outputs, self.calibration, self.inputs)

    def list_exposable(self) -> list[str]:
        """List the tensors that are worth a look, and whose exposure keeps no common fusion from happening."""
        data_shaped, _ = find_data_dependent(self.topology)
        steps = self._find_functions()
        ends = (name for node in self.nodes if not self._is_fused(node, steps) for name in node.outputs)
        real = (name for name in ends if name in self.like and self.like[name].dtype.kind == "f")
        return [name for name in real if self.like[name].ndim and name not in data_shaped]

    def _is_fused(self, node: Node, steps: set[Node]) -> bool:
        """Whether compilers join the node with its readers: an activation, a bias, or further steps of one function."""
        readers = self.topology.consumers(node.outputs[0])
        following = _FUSED | {"Add", "Mul"} if node.op in LINEAR_OPS else _FUSED
        if len(readers) == 1 and readers[0].op in following and len(self.topology.operands(readers[0])) == 1:
            return True
        is_swish = sorted(reader.op.removeprefix("Hard") for reader in readers) == ["Mul", "Sigmoid"]
        return node.op in MOVES or is_swish or steps.issuperset([node, *readers])

    def _find_functions(self) -> set[Node]:
        """Find the steps that hang together with one that only such a function has."""
        topology, steps = self.topology, set[Node]()
        pending = [node for node in self.nodes if node.op in _TELLING_STEPS]
        while pending:
            if (node := pending.pop()) not in steps and self._is_step(node):
                steps.add(node)
                pending += [topology.producers[n] for n in topology.operands(node) if n in topology.producers]
                pending += topology.consumers(node.outputs[0])
        return steps

    def _is_step(self, node: Node) -> bool:
        """A layer with weights is none, nor its bias, nor a residual sum."""
        topology, operands = self.topology, self.topology.operands(node)
        if node.op in MOVES:
            return all(map(self._is_step, topology.consumers(node.outputs[0])))
        if node.op == "Add" and len(operands) == 1:
            return not (
                operands[0] in topology.producers and topology.has_weights(topology.producers[operands[0]])
            )
        is_residual = node.op == "Add" and len({np.shape(self.like.get(name, ())) for name in operands}) == 1
        return node.op in _STEPS and not (is_residual or topology.has_weights(node))

    def expose(self, tensors: Sequence[str], samples: Sequence[int]) -> Job:
        inputs = {name: stack[list(samples)] for name, stack in self.inputs.items()}
        return self._make(list(dict.fromkeys([*self.topology.outputs, *tensors])), self.calibration, inputs)

    def cut(self, nodes: Sequence[Node], known: Tensors | None = None) -> Job:
        """Cut out these nodes. They are calibrated on the float model's values, and run on those unless `known`."""
        sources, results = self._find_ends(nodes)
        inputs = self._compute(sources, self.inputs | (known or {}))
        return self._make(results, self._compute(sources, self.calibration), inputs)

    def join(self, nodes: Sequence[Node]) -> Job:
        """Cut out these nodes, and join them across each missing one that keeps the shape. So values are not kept."""
        made, bypassed = {name for node in nodes for name in node.outputs}, dict[str, str]()
        for node in self.nodes[: self.nodes.index(nodes[-1])]:
            (source, *others), result = self.topology.operands(node), node.outputs[0]
            kinds = {
                (self.like[n].shape, self.like[n].dtype) if n in self.like else n for n in (source, result)
            }
            if (
                node not in nodes
                and not others
                and len(kinds) == 1
                and (source in made or source in bypassed)
            ):
                bypassed[result] = bypassed.get(source, source)
        sources, results = self._find_ends([*map(self.topology.producers.__getitem__, bypassed), *nodes])
        results = [name for name in results if name not in bypassed] or [nodes[-1].outputs[0]]
        rewired = (rename_tensors(node, bypassed, {}) for node in self._named.proto.graph.node)
        calibration, inputs = (self._compute(sources, stacks) for stacks in (self.calibration, self.inputs))
        return self._make(results, calibration, inputs, rebuild_model(self._named, rewired, results))

    def run_in_float(self, nodes: Sequence[Node], known: Tensors) -> Tensors:
        """Run a cut here, on the values that are `known` or else on the float model's."""
        return self._compute(self._find_ends(nodes)[1], self.inputs | known)

    def _find_ends(self, nodes: Sequence[Node]) -> tuple[list[str], list[str]]:
        """Find what a cut reads, and what it gives to the rest of the model."""
        topology, inside = self.topology, set(nodes)
        outside = [node for node in self.nodes if node not in inside]
        read = {*topology.outputs, *(name for node in outside for name in node.inputs)}
        results = [name for node in nodes for name in node.outputs if name and name in read]
        results = results or [nodes[-1].outputs[0]]
        return topology.upstream(results, {name for node in outside for name in node.outputs})[1], results

    def _compute(self, names: Sequence[str], stacks: Tensors) -> Tensors:
        self._require_arrays(names)
        if missing := [name for name in names if name not in stacks]:
            feeds = [
                dict(zip(stacks, map(np.asarray, row), strict=True))
                for row in zip(*stacks.values(), strict=True)
            ]
            runs = list(map(self._float.compile_part(missing, feeds[0]), feeds))
            if uneven := [name for name in missing if len({run[name].shape for run in runs}) > 1]:
                raise TracediffError(
                    f"The model cannot be cut at {uneven[0]}, whose shape depends on the sample."
                )
            stacks = stacks | {name: np.stack([run[name] for run in runs]) for name in missing}
        return {name: stacks[name] for name in names}

    def _make(
        self, outputs: Sequence[str], calibration: Tensors, inputs: Tensors, model: Model | None = None
    ) -> Job:
        self._require_arrays(outputs)
        fed, results = ({name: self.like[name] for name in names} for names in (inputs, outputs))
        part = extract_part(
            model or self._named, outputs, {name: values.dtype for name, values in fed.items()}
        )
        try:
            return Job(
                make_standalone(part, fed, results).proto.SerializeToString(), calibration, inputs, results
            )
        except (EncodeError, ValueError) as error:
            raise TracediffError(
                "A toolchain gets the model as one file, which holds at most 2 GB."
            ) from error

    def _require_arrays(self, names: Collection[str]) -> None:
        if others := [name for name in names if name not in self.like]:
            raise TracediffError(
                f"A toolchain takes and gives only arrays of numbers, and {others[0]} is none."
            )


def _stack_feeds(inputs: Inputs, trace: LiveTrace, like: Tensors | None = None) -> Tensors:
    feeds, stacks = [inputs.feed(sample, trace.given_specs) for sample in range(len(inputs))], {}
    for name in feeds[0]:
        shape = like[name].shape[1:] if like else np.shape(feeds[0][name])
        for label, feed in zip(inputs.labels, feeds, strict=True):
            if np.shape(feed[name]) != shape:
                raise TracediffError(
                    f"A toolchain builds for one shape, but {name} is {shape_text(np.shape(feed[name]))} in sample "
                    f"{label} and {shape_text(shape)} in the first. Pad or resize the samples alike."
                )
        stacks[name] = np.stack([feed[name] for feed in feeds])
    return stacks


def to_npz(arrays: Tensors) -> bytes:
    """Unlike np.savez, this takes any name, and gives the same bytes at any time."""
    with io.BytesIO() as file:
        with zipfile.ZipFile(file, "w") as archive:
            for name, values in arrays.items():
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, values, allow_pickle=False)
        return file.getvalue()


def make_standalone(part: Model, inputs: Tensors, outputs: Tensors) -> Model:
    """Copy `part` with these inputs and outputs, its weights embedded, and no doc strings, which hold paths."""
    proto = onnx.ModelProto(producer_name="tracediff")
    proto.MergeFrom(part.proto)
    proto.ir_version = max(proto.ir_version, _FIRST_IR_WITH_PLAIN_WEIGHTS)
    proto.graph.name = "layer"
    for declared, tensors in ((proto.graph.input, inputs), (proto.graph.output, outputs)):
        del declared[:]
        for name, values in tensors.items():
            kind = helper.np_dtype_to_tensor_dtype(values.dtype)
            declared.append(helper.make_tensor_value_info(name, kind, values.shape))
    for message in walk_messages(proto):
        if isinstance(message, onnx.TensorProto) and message.data_location == message.EXTERNAL:
            message.CopyFrom(part.embedded(message))
        for field in {"doc_string", "metadata_props"}.intersection(message.DESCRIPTOR.fields_by_name):
            message.ClearField(field)
    _declare_inner_tensors(model := replace(part, proto=proto))
    return model


def _declare_inner_tensors(model: Model) -> None:
    """Fill in `value_info`, without which compilers such as TIDL refuse a model."""
    types, topology = infer_all_types(model), model.topology
    inner = (name for node in topology.nodes for name in node.outputs if name not in topology.outputs)
    model.proto.graph.value_info.extend(helper.make_value_info(n, types[n]) for n in inner if n in types)


def walk_messages(message: Message) -> Iterator[Message]:
    """Yield `message` and all that it holds. A tensor's data is not touched, since reading it would copy it."""
    yield message
    for field in message.DESCRIPTOR.fields:
        if field.message_type:
            held = getattr(message, field.name)
            if isinstance(held, Message):
                held = [held] if message.HasField(field.name) else []
            for inner in held:
                yield from walk_messages(inner)
