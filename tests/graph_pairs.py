"""Two small graphs, written as text, to compare."""

import numpy as np
from support import write_model

import tracediff

_NORMAL = np.float32(np.random.default_rng(0).standard_normal((176, 16)))
X = [{"x": x} for x in np.split(_NORMAL[:128], 2)]
W = dict(zip("uvw", np.split(_NORMAL[128:] / 4, 3), strict=True))
WITH_RELU = "a = MatMul(x, u) r = Relu(a) b = MatMul(r, v) y = MatMul(b, w)"


def compare_graphs(tmp_path, reference, candidate, samples=X, **weights):
    """Two graph bodies from x to y, with the weights in W."""
    paths = [
        write_model(tmp_path / name, f"g (float[64,16] x) => (float[?,?] y) {{ {body} }}", **W | weights)
        for name, body in (("reference.onnx", reference), ("candidate.onnx", candidate))
    ]
    return tracediff.compare(*paths, samples)


def write_pair(tmp_path, signature, reference, candidate, **weights):
    return [
        write_model(tmp_path / name, f"g (float[64,16] x) => ({signature}) {{ {body} }}", **W | weights)
        for name, body in (("reference.onnx", reference), ("candidate.onnx", candidate))
    ]
