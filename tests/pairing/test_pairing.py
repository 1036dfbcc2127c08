"""A float model pairs with every kind of quantized one, at the value that the next layer reads."""

import numpy as np
import onnx
import onnxruntime
import pytest
from graph_pairs import compare_graphs
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16
from quantizing import quantized
from support import CLASSIFIER, SEGMENTER, feeds, naive_snr, plain_outputs, write_model

import tracediff

_NORMAL = np.random.default_rng(0).standard_normal((40, 32))
X = [{"x": np.float32(x)} for x in np.split(_NORMAL[:8], 2)]
W = np.float32(_NORMAL[8:] / 6)
FLOAT = "g (float[4,32] x) => (float[4,32] y) { a = MatMul(x, w) r = Relu(a) y = MatMul(r, w) }"


def static(**options):
    return lambda model, path, samples: quantized(model, path, samples, **options)


FORMS = {
    "uint8": static(activation_type=QuantType.QUInt8),
    "int8": static(activation_type=QuantType.QInt8),
    "int8 symmetric": static(activation_type=QuantType.QInt8, extra_options={"ActivationSymmetric": True}),
    "16 bit": static(activation_type=QuantType.QInt16),
    "4 bit weights": static(
        activation_type=QuantType.QUInt8, weight_type=QuantType.QInt4, reduce_range=False
    ),
    "qoperator": static(activation_type=QuantType.QUInt8, quant_format=QuantFormat.QOperator),
    "dynamic": lambda model, path, _: quantize_dynamic(onnx.load(model), path, weight_type=QuantType.QUInt8),
    "fp16": lambda model, path, _: onnx.save(
        convert_float_to_float16(onnx.load(model), keep_io_types=True), path
    ),
}


@pytest.mark.parametrize(
    "folder", [CLASSIFIER, pytest.param(SEGMENTER, marks=pytest.mark.slow)], ids=lambda folder: folder.name
)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_pairs_and_reports_the_untouched_outputs(folder, form, tmp_path):
    reference, candidate, samples = folder / "float.onnx", tmp_path / "q.onnx", feeds(folder, 4)
    if form == "4 bit weights" and onnxruntime.__version__.startswith("1.23"):
        pytest.skip("this onnxruntime's own quantizer cannot write 4-bit weights with onnx 1.19")
    FORMS[form](reference, candidate, samples)
    report = tracediff.compare(reference, candidate, samples)
    oracle = naive_snr(plain_outputs(reference, samples)[0], plain_outputs(candidate, samples)[0])
    assert report.outputs[0].snr_db == pytest.approx(oracle, abs=0.1)
    activations = len([node for node in onnx.load(reference).graph.node if node.op_type != "Constant"])
    assert len(report.rows) > 0.7 * activations
    # A wrong pair would read about 0 dB. Attention weights are smaller than a step, so they can too.
    assert report.layers.query("op != 'Softmax'").own_snr_db.min() > 10
    left_out = {entry.tensor for entry in report.unmatched if entry.side == "reference"}
    assert len(report.rows) + len(left_out) == activations + 1
    assert "observer-effect" not in {notice.code for notice in report.warnings}


@settings(max_examples=5)
@given(st.randoms(use_true_random=False))
def test_pairs_do_not_depend_on_the_candidates_names(tmp_path_factory, random):
    model = onnx.load(CLASSIFIER / "int8.onnx")
    inner = [name for node in model.graph.node for name in node.output if name != "logits"]
    renamed = dict(
        zip(inner, (f"t{number}" for number in random.sample(range(9999), len(inner))), strict=True)
    )
    for node in model.graph.node:
        node.name = ""
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
    path = tmp_path_factory.mktemp("renamed") / "q.onnx"
    onnx.save(model, path)
    first, second = (
        tracediff.compare(CLASSIFIER / "float.onnx", candidate, feeds(CLASSIFIER, 1), fast=True).layers
        for candidate in (CLASSIFIER / "int8.onnx", path)
    )
    assert first[["tensor", "snr_db"]].equals(second[["tensor", "snr_db"]])
    assert set(second.matched_by) == {"structure", "weights"}


