"""What the benchmarks set beside tracediff, each used as its own documentation shows.

Run as `peers.py FUNCTION ARGUMENT...`. Each function imports what it needs, so that it is timed alone.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

Feed = dict[str, np.ndarray]


def _feeds(folder: str) -> list[Feed]:
    return [dict(np.load(path)) for path in sorted(Path(folder).iterdir())]


def floor(inputs: str, *models: str) -> None:
    """Run the models and look at nothing."""
    import onnxruntime

    for model in models:
        session = onnxruntime.InferenceSession(model)
        for feed in _feeds(inputs):
            session.run(None, feed)


def read_image(path: Path) -> np.ndarray:
    from PIL import Image

    mean, std = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])
    return np.ascontiguousarray(((np.float32(Image.open(path)) - mean) / std).transpose(2, 0, 1)[None])


def floor_on_images(inputs: str, *models: str) -> None:
    import onnxruntime

    for model in models:
        session = onnxruntime.InferenceSession(model)
        for path in sorted(Path(inputs).iterdir()):
            session.run(None, {session.get_inputs()[0].name: read_image(path)})


def bare_dump(inputs: str, path: str) -> None:
    """Inference and the disk, and nothing else."""
    import onnx
    import onnxruntime

    model = onnx.load(path)
    computed = [name for node in model.graph.node if node.op_type != "Constant" for name in node.output]
    declared = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in computed if name not in declared)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    with tempfile.TemporaryDirectory() as scratch:
        for sample, feed in enumerate(_feeds(inputs)):
            for number, values in enumerate(session.run(None, feed)):
                np.save(Path(scratch) / f"{sample}_{number}.npy", values)


def qdq_errors(feeds: list[Feed], float_model: str, candidate: str) -> tuple[dict, dict]:
    """qdq_loss_debug's errors of activations and of weights."""
    from onnxruntime.quantization import qdq_loss_debug as debug

    collected = []
    with tempfile.TemporaryDirectory() as scratch:
        for model in (candidate, float_model):
            debug.modify_model_output_intermediate_tensors(model, Path(scratch) / "augmented.onnx")
            collected.append(debug.collect_activations(str(Path(scratch) / "augmented.onnx"), iter(feeds)))
    pairs = debug.create_activation_matching(*collected)
    activations = debug.compute_activation_error(
        {name: pair for name, pair in pairs.items() if "float" in pair}
    )
    return activations, debug.compute_weight_error(debug.create_weight_matching(float_model, candidate))


def qdq_loss_debug(inputs: str, float_model: str, candidate: str) -> None:
    qdq_errors(_feeds(inputs), float_model, candidate)


def chain(layers: str, side: str, float_path: str, qdq_path: str) -> None:
    """Write a model of any depth. Its weights are rotations, so that the signal neither fades nor grows."""
    import onnx
    from onnx import helper, numpy_helper

    random, count = np.random.default_rng(0), int(layers)
    rotations = [np.linalg.qr(random.standard_normal((32, 32)))[0] for _ in range(count)]
    weights = [
        numpy_helper.from_array(np.float32(w[..., None, None]), f"w{i}") for i, w in enumerate(rotations)
    ]
    weights += [numpy_helper.from_array(np.float32(0.04), "s"), numpy_helper.from_array(np.uint8(128), "z")]
    for path in (float_path, qdq_path):
        nodes, read = [], "x"
        for i in range(count):
            nodes.append(helper.make_node("Conv", [read, f"w{i}"], [read := f"t{i}"]))
            if path == qdq_path:
                nodes.append(helper.make_node("QuantizeLinear", [read, "s", "z"], [f"q{i}"]))
                nodes.append(helper.make_node("DequantizeLinear", [f"q{i}", "s", "z"], [read := f"d{i}"]))
        nodes.append(helper.make_node("Neg", [read], ["y"]))
        ends = [
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (1, 32, int(side), int(side)))]
            for name in "xy"
        ]
        graph = helper.make_graph(nodes, "chain", *ends, weights)
        onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), path)


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (floor, floor_on_images, bare_dump, qdq_loss_debug, chain)}
    jobs[sys.argv[1]](*sys.argv[2:])
