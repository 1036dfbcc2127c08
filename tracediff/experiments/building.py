"""Make the ONNX model that a plan describes: edit the candidate, splice layers in, and tidy up."""

import copy
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import onnx

from tracediff.base import thresholds
from tracediff.base.errors import TracediffError
from tracediff.experiments.editing import edit_model, spread_gain
from tracediff.experiments.kernels import install_kernels, list_rebuilt_layers
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.plan import Gain, InFloat, Plan, Range, Restore, SplitOutput
from tracediff.graph.builder import GraphBuilder, make_unique
from tracediff.graph.expose import split_output
from tracediff.graph.model import Model, count_bytes, external_tensors, location
from tracediff.graph.ops import CONVERSIONS, DEQUANTIZE, QUANTIZE
from tracediff.graph.qoperator import join_operators
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.rewrite import rename_tensors
from tracediff.graph.splice import Splice, SplicePoint, float_name

_MARK = "::tracediff_"
_LEAST_USED = 0.9  # of a weights file, for it to be shared
_LARGEST_FILE_BYTES = 2_000_000_000  # that protobuf reads


def build_model(
    layers: OnnxLayers, plan: Plan, exposed: Collection[str] = ()
) -> tuple[Model, dict[str, str]]:
    """Also say which of the model's outputs holds each of the float model's `exposed` tensors."""
    if unknown := [edit.tensor for edit in plan if not layers.has_subject(edit)]:
        raise TracediffError(f"The candidate has nothing to change at {unknown[0]}.")
    model, outputs = edit_model(layers, plan), {name: name for name in exposed}
    in_float = _add_inseparable(layers, plan.tensors(InFloat))
    taken = in_float | layers.add_inseparable(plan.tensors(Restore))
    rebuilt = list_rebuilt_layers(layers, plan) - taken
    if taken or rebuilt or not layers.plain_outputs.issuperset(exposed):
        unrounded = layers.find_unrounded(in_float) if in_float else set()
        source, points = install_kernels(layers, plan, rebuilt), _find_points(layers, plan, model)
        model, outputs = Splice(source, model, points, taken | rebuilt, unrounded).build(exposed)
        model = _tidy(model, layers)
    if any(edit.params is None for edit in plan.select(Range)):
        model = _look_up_codes(model)
    model = join_operators(model, layers.given)
    if model is not layers.model:
        _restore_header(model.proto, layers.model)
    return model, outputs


def _add_inseparable(layers: OnnxLayers, wanted: set[str]) -> set[str]:
    """A run with much more in float than was asked for would prove any layer guilty."""
    setup = layers.setup
    added = setup.add_inseparable(wanted, layers.regrouped).difference(wanted)
    count = sum(setup.topology.has_weights(node) for name in added for node in setup.nodes(name))
    if count > max(thresholds.LONGEST_LAYER, len(wanted)):
        raise TracediffError("The candidate holds the tensors around these layers in other shapes.")
    return layers.add_inseparable(wanted)


def _find_points(layers: OnnxLayers, plan: Plan, edited: Model) -> dict[str, SplicePoint]:
    setup, topology, points = layers.setup, layers.model.topology, {}
    gains = {
        layers.wiring[gain.tensor].writer.outputs[0]: spread_gain(layers, gain)
        for gain in plan.select(Gain)
        if type(gain) is Gain
    }
    for name in setup.in_graph_order(setup.cuts.intersection(setup.types) - layers.regrouped):
        held = setup.pairs[name].candidate_tensor
        gain = gains.get(topology.origin(held, CONVERSIONS, gains))
        points[name] = point = SplicePoint(held, *setup.types[name], gain, setup.transposes.get(name))
        if held in topology.activations and held not in edited.topology.activations:  # its quantizer is gone
            points[name] = replace(
                point, tensor=topology.origin(held, CONVERSIONS), stored_type=layers.real_type
            )
    return points


def _look_up_codes(model: Model) -> Model:
    """With no quantizer after a Gather, a runtime would dequantize its whole table in each run. So gather first."""
    topology, builder = model.topology, GraphBuilder(model)
    for node in (node for node in topology.nodes if node.op == "Gather"):
        table = topology.producers.get(node.inputs[0])
        if not (table and table.op == DEQUANTIZE and table.inputs[0] in model.stored):
            continue
        params, readers = QuantizedGraph(model).params(table), topology.consumers(node.outputs[0])
        if (
            params
            and params.step
            and "8" in params.dtype
            and all(reader.op != QUANTIZE for reader in readers)
        ):
            gather = builder.edit(node)
            gather.input[0] = table.inputs[0]
            gather.output[0] = builder.name(f"{node.outputs[0]}_gathered_codes")
            builder.add(DEQUANTIZE, [gather.output[0], *table.inputs[1:]], node.outputs[0])
    return builder.build()


def _tidy(spliced: Model, layers: OnnxLayers) -> Model:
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
        merged[name] = make_unique(name.replace(float_name(""), "").replace(_MARK, "_"), taken)
    renames, taken = {name: resolve(name) for name in merged}, {node.name for node in nodes}
    nodes = [rename_tensors(node, renames, renames) for node in nodes]
    for node in (node for node in nodes if _MARK in node.name):
        original = layers.setup.topology.producers.get(result := node.name.removesuffix(float_name("")))
        node.name = make_unique((original and original.name) or result.replace(_MARK, "_"), taken)
    for tensor in graph.initializer:
        tensor.name = resolve(tensor.name)
    graph.ClearField("node")
    graph.node.extend(nodes)
    return replace(spliced)  # without the cached topology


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


def finish_model(layers: OnnxLayers, plan: Plan) -> Model:
    """Make the model to write. It needs no file but the candidate's own external weights."""
    model = build_model(layers, plan)[0] if plan else layers.given
    for output in sorted(plan.tensors(SplitOutput)):
        model = split_output(model, output, layers.measure_parts(output))
    proto, room = copy.deepcopy(model.proto), _LARGEST_FILE_BYTES - model.proto.ByteSize()
    used = Counter[Path]()
    for tensor in external_tensors(proto.graph):
        used[model.weights_folder / location(tensor).value] += count_bytes(tensor)
    # A shared file ships whole, with the weights that the plan replaced.
    own = set(layers.given.weight_files) - {layers.given.path.resolve()}
    shared = {file for file in own if not plan or used[file] >= _LEAST_USED * file.stat().st_size}
    for tensor in external_tensors(proto.graph):
        if model.weights_folder / location(tensor).value not in shared:
            held = model.embedded(tensor)
            if (room := room - len(held.raw_data)) >= 0:
                tensor.CopyFrom(held)
    return replace(model, proto=proto)