@pytest.mark.parametrize("kept_name", ["a", "r"])
def test_a_folded_relu_is_compared_after_the_quantizer_whichever_name_survives(tmp_path, kept_name):
    graph = f"""g (float[4,32] x) => (float[4,32] y) {{
        {kept_name} = MatMul(x, w) q = QuantizeLinear({kept_name}, s, z)
        d = DequantizeLinear(q, s, z) y = MatMul(d, w) }}"""
    candidate = write_model(tmp_path / "q.onnx", graph, w=W, s=np.float32(0.02), z=np.uint8(0))
    report = tracediff.compare(write_model(tmp_path / "f.onnx", FLOAT, w=W), candidate, X)
    relu = np.maximum(np.concatenate([feed["x"] for feed in X]) @ W, 0)
    row = report.layers.set_index("tensor").loc["r"]
    assert row.snr_db == pytest.approx(naive_snr(relu, np.rint(relu / 0.02).clip(0, 255) * 0.02), abs=0.05)
    assert [entry.tensor for entry in report.unmatched] == ["a"]


@pytest.mark.parametrize(("attributes", "shape"), [("axis = 1", (32,)), ("axis = 1, block_size = 8", (4, 4))])
@pytest.mark.parametrize(("kind", "most"), [(onnx.TensorProto.INT4, 7), (onnx.TensorProto.INT16, 32767)])
def test_per_channel_and_blocked_activations_are_dequantized(tmp_path, attributes, shape, kind, most, random):
    scale = np.float32(random.uniform(2, 4, shape) / most)
    zero = np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(kind))
    graph = f"""g (float[4,32] x) => (float[4,32] y) {{ a = MatMul(x, w) r = Relu(a)
        q = QuantizeLinear<{attributes}>(r, s, z) d = DequantizeLinear<{attributes}>(q, s, z) y = MatMul(d, w) }}"""
    candidate = write_model(tmp_path / "q.onnx", graph, w=W, s=scale, z=zero)
    trace = tracediff.dump(candidate, X, tmp_path / "t", options=tracediff.RunOptions(opt_level="none"))
    report = tracediff.compare(write_model(tmp_path / "f.onnx", FLOAT, w=W), trace, fast=True)
    relu = np.maximum(np.concatenate([feed["x"] for feed in X]) @ W, 0)
    oracle = naive_snr(relu, np.concatenate([trace.read("d", sample) for sample in range(2)]))
    row = report.layers.set_index("tensor").loc["r"]
    assert (row.candidate_tensor, row.snr_db) == ("q", pytest.approx(oracle, abs=0.05))


def test_weight_only_quantization_is_blamed_on_the_weights(tmp_path):
    scale = np.float32(np.abs(W).reshape(2, 16, 32).max(axis=1) / 7)
    codes = np.rint(W / scale.repeat(16, axis=0)).astype(
        onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
    )
    graph = """g (float[4,32] x) => (float[4,32] y) {
        v = DequantizeLinear<axis = 0, block_size = 16>(c, s) a = MatMul(x, v) r = Relu(a) y = MatMul(r, w) }"""
    candidate = write_model(tmp_path / "q.onnx", graph, w=W, c=codes, s=scale)
    report = tracediff.compare(write_model(tmp_path / "f.onnx", FLOAT, w=W), candidate, X)
    assert (report.rows[0].tensor, report.rows[0].cause) == ("a", "weights")


def test_a_similar_name_is_never_a_match(tmp_path):
    report = compare_graphs(tmp_path, "relu1 = Relu(x) y = Neg(relu1)", "relu10 = Sin(x) y = Cos(relu10)")
    assert {(entry.side, entry.tensor) for entry in report.unmatched} == {
        ("reference", "relu1"),
        ("candidate", "relu10"),
    }


def test_a_shape_mismatch_is_a_finding_and_is_never_scored(tmp_path):
    candidate = write_model(tmp_path / "q.onnx", FLOAT.replace("r, w", "r, v"), w=W[:, :8], v=W[:8])
    report = tracediff.compare(write_model(tmp_path / "f.onnx", FLOAT, w=W), candidate, X)
    assert set(report.layers.tensor) == {"x", "y"}
    assert "shape mismatch: 4x32 in the reference, 4x8 in the candidate" in report.unmatched[0].reason
    assert "shape-mismatch" in {notice.code for notice in report.warnings}
    assert report.verdict.status == "inconclusive"
    assert (report.data.verdict_rule, " at a:" in report.verdict.summary) == ("wrong_shape", True)


def test_no_pairs_is_an_error_with_names_from_both_sides(tmp_path):
    other = write_model(
        tmp_path / "q.onnx",
        "g (float[4,32] x) => (float other, float z) { other = Abs(x) z = Cos(x) }".replace(
            "float ", "float[4,32] "
        ),
    )
    with pytest.raises(tracediff.TracediffError, match=r"a, r, y.*other"):
        tracediff.compare(write_model(tmp_path / "f.onnx", FLOAT, w=W), other, X)
