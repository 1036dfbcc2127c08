"""Small models with the faults that are hardest to show. Each function gives the report."""

import numpy as np
from support import write_model

import tracediff


def _compare(folder, graph, changes, x, **weights):
    """The candidate is `graph` with some of its text changed."""
    changed = graph
    for old, new in changes.items():
        changed = changed.replace(old, new)
    texts = {"float.onnx": graph, "faulty.onnx": changed}
    models = [write_model(folder / name, text, **weights) for name, text in texts.items()]
    np.save(folder / "x.npy", np.float32(x))
    return tracediff.compare(*models, folder / "x.npy")


def _quantize(tensor, node):
    return {
        f"{tensor} = {node}": f"""{tensor}_real = {node}
        {tensor}_codes = QuantizeLinear ({tensor}_real, step, zero)
        {tensor} = DequantizeLinear ({tensor}_codes, step, zero)"""
    }


BOXES = np.float32([[32, 16, 128, 96], [160, 128, 288, 224]])  # corners, in a picture of 320x240


def compare_detector(folder):
    """Two confident boxes among 64 anchors. Their scores get the step of the boxes, and so round to zero."""
    graph = """g (float[1,3,240,320] x) => (float[1,6,64] found) {
        sums = Conv <strides = [30, 40]> (x, w)
        features = Clip (sums, low, high)
        flat = Reshape (features, shape)
        logits = Add (flat, bias)
        scores = Sigmoid (logits)
        shifts = ReduceMean (flat, axes)
        boxes = Add (shifts, anchors)
        found = Concat <axis = 1> (boxes, scores)
    }"""
    random, bias = np.random.default_rng(0), np.full((1, 2, 64), -6, np.float32)
    bias[0, 0, 0] = bias[0, 1, 1] = 3
    changes = _quantize("found", "Concat <axis = 1> (boxes, scores)") | {"sums": "fused"}
    return _compare(
        folder,
        graph,
        changes,
        random.uniform(size=(1, 3, 240, 320)),
        w=np.full((2, 3, 1, 1), 0.1, np.float32),
        low=np.float32(0),
        high=np.float32(6),
        shape=np.array([1, 2, 64]),
        axes=np.array([1]),
        bias=bias,
        anchors=np.tile(BOXES.T, 32)[np.newaxis],
        step=np.float32(2.4),
        zero=np.uint8(0),
    )


def compare_nan(folder):
    """Two of the eight rows are zero, and the candidate has lost its epsilon."""
    graph = """g (float[8,8] x) => (float[8,8] y) {
        length = ReduceL2 (x, axes)
        padded = Add (length, epsilon)
        unit = Div (x, padded)
        y = Add (unit, one)
    }"""
    x = np.random.default_rng(0).normal(size=(8, 8)) * (np.arange(8) < 6)[:, np.newaxis]
    changes = {"padded = Add (length, epsilon)": "", "x, padded": "x, length"}
    return _compare(
        folder, graph, changes, x, axes=np.array([1]), epsilon=np.float32(1e-6), one=np.float32(1)
    )


def compare_masked(folder, count=4):
    """Each of `count` heads quantizes its scores together with a mask on the last two."""
    heads = [f"masked{n} = Add (x, mask)\nhead{n} = Softmax (masked{n})" for n in range(count)]
    total = f"y = Sum ({', '.join(f'head{n}' for n in range(count))})"
    graph = "\n".join(["g (float[1,8,8] x) => (float[1,8,8] y) {", *heads, total, "}"])
    changes = {
        old: new for n in range(count) for old, new in _quantize(f"masked{n}", "Add (x, mask)").items()
    }
    x, mask = 2 * np.random.default_rng(0).normal(size=(1, 8, 8)), np.float32([0] * 6 + [-1e30] * 2)
    return _compare(folder, graph, changes, x, mask=mask, step=np.float32(1e30 / 255), zero=np.uint8(255))


def compare_counted(folder):
    """Only flags come out. They turn on small differences between large values, which the candidate rounds."""
    graph = """g (float[64,8] x) => (bool[64,8] y) {
        raised = Add (x, large)
        over = Greater (raised, large)
        y = And (over, over)
    }"""
    x, changes = np.random.default_rng(0).normal(size=(64, 8)), _quantize("raised", "Add (x, large)")
    return _compare(folder, graph, changes, x, large=np.float32(200), step=np.float32(1), zero=np.uint8(0))


def compare_wrong_input(folder):
    """The candidate expects 0-255 pixels, and is fed the reference's 0-1."""
    graph = """g (float[1,3,8,8] x) => (float[1,3,8,8] y) {
        centred = Sub (x, half)
        y = Tanh (centred)
    }"""
    x = np.random.default_rng(0).uniform(size=(1, 3, 8, 8))
    return _compare(folder, graph, {"x, half": "x, mean"}, x, half=np.float32(0.5), mean=np.float32(127.5))
