"""On ordinary int8 loss, what keeping a tenth of the layers in float gains: by `compare`, and by one run per layer.

Both lists are made on eight samples and scored on sixteen others. The models are changed and run without tracediff.
"""

import argparse
import logging
from collections import defaultdict
from collections.abc import Collection

import numpy as np
import onnx
from onnx import helper

import tracediff
from scripts.benchmarks.helpers import real_models
from scripts.benchmarks.helpers.jobs.running import open_session
from scripts.benchmarks.helpers.real_models import Feed

GIVEN, FRESH = 8, 16


class QdqModel:
    """A layer is a quantizer with the weights of the node before it, and the later quantizers that share its scale."""

    def __init__(self, reference: onnx.ModelProto, quantized: onnx.ModelProto) -> None:
        self._quantized, self._weights = (
            quantized,
            {tensor.name: tensor for tensor in reference.graph.initializer},
        )
        nodes = quantized.graph.node
        self._producers = {name: node for node in nodes for name in node.output}
        activations = {node.output[0]: node for node in reference.graph.node if node.op_type == "Relu"}
        # The quantizer drops a Relu whose work a range does, and gives its name to the node before.
        self._dropped = {
            name
            for name in activations.keys() & self._producers.keys()
            if self._producers[name].op_type != "Relu"
        }
        by_scale = defaultdict(list)
        for node in (node for node in nodes if node.op_type == "QuantizeLinear"):
            by_scale[node.input[1]].append(node)
        self.layers = {
            group[0].input[0].removesuffix("_QuantizeLinear_Input"): group for group in by_scale.values()
        }

    def keep_in_float(self, layers: Collection[str]) -> onnx.ModelProto:
        quantizers = {node.output[0]: node.input[0] for name in layers for node in self.layers[name]}
        writers = filter(None, map(self._producers.get, quantizers.values()))
        operands = {name for node in writers for name in node.input}
        model = onnx.ModelProto()
        model.CopyFrom(self._quantized)
        model.graph.ClearField("node")
        for node in self._quantized.graph.node:
            is_dequantizer = node.op_type == "DequantizeLinear"
            original = self._weights.get(node.input[0].removesuffix("_quantized")) if is_dequantizer else None
            if original and node.output[0] in operands:
                model.graph.initializer.append(original)
                model.graph.initializer[-1].name = node.output[0]
            elif is_dequantizer and node.input[0] in quantizers:
                source = quantizers[node.input[0]]
                op = "Relu" if source in self._dropped else "Identity"
                model.graph.node.append(helper.make_node(op, [source], node.output))
            elif node.output[0] not in quantizers:
                model.graph.node.append(node)
        return model


def run(model: onnx.ModelProto, feeds: list[Feed]) -> np.ndarray:
    """Return the first output's values, without any padding."""
    session = open_session(model)
    outputs = [session.run(None, feed)[0] for feed in feeds]
    real = (
        values[feed["attention_mask"] == 1] if "attention_mask" in feed else values
        for values, feed in zip(outputs, feeds, strict=True)
    )
    return np.concatenate([values.ravel() for values in real], dtype=np.float64)


def snr_db(expected: np.ndarray, found: np.ndarray) -> float:
    return float(10 * np.log10(np.sum(expected**2) / np.sum((found - expected) ** 2)))


def main() -> None:
    logging.disable(logging.WARNING)  # The quantizer warns of every tensor that it skips.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(real_models.MODELS))
    print(
        "| | Layers | As quantized | By `compare` | By a run per layer | Gain, as a ratio |\n"
        + "|---" * 6
        + "|"
    )
    for name in parser.parse_args().models:
        paths = real_models.prepare(name) / "float.onnx", real_models.quantized(name, "qdq")
        feeds, reference = real_models.load_feeds(paths[0].parent / "inputs"), onnx.load(paths[0])
        given, fresh, model = feeds[:GIVEN], feeds[-FRESH:], QdqModel(reference, onnx.load(paths[1]))
        ranked = [
            tensor for tensor in tracediff.compare(*paths, given).layers.tensor if tensor in model.layers
        ]
        expected = run(reference, given)
        alone = {
            n: snr_db(expected, run(model.keep_in_float(model.layers.keys() - {n}), given))
            for n in model.layers
        }
        count, expected = round(len(model.layers) / 10), run(reference, fresh)
        lists = [], ranked[:count], sorted(alone, key=alone.__getitem__)[:count]
        before, ours, best = (snr_db(expected, run(model.keep_in_float(layers), fresh)) for layers in lists)
        figures = f"{before:.1f} dB | {ours:.1f} dB | {best:.1f} dB | {(ours - before) / (best - before):.2f}"
        print(f"| {name} | {count} of {len(model.layers)} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
