import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import plain_outputs, write_model

import tracediff
from tracediff.graph.mapped_weights import load_mapped
from tracediff.graph.model import load_model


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


@given(st.integers(0, 200_000), st.integers(0, 255), st.booleans())
def test_a_damaged_file_is_loaded_or_refused_as_without_mapping(tmp_path_factory, place, byte, is_cut):
    graph = "g (float[2,200] x) => (float[2,200] y) { y = MatMul(x, u) }"
    path = write_model(tmp_path_factory.mktemp("m") / "m.onnx", graph, u=np.ones((200, 200), np.float32))
    content = bytearray(path.read_bytes())
    content[place % 200 - 100] = byte  # the weights lie between
    path.write_bytes(content[:place] if is_cut else content)

    def read(load):
        try:
            return load(path).topology
        except tracediff.TracediffError as error:
            return str(error)

    assert read(load_mapped) == read(load_model)
