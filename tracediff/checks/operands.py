"""How a node's inputs and output are quantized, alike for QDQ, QOperator and FixNeuron models."""

import re
from collections.abc import Container
from dataclasses import dataclass, replace

import numpy as np

from tracediff.errors import TracediffError
from tracediff.graph.model import Model
from tracediff.graph.quantized import DEQUANTIZE, QUANTIZE, QuantParams, input_places, parameters
from tracediff.graph.topology import MOVES, Node
from tracediff.support.arrays import Array

FIX_NEURON = "FixNeuron"  # Vitis AI's Q/DQ pair in one node
_VARIANTS = ("", "Vitis", "Extended")
QUANTIZERS = frozenset({FIX_NEURON, *(prefix + QUANTIZE for prefix in _VARIANTS)})
DEQUANTIZERS = frozenset({FIX_NEURON, *(prefix + DEQUANTIZE for prefix in _VARIANTS)})
CONVERTERS = QUANTIZERS | DEQUANTIZERS


@dataclass(frozen=True)
class Operand:
    tensor: str  # the one before the dequantizer, if there is one
    grid: QuantParams | None


def operands(model: Model, node: Node) -> list[Operand]:
    """The inputs that the node has as a float operator, in that order."""
    if (places := input_places(node)) is None:
        return [_dequantized(model, name) for name in node.inputs if name]
    found = [Operand(node.inputs[at], parameters(model, node, at + 1)) for at in places.operands]
    if places.bias and any(node.inputs[places.bias : places.bias + 1]):
        grids = [operand.grid for operand in found if operand.grid]
        scale = grids[0].scale.max() * grids[1].scale if len(grids) == 2 else None
        grid = None if scale is None else QuantParams(scale, np.zeros(()), "int32", axis=0)
        found.append(Operand(node.inputs[places.bias], grid))
    return found


def output_grid(model: Model, node: Node, through: Container[str] = ()) -> QuantParams | None:
    """How the node's result is quantized, at once or after operators of the kinds in `through`."""
    while (places := input_places(node)) is None:
        readers = model.topology.consumers(node.outputs[0])
        if quantizer := next((reader for reader in readers if reader.op in QUANTIZERS), None):
            return _grid(model, quantizer)
        if len(readers) != 1 or readers[0].op not in through:
            return None
        node = readers[0]
    return parameters(model, node, places.output_scale)


def maker(model: Model, tensor: str, through: Container[str] = CONVERTERS) -> Node | None:
    """The node that computed `tensor`, looking past operators of the kinds in `through`."""
    return model.topology.producers.get(model.topology.origin(tensor, through))


def stored_codes(model: Model, operand: Operand) -> Array | None:
    """A weight's integers, whether the file holds them or the floats that they are rounded from."""
    node = model.topology.producers.get(operand.tensor)
    if node is None or node.op not in QUANTIZERS:
        return model.constant(operand.tensor)
    real, grid = model.constant(node.inputs[0]), _grid(model, node)
    return None if real is None or grid is None else grid.quantize(real)


def _dequantized(model: Model, tensor: str) -> Operand:
    node = maker(model, tensor, through=MOVES)
    if node is None or node.op not in DEQUANTIZERS:
        return Operand(tensor, None)
    codes = node.outputs[0] if node.op == FIX_NEURON else node.inputs[0]
    grid, writer = _grid(model, node), model.topology.producers.get(codes)
    if grid and writer and writer.op == QUANTIZE and (written := _grid(model, writer)):
        grid = replace(grid, dtype=written.dtype)  # without a zero point, only the writer knows the type
    return Operand(codes, grid)


def _grid(model: Model, converter: Node) -> QuantParams | None:
    if converter.op != FIX_NEURON:
        return parameters(model, converter)
    given = {"bit_width": 8, "pos": None} | model.attributes(converter)
    bits, position = (
        value.decode(errors="replace").strip() if isinstance(value, bytes) else str(value)
        for value in (given["bit_width"], given["pos"])
    )
    if not (re.fullmatch(r"[1-9]\d?", bits) and re.fullmatch(r"-?\d{1,3}", position)):
        raise TracediffError(
            f"The FixNeuron {converter.name!r} should have whole numbers as bit_width and pos, but has "
            f"{bits!r} and {position!r}. Quantize the model again."
        )
    return QuantParams(np.array(2.0 ** -int(position)), np.zeros(()), f"int{bits}")
