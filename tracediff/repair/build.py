"""Make the model that a plan describes: edit the candidate, splice layers in, and tidy up."""

import copy
from collections.abc import Collection
from dataclasses import replace
from itertools import count

import onnx
from onnx import helper

from tracediff.graph.model import Model, external_tensors, location
from tracediff.graph.ops import CONTRIB, CONVERSIONS, DEQUANTIZE, QUANTIZE
from tracediff.graph.qoperator import join_operators
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.rewrite import extract_part, rebuild_model, rename_tensors
from tracediff.graph.splice import Joint, Splice, float_name
from tracediff.repair.analysis import Analysis
from tracediff.repair.editing import edit_model
from tracediff.repair.kernels import install_kernels
from tracediff.repair.plan import Plan

_MARK = "::tracediff_"
_LARGEST_FILE_BYTES = 2_000_000_000  # that protobuf reads


def build_model(
    analysis: Analysis, plan: Plan, exposed: Collection[str] = ()
) -> tuple[Model, dict[str, str]]:
    """Also say which of the model's outputs holds each of the float model's `exposed` tensors."""
    runs, model = analysis.runs, edit_model(analysis, plan)
    kernels = {name: kernel for name, kernel in plan.kernels.items() if name not in plan.in_float}
    layers, joints = {*plan.in_float, *plan.restored, *kernels}, _find_joints(analysis, plan, model)
    outputs = {name: name for name in exposed}
    if layers or not set(exposed) <= {*model.topology.outputs} & {*analysis.setup.topology.outputs}:
        unrounded = runs.find_unrounded(set(plan.in_float)) if plan.in_float else set()
        float_model = install_kernels(runs.converted, kernels.values())
        model, outputs = Splice(float_model, model, joints, layers, unrounded).build(exposed)
        model = _tidy(model, analysis)
    if None in plan.params.values():
        model = _look_up_codes(model)
    model = join_operators(model, analysis.given)
    if model is not analysis.model:
        _restore_header(model.proto, analysis.model)
    return model, outputs


def _find_joints(analysis: Analysis, plan: Plan, edited: Model) -> dict[str, Joint]:
    gains = {quantizer.writer.outputs[0]: gain.factors for quantizer, gain in plan.gains.items()}
    joints = {}
    for name, joint in analysis.runs.joints.items():
        codes = analysis.topology.origin(joint.tensor, CONVERSIONS, gains)
        joints[name] = replace(joint, gain=gains.get(codes))
        if joint.tensor not in edited.topology.activations:  # its quantizer was taken out
            real = analysis.topology.origin(joint.tensor, CONVERSIONS)
            joints[name] = replace(joint, tensor=real, stored_type=analysis.real_type)
    return joints


def _look_up_codes(model: Model) -> Model:
    """With no quantizer after a Gather, a runtime would dequantize its whole table in each run. So gather first."""
    topology, nodes, is_changed = model.topology, list[onnx.NodeProto](), False
    for node, proto in zip(topology.nodes, model.proto.graph.node, strict=True):
        table = topology.producers.get(node.inputs[0]) if node.op == "Gather" else None
        is_stored = table and table.op == DEQUANTIZE and table.inputs[0] in model.stored
        params = QuantizedGraph(model).params(table) if table and is_stored else None
        is_plain = params and params.scale.size == 1 and params.dtype in ("int8", "uint8")
        if not (table and is_plain) or any(n.op == QUANTIZE for n in topology.consumers(node.outputs[0])):
            nodes.append(proto)
            continue
        codes, is_changed = f"{node.outputs[0]}_gathered_codes", True
        gather = rename_tensors(proto, {node.inputs[0]: table.inputs[0]}, {node.outputs[0]: codes})
        nodes += [gather, helper.make_node(DEQUANTIZE, [codes, *table.inputs[1:]], node.outputs)]
    if not is_changed:
        return model
    whole = rebuild_model(model, nodes, topology.outputs)
    return extract_part(whole, topology.outputs, {})


def _tidy(spliced: Model, analysis: Analysis) -> Model:
    """Drop the Identity nodes that join the two models, and give the float model's names back."""
    graph, merged, nodes = spliced.proto.graph, dict[str, str](), []
    ends = {value.name for value in [*graph.input, *graph.output]}

    def resolve(name: str) -> str:
        while name in merged:
            name = merged[name]
        return name

    for node in graph.node:
        source, result = resolve(node.input[0]) if node.input else "", resolve(node.output[0])
        if node.op_type != "Identity" or node.name or {source, result} <= ends:
            nodes.append(node)
        elif result in ends or (_MARK in source and source not in ends):
            merged[source] = result
        else:
            merged[result] = source
    names = dict.fromkeys(
        map(resolve, [*(n for node in nodes for n in node.output), *(t.name for t in graph.initializer)])
    )
    taken = {*names, *ends}
    for name in [name for name in names if _MARK in name and name not in ends]:
        merged[name] = _make_unique(name.replace(float_name(""), "").replace(_MARK, "_"), taken)
    renames, taken = {name: resolve(name) for name in merged}, {node.name for node in nodes}
    nodes = [rename_tensors(node, renames, renames) for node in nodes]
    for node in (node for node in nodes if _MARK in node.name):
        original = analysis.setup.topology.producers.get(result := node.name.removesuffix(float_name("")))
        node.name = _make_unique((original and original.name) or result, taken)
    for tensor in graph.initializer:
        tensor.name = resolve(tensor.name)
    graph.ClearField("node")
    graph.node.extend(nodes)
    return replace(spliced)  # without the cached topology


def _make_unique(stem: str, taken: set[str]) -> str:
    name = next(name for n in count() if (name := f"{stem}_{n}" if n else stem) not in taken)
    taken.add(name)
    return name


def _restore_header(proto: onnx.ModelProto, original: Model) -> None:
    """Applications feed every input of the old model, and read class names and the like from its metadata."""
    source = original.proto
    for item, value in source.ListFields():
        if isinstance(value, str) or item.name == "model_version":
            setattr(proto, item.name, value)
    del proto.metadata_props[:], proto.graph.input[:]
    proto.metadata_props.extend(source.metadata_props)
    stored = {tensor.name for tensor in proto.graph.initializer}
    proto.graph.input.extend(v for v in source.graph.input if v.name in {*original.topology.inputs, *stored})
    if stored - {value.name for value in proto.graph.input}:
        proto.ir_version = max(proto.ir_version, 4)  # before it, every weight had to be an input
    if CONTRIB in {node.domain for node in proto.graph.node} - {item.domain for item in proto.opset_import}:
        proto.opset_import.append(helper.make_opsetid(CONTRIB, 1))


def finish_model(analysis: Analysis, plan: Plan) -> Model:
    """Make the model to write. It needs no file but the candidate's own external weights."""
    model = build_model(analysis, plan)[0] if plan else analysis.given
    proto, given, room = (
        copy.deepcopy(model.proto),
        analysis.given,
        _LARGEST_FILE_BYTES - model.proto.ByteSize(),
    )
    shared = set(given.weight_files) - {given.path.resolve()}
    for tensor in external_tensors(proto.graph):
        if model.weights_folder / location(tensor).value not in shared:
            held = model.embedded(tensor)
            if (room := room - len(held.raw_data)) >= 0:
                tensor.CopyFrom(held)
    return replace(model, proto=proto)
