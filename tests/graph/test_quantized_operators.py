"""Quantized operators other than ONNX's own. What onnxruntime computes with them is the oracle."""

import json

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper
from onnxruntime.quantization import QuantType, quantize_dynamic
from quantizing import quantized
from support import CLASSIFIER, feeds, leader, ort

import tracediff
from tracediff.graph.model import load_model
from tracediff.graph.quantized import QuantizedGraph

needs_new_runtime = pytest.mark.skipif(
    ort.__version__.startswith("1.23"), reason="it cannot write or run these"
)
RANDOM = np.random.default_rng(0)
W = np.float32(RANDOM.standard_t(2, (40, 48)))
EYE, ROWS = {"x": np.eye(40, dtype=np.float32)}, {"x": np.arange(40)}
NOISE = {"x": RANDOM.random((40, 40), np.float32)}
MATMUL = "g (float[40,40] x) => (float[40,48] y) { y = MatMul(x, w) }"
GATHER = "g (int64[40] x) => (float[40,48] y) { y = Gather(w, x) }"


def write(path, graph, **weights):
    domains = '"" : 21, "com.microsoft" : 1, "trt" : 1, "qonnx.custom_op.general" : 1'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{domains}]> {graph}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(v), k) for k, v in weights.items())
    onnx.save(model, path)
    return path


def save_optimized(model, path):
    settings = ort.SessionOptions()
    settings.log_severity_level, settings.optimized_model_filepath = 3, str(path)
    ort.InferenceSession(str(model), settings)
    return path


def read_stored(path):
    graph = QuantizedGraph(load_model(path))
    return [held.values for held in graph.stored_operands(graph.topology.nodes[-1])]


def in_blocks(reference, path, **settings):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        onnx.load(reference), block_size=16, op_types_to_quantize=("MatMul", "Gather"), **settings
    )
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def in_bitsandbytes(reference, path, kind):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantizer = MatMulBnb4Quantizer(onnx.load(reference), kind, 32)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def in_fused_dynamic(reference, path, **settings):
    quantize_dynamic(onnx.load(reference), path.with_stem("unfused"), reduce_range=True, **settings)
    save_optimized(path.with_stem("unfused"), path)


