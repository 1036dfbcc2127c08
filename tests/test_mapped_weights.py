import numpy as np
from support import plain_outputs, write_model

import tracediff
from tracediff.graph.mapped_weights import load_mapped


def test_weights_left_in_the_file_read_and_run_the_same(tmp_path):
    random = np.random.default_rng(0)
    weights = {name: np.float32(random.standard_normal((200, 200))) for name in ("u", "odd_name")}
    weights["v"] = np.zeros((200, 200), np.float32)
    graph = """g (float[2,200] x) => (float[2,200] y) {
        a = MatMul(x, u) b = MatMul(a, odd_name) c = MatMul(a, v) y = Add(b, c) }"""
    path = write_model(tmp_path / "m.onnx", graph, **weights)
    model = load_mapped(path)
    assert model.proto.ByteSize() < 2000
    for name, values in weights.items():
        assert np.array_equal(model.constant(name), values)
    samples = [{"x": np.float32(random.standard_normal((2, 200)))}]
    traced = tracediff.dump(path, samples, tmp_path / "t").read("y")
    assert np.array_equal(traced.ravel(), plain_outputs(path, samples)[0])