@needs_new_runtime
@pytest.mark.parametrize(
    ("op", "graph", "quantize", "settings"),
    [
        ("MatMulNBits", MATMUL, in_blocks, {"is_symmetric": True}),
        ("MatMulNBits", MATMUL, in_blocks, {"is_symmetric": False}),
        ("GatherBlockQuantized", GATHER, in_blocks, {"is_symmetric": True}),
        ("GatherBlockQuantized", GATHER, in_blocks, {"is_symmetric": False}),
        ("MatMulBnb4", MATMUL, in_bitsandbytes, {"kind": 0}),
        ("MatMulBnb4", MATMUL, in_bitsandbytes, {"kind": 1}),
        ("DynamicQuantizeMatMul", MATMUL, in_fused_dynamic, {"per_channel": True}),
        ("DynamicQuantizeMatMul", MATMUL, in_fused_dynamic, {"weight_type": QuantType.QUInt8}),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isalnum() else "",
)
def test_weights_are_read_as_the_runtime_reads_them_and_get_the_blame(
    op, graph, quantize, settings, cli, tmp_path
):
    reference, candidate = write(tmp_path / "f.onnx", graph, w=W), tmp_path / "q.onnx"
    quantize(reference, candidate, **settings)
    assert [node.op_type for node in onnx.load(candidate).graph.node] == [op]
    feed = ROWS if graph is GATHER else EYE
    (stored,) = read_stored(candidate)
    np.testing.assert_allclose(
        stored, ort.InferenceSession(candidate).run(None, feed)[0], rtol=1e-5, atol=1e-5
    )
    report = tracediff.compare(reference, candidate, ROWS if graph is GATHER else NOISE)
    assert (report.rows[0].cause, report.data.cause_details["y"] == "other weights") == ("weights", False)
    assert "per channel" not in report.verdict.summary or op == "DynamicQuantizeMatMul"
    assert load_model(candidate).topology.is_quantized
    assert cli("check", candidate).status == 0


@needs_new_runtime
@pytest.mark.parametrize(("bits", "zeros"), [(4, ""), (4, ", z"), (8, "")])
def test_a_table_in_packed_bytes_is_read_as_the_runtime_reads_it(bits, zeros, tmp_path):
    node = f"com.microsoft.GatherBlockQuantized<bits = {bits}, block_size = 16>(w, x, s{zeros})"
    path = write(
        tmp_path / "q.onnx",
        GATHER.replace("Gather(w, x)", node),
        w=RANDOM.integers(0, 256, (40, 6 * bits), np.uint8),
        s=RANDOM.random((40, 3), np.float32),
        **{"z": RANDOM.integers(0, 256, (40, 2), np.uint8)} if zeros else {},
    )
    np.testing.assert_allclose(read_stored(path)[0], ort.InferenceSession(path).run(None, ROWS)[0], atol=1e-5)


def test_fused_embeddings_and_attention_lose_by_their_weights(tmp_path):
    graph = """g (int32[1,16] x) => (float[1,16,16] y) {
        e, mask = com.microsoft.EmbedLayerNormalization<epsilon = 0.001>(x, "", words, places, "", gain, shift)
        y = com.microsoft.Attention<num_heads = 2>(e, w, b) }"""
    stored = {"words": W[:, :16] ** 3, "places": W[:16, 16:32], "gain": np.ones(16), "shift": W[0, :16]}
    stored |= {"w": W[:16] / 30, "b": np.zeros(48)}
    reference = write(tmp_path / "f.onnx", graph, **{name: np.float32(v) for name, v in stored.items()})
    options = {"reduce_range": True, "extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT}}
    quantize_dynamic(onnx.load(reference), tmp_path / "q.onnx", **options)
    ops = {node.op_type for node in onnx.load(tmp_path / "q.onnx").graph.node}
    assert ops >= {"QEmbedLayerNormalization", "QAttention"}
    report = tracediff.compare(reference, tmp_path / "q.onnx", {"x": np.arange(16, dtype=np.int32)[None]})
    assert {row.tensor: row.cause for row in report.rows[:2]} == {"e": "weights", "y": "weights"}


@pytest.mark.parametrize(
    ("scale", "outlier", "cause"),
    [(0.25, "weights", "weights"), (0.25, "x", "coarse"), (2.0, "", "operator")],
)
def test_a_fusion_is_blamed_only_for_what_quantization_does_not_explain(scale, outlier, cause, tmp_path):
    spelled = """g (float[1,16,16] x) => (float[1,16,16] y) {
        q = MatMul(x, a) k = MatMul(x, b) v = MatMul(x, c) t = Transpose<perm = [0, 2, 1]>(k)
        s = MatMul(q, t) m = Mul(s, quarter) p = Softmax(m) y = MatMul(p, v) }"""
    fused = f"""g (float[1,16,16] x) => (float[1,16,16] y) {{
        y = com.microsoft.Attention<num_heads = 1, scale = {scale}>(x, w, zeros) }}"""
    random = np.random.default_rng(0)
    x, w = np.float32(random.standard_normal((1, 16, 16))), np.float32(random.standard_normal((16, 48)) / 4)
    x[..., 0], w[0] = 200 * (outlier == "x"), 20 * (outlier == "weights")
    parts = dict(zip("abc", np.hsplit(w, 3), strict=True))
    reference = write(tmp_path / "f.onnx", spelled, quarter=np.float32(0.25), **parts)
    joined = onnx.load(write(tmp_path / "j.onnx", fused, w=w, zeros=np.zeros(48, np.float32)))
    options = {"reduce_range": True, "extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT}}
    quantize_dynamic(joined, tmp_path / "q.onnx", **options)
    report = tracediff.compare(reference, tmp_path / "q.onnx", {"x": x})
    assert leader(report) == ("localized", "y", cause)
    in_float = next(remedy for remedy in report.remedies if remedy.action.startswith("Keep"))
    assert in_float.action == "Keep 3 nodes in float"  # those with weights


def test_dynamic_rounding_is_found_behind_a_fused_activation(tmp_path):
    graph = "g (float[40,40] x) => (float[40,48] y) {{ {} }}"
    x, w = NOISE["x"].copy(), np.sign(W)
    x[:, 0], w[0] = 200, 0
    stored = {"w": w, "b": np.zeros(40, np.float32)}
    reference = write(
        tmp_path / "f.onnx", graph.format("s = Add(x, b) h = Gelu(s) y = MatMul(h, w)"), **stored
    )
    fused = onnx.load(
        write(
            tmp_path / "j.onnx", graph.format("g = com.microsoft.BiasGelu(x, b) y = MatMul(g, w)"), **stored
        )
    )
    options = {"reduce_range": True, "extra_options": {"DefaultTensorType": onnx.TensorProto.FLOAT}}
    quantize_dynamic(fused, tmp_path / "q.onnx", **options)
    report = tracediff.compare(reference, tmp_path / "q.onnx", {"x": x})
    assert (
        leader(report) == ("localized", "y", "coarse") and "quantized at run time" in report.rows[0].evidence
    )


@needs_new_runtime
@pytest.mark.parametrize("block_size", [0, 16])
def test_quantized_experts_lose_by_their_weights(block_size, tmp_path):
    graph = "g (float[24,32] x, float[24,2] p) => (float[24,32] y) {{ y = com.microsoft.{} }}"
    settings = 'k = 2, activation_type = "swiglu", swiglu_fusion = 1, normalize_routing_weights = 1'
    exact = {"a": RANDOM.normal(0, 0.2, (2, 64, 32)), "b": RANDOM.normal(0, 0.2, (2, 32, 32))}
    stored = {}
    for name, values in exact.items():
        blocks = values.reshape(*values.shape[:2], -1, block_size or 32)
        scales = np.abs(blocks).max(axis=-1, keepdims=True) / 7
        codes = np.uint8(np.rint(blocks / scales) + 8).reshape(values.shape)
        stored |= {name: codes[..., ::2] | codes[..., 1::2] << 4, f"{name}s": np.float32(scales.squeeze())}
    exact = {name: np.float32(values) for name, values in exact.items()}
    reference = write(tmp_path / "f.onnx", graph.format(f'MoE<{settings}>(x, p, a, "", b)'), **exact)
    settings += f", block_size = {block_size}" * bool(block_size)
    candidate = write(
        tmp_path / "q.onnx", graph.format(f'QMoE<{settings}>(x, p, a, as, "", b, bs)'), **stored
    )
    feed = {name: RANDOM.standard_normal((24, size), np.float32) for name, size in (("x", 32), ("p", 2))}
    row = tracediff.compare(reference, candidate, feed).rows[0]
    assert (row.tensor, row.cause, "explains 100%" in row.evidence) == ("y", "weights", True)


@pytest.mark.parametrize(
    ("nodes", "dtype"),
    [
        ("d = qonnx.custom_op.general.Quant<signed = 0>(x, s, zero, bits)", "uint3"),
        ("d = qonnx.custom_op.general.IntQuant(x, s, zero, bits)", "int3"),
        ("d = qonnx.custom_op.general.BipolarQuant(x, s)", None),
        ("q = trt.TRT_FP8QuantizeLinear(x, s) d = trt.TRT_FP8DequantizeLinear(q, s)", "float8_e4m3fn"),
        ("q = com.microsoft.QuantizeWithOrder(x, s) d = com.microsoft.DequantizeWithOrder(q, s)", "int8"),
        ("d = com.microsoft.QOrderedGelu(x, s, s)", None),
    ],
)
def test_a_model_that_the_cpu_cannot_run_is_still_known_to_be_quantized(nodes, dtype, cli, tmp_path):
    graph = f"g (float[1,4] x) => (float[1,4] y) {{ r = Relu(x) {nodes.replace('(x', '(r')} y = Neg(d) }}"
    path = write(tmp_path / "q.onnx", graph, s=np.float32(0), zero=np.float32(0), bits=np.float32(3))
    quantization = QuantizedGraph(load_model(path))
    params = quantization.output_params(quantization.topology.nodes[0])
    assert (params and params.dtype) == dtype
    assert quantization.topology.is_quantized
    cli("check", path, "--json", tmp_path / "check.json")
    codes = {finding["code"] for finding in json.loads((tmp_path / "check.json").read_text())["findings"]}
    assert ("invalid-scale" in codes) == (dtype is not None)


def test_qonnx_weights_with_a_scale_per_channel_are_read(tmp_path):
    graph = MATMUL.replace(
        "y = MatMul(x, w)", "d = qonnx.custom_op.general.Quant(w, s, z, n) y = MatMul(x, d)"
    )
    scales = np.abs(W).max(axis=0, keepdims=True) / 7
    path = write(tmp_path / "q.onnx", graph, w=W, s=scales, z=np.float32(0), n=np.float32(4))
    np.testing.assert_allclose(read_stored(path)[0], np.rint(W / scales) * scales, rtol=1e-6)


def test_a_qgemm_may_have_six_inputs(cli, tmp_path):
    nodes = "q = QuantizeLinear(x, s, z) y = com.microsoft.QGemm(q, s, z, w, step, zero)"
    stored = {"s": np.float32(1 / 255), "z": np.uint8(0), "step": np.float32(2), "zero": np.int8(0)}
    codes = np.int8(np.rint(W / 2))
    candidate = write(tmp_path / "q.onnx", MATMUL.replace("y = MatMul(x, w)", nodes), w=codes, **stored)
    reference = write(tmp_path / "f.onnx", MATMUL.replace("MatMul", "Gemm"), w=W)
    assert leader(tracediff.compare(reference, candidate, NOISE))[1:] == (
        "y",
        "weights",
    )
    assert cli("check", candidate).status == 0


def test_four_bit_activations_run_before_opset_21(tmp_path):
    graph = "g (float[40,40] x) => (float[40,48] y) { a = MatMul(x, w) y = Sigmoid(a) }"
    reference = onnx.load(write(tmp_path / "f.onnx", graph, w=W))
    del reference.opset_import[1:]
    reference.opset_import[0].version = 17
    onnx.save(reference, tmp_path / "f.onnx")
    options = {"activation_type": QuantType.QUInt4, "weight_type": QuantType.QInt4, "reduce_range": False}
    options["extra_options"] = {"UseQDQContribOps": True}
    candidate = quantized(tmp_path / "f.onnx", tmp_path / "q.onnx", [EYE], **options)
    assert load_model(candidate).opset == 17
    assert leader(tracediff.compare(reference, candidate, EYE))[1:] == ("a", "coarse")


def test_a_model_saved_with_channels_last_kernels_gets_the_same_culprit(tmp_path):
    candidate = save_optimized(CLASSIFIER / "int8_broken.onnx", tmp_path / "q.onnx")
    assert "channels_last" in {
        item.name for node in onnx.load(candidate).graph.node for item in node.attribute
    }
    report = tracediff.compare(CLASSIFIER / "float.onnx", candidate, feeds(CLASSIFIER, 1))
    assert leader(report) == ("localized", "/block3/depthwise/act/Clip_output_0", "clipping")


def test_a_scale_per_channel_is_not_advised_where_conv_integer_would_ignore_it(tmp_path):
    graph = "g (float[1,40,5,8] x) => (float[1,48,5,8] y) { y = Conv(x, w) }"
    w = np.sign(W.T)[..., None, None] * np.float32([300] + [1] * 47).reshape(-1, 1, 1, 1)
    quantize_dynamic(
        reference := write(tmp_path / "f.onnx", graph, w=w),
        tmp_path / "q.onnx",
        per_channel=True,
        weight_type=QuantType.QUInt8,
    )
    report = tracediff.compare(reference, tmp_path / "q.onnx", {"x": NOISE["x"].reshape(1, 40, 5, 8)})
    assert leader(report) == ("localized", "y", "weights")
    assert [remedy.action for remedy in report.remedies] == ["Keep the node y in float"]
