"""The hazards are made by onnxruntime's own quantizer, in both of its forms."""

import json
import tracemalloc
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import CLASSIFIER, SEGMENTER, VENDOR_SAMPLES, feeds, needs_vendor_samples, write_model

from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic, quantize_static  # isort: skip

both_forms = pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])


@pytest.fixture
def check(cli, tmp_path):
    def run(path, *flags):
        result = cli("check", path, "--json", tmp_path / "found.json", *flags)
        result.findings = json.loads((tmp_path / "found.json").read_text())["findings"]
        result.codes = {found["code"] for found in result.findings}
        return result

    return run


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def quantized(source, folder, samples, form=QuantFormat.QDQ, **options):
    remaining = iter(samples)
    options = {"activation_type": QuantType.QUInt8, "per_channel": True, "reduce_range": True} | options
    reader = SimpleNamespace(get_next=lambda: next(remaining, None))
    quantize_static(onnx.load(source), folder / "quantized.onnx", reader, quant_format=form, **options)
    return folder / "quantized.onnx"


@pytest.mark.parametrize("folder", [CLASSIFIER, SEGMENTER])
@pytest.mark.parametrize("name", ["float.onnx", "int8.onnx"])
def test_healthy_models_have_no_findings(check, folder, name):
    result = check(folder / name)
    assert (result.status, result.findings) == (0, [])


@both_forms
def test_default_quantizer_settings_are_warned_about_once_for_each_hazard(check, tmp_path, form):
    source, samples = CLASSIFIER / "float.onnx", feeds(CLASSIFIER, 2)
    assert check(quantized(source, tmp_path, samples, form)).findings == []
    result = check(quantized(source, tmp_path, samples, form, per_channel=False, reduce_range=False))
    assert (result.status, result.codes) == (0, {"depthwise-one-scale", "x86-saturation"})
    assert all(("depthwise" in f["node"]) == ("depthwise" in f["code"]) for f in result.findings)
    assert set(result.findings[0]) == {"code", "severity", "node", "tensor", "message"}
    assert result.prose.count("reduce_range=True") == 1


@pytest.mark.parametrize(
    ("weights", "codes"), [(QuantType.QInt8, {"x86-saturation"}), (QuantType.QUInt8, set())]
)
def test_dynamic_quantization_saturates_with_signed_weights_only(check, tmp_path, weights, codes):
    graph = "g (float[1,64] x) => (float[1,8] y) { [m] y = MatMul(x, w) }"
    source = write_model(tmp_path / "float.onnx", graph, w=normal(64, 8))
    quantize_dynamic(source, tmp_path / "dynamic.onnx", weight_type=weights)
    assert check(tmp_path / "dynamic.onnx").codes == codes


@both_forms
def test_a_batch_norm_is_unfolded_only_where_it_could_be_folded(check, tmp_path, form):
    graph = """g (float[1,2,4,4] x) => (float[1,2,4,4] y) {
        [conv] c = Conv(x, w)  [foldable] n = BatchNormalization(c, v, v, v, v)
        [gate] s = Sigmoid(n)  [alone] y = BatchNormalization(s, v, v, v, v) }"""
    source = write_model(tmp_path / "float.onnx", graph, w=normal(2, 2, 1, 1), v=np.ones(2, np.float32))
    for model in (source, quantized(source, tmp_path, [{"x": normal(1, 2, 4, 4)}], form)):
        assert [(f["code"], f["node"]) for f in check(model).findings] == [("unfolded-batchnorm", "foldable")]


@both_forms
def test_a_bias_pinned_at_the_limit_of_int32_is_found(check, tmp_path, form):
    path = quantized(CLASSIFIER / "float.onnx", tmp_path, feeds(CLASSIFIER, 1), form)
    model = onnx.load(path)
    conv = next(node for node in model.graph.node if node.op_type.endswith("Conv"))
    name = next((n.input[0] for n in model.graph.node if n.output[0] == conv.input[-1]), conv.input[-1])
    bias = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    bias.CopyFrom(numpy_helper.from_array(np.int32([-(2**31), *numpy_helper.to_array(bias)[1:]]), name))
    onnx.save(model, path)
    assert [(f["code"], f["node"]) for f in check(path).findings] == [("bias-limit", conv.name)]


@both_forms
@pytest.mark.parametrize(("fill", "codes"), [(-1e4, {"mask-scale"}), (-3e38, {"mask-scale"}), (-10, set())])
def test_a_mask_that_stretches_a_scale_is_found(check, tmp_path, form, fill, codes):
    graph = """g (float[4,8] x, float[4,8] mask) => (float[4,8] y) {
        [scores] s = MatMul(x, w)  [masking] m = Add(s, mask)  [softmax] y = Softmax(m) }"""
    source = write_model(tmp_path / "float.onnx", graph, w=normal(8, 8))
    sample = {"x": normal(4, 8), "mask": np.triu(np.full((4, 8), fill, np.float32), 1)}
    assert check(quantized(source, tmp_path, [sample], form)).codes == codes


@both_forms
@pytest.mark.parametrize(("size", "codes"), [(300, {"concat-ranges"}), (0.5, set())])
def test_scores_beside_boxes_are_found(check, tmp_path, form, size, codes):
    graph = """g (float[4,8] x) => (float[4,16] y) {
        [b] boxes = MatMul(x, w)  [s] scores = Sigmoid(x)  [join] y = Concat<axis = 1>(boxes, scores) }"""
    source = write_model(tmp_path / "float.onnx", graph, w=normal(8, 8) * np.float32(size))
    assert check(quantized(source, tmp_path, [{"x": normal(4, 8)}], form)).codes == codes


def test_a_relu_dropped_before_a_symmetric_range_is_found(check, tmp_path):
    graph = """g (float[1,2,4,4] x) => (float[1,2,4,4] y) {
        [first] c = Conv(x, w)  [act] relu_1 = Relu(c)  [second] y = Conv(relu_1, w) }"""
    source = write_model(tmp_path / "float.onnx", graph, w=normal(2, 2, 1, 1))
    path = quantized(source, tmp_path, [{"x": normal(1, 2, 4, 4)}])
    assert check(path).findings == []
    model = onnx.load(path)
    zero_point = next(tensor for tensor in model.graph.initializer if tensor.name == "relu_1_zero_point")
    zero_point.CopyFrom(numpy_helper.from_array(np.uint8(128), zero_point.name))
    onnx.save(model, path)
    assert [(f["code"], f["node"]) for f in check(path).findings] == [("dropped-relu", "first")]


def test_an_infinite_scale_is_an_error(check, tmp_path):
    graph = (
        "g (float[4] x) => (float[4] y) { e = Exp(x)  q = QuantizeLinear(e, s)  y = DequantizeLinear(q, s) }"
    )
    result = check(write_model(tmp_path / "model.onnx", graph, s=np.float32(np.inf)))
    assert (result.status, result.codes) == (1, {"invalid-scale"})


def test_external_weights_are_read_one_at_a_time(check, tmp_path):
    steps = "".join(
        f"w{n} = DequantizeLinear(c{n}, s)  q{n} = QuantizeLinear(t{n}, s)  d{n} = DequantizeLinear(q{n}, s) "
        f"t{n + 1} = MatMul(d{n}, w{n}) "
        for n in range(32)
    )
    weights = {f"c{n}": np.full((512, 1024), 100, np.int8) for n in range(32)}
    graph = f"g (float[1,512] t0) => (float[1,512] t32) {{ {steps} }}"
    path = write_model(tmp_path / "large.onnx", graph, s=np.float32(1), **weights)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights")
    check(path)  # so that imports are not counted
    tracemalloc.start()
    result = check(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(result.findings) == 32
    assert peak < (tmp_path / "weights").stat().st_size / 3


NORM = """g (float[1,8] x) => (float[1,8] y) {
    [square] s = Mul(x, x)  [mean] m = ReduceMean(s)  [guard] v = Add(m, epsilon)  r = Sqrt(v)  y = Div(x, r) }"""


def test_fp16_names_where_an_overflow_starts_and_the_constant_that_vanishes(check, tmp_path):
    model = write_model(tmp_path / "norm.onnx", NORM, epsilon=np.float32(1e-12))
    np.save(tmp_path / "x.npy", np.float32([[300, 1, 2, 3, 4, 5, 6, 7]]))
    result = check(model, "--for", "fp16", "-i", tmp_path / "x.npy")
    assert result.status == 1
    assert [(f["code"], f["severity"], f["node"], f["tensor"]) for f in result.findings] == [
        ("fp16-overflow", "error", "square", "s"),
        ("fp16-underflow", "warning", "guard", "epsilon"),
    ]


def test_fp16_finds_a_tensor_of_a_float16_model_that_is_all_infinite(check, tmp_path):
    model = write_model(tmp_path / "half.onnx", "g (float16[2] x) => (float16[2] y) { y = Mul(x, x) }")
    np.save(tmp_path / "x.npy", np.float16([300, 400]))
    assert check(model, "--for", "fp16", "-i", tmp_path / "x.npy").codes == {"fp16-overflow"}


@pytest.mark.parametrize(("first", "rest", "codes"), [(900, 1, {"fp16-squares"}), (900, 890, set())])
def test_fp16_finds_the_squares_inside_a_norm(check, tmp_path, first, rest, codes):
    graph = "g (float[1,4] x) => (float[1,4] y) { y = LayerNormalization(x, gain) }"
    model = write_model(tmp_path / "norm.onnx", graph, gain=np.ones(4, "f"))
    np.save(tmp_path / "x.npy", np.float32([[first, rest, rest, rest]]))
    assert check(model, "--for", "fp16", "-i", tmp_path / "x.npy").codes == codes


def test_fp16_without_inputs_says_what_it_did_not_check(check):
    assert check(CLASSIFIER / "float.onnx", "--for", "fp16").codes == {"not-checked"}


def test_fp16_passes_a_healthy_model(check):
    images = ["-i", sorted((SEGMENTER / "images").iterdir())[0], "--preprocess", "imagenet"]
    assert check(SEGMENTER / "float.onnx", "--for", "fp16", *images).findings == []


def test_fp16_reports_a_mask_once_and_as_a_warning(check, tmp_path):
    graph = "g (float[2,2] x) => (float[2,2] y) { m = Add(x, mask)  t = Transpose(m)  y = Softmax(t) }"
    model = write_model(tmp_path / "mask.onnx", graph, mask=np.float32([[0, -3e38], [0, 0]]))
    result = check(model, "--for", "fp16", "--random", "1")
    assert (result.status, [f["code"] for f in result.findings]) == (0, ["fp16-mask"])


def test_a_node_without_its_inputs_is_refused(cli, tmp_path):
    model = write_model(tmp_path / "model.onnx", "g (float[1,2,4,4] x) => (float[1,2,4,4] y) { y = Conv(x) }")
    assert cli("check", model).status == 2


@needs_vendor_samples
def test_real_toolchain_output_shows_its_known_hazards(check):
    saturating = check(VENDOR_SAMPLES / "mobilenet/ort_u8s8.onnx")
    assert (saturating.codes, saturating.findings[0]["node"]) == ({"x86-saturation"}, "Conv@0")
    assert check(VENDOR_SAMPLES / "mobilenet/float.onnx").codes == {"unfolded-batchnorm"}
    assert check(VENDOR_SAMPLES / "mobilenet/float_folded.onnx").findings == []


def test_a_fix_neuron_model_is_read_as_quantized(check, tmp_path):
    node = 'com.vai.quantize.FixNeuron<bit_width = "8", pos = "{}">'
    body = (
        f"a = {node.format(7)}(x) b = {node.format(0)}(x) c = Concat<axis = 1>(a, b) y = {node.format(0)}(c)"
    )
    result = check(write_model(tmp_path / "m.onnx", f"g (float[1,4] x) => (float[1,8] y) {{ {body} }}"))
    assert (result.codes, "float model" in result.prose) == ({"concat-ranges"}, False)


def test_a_runtime_that_the_fp16_check_cannot_use_is_warned_of(check):
    result = check(CLASSIFIER / "float.onnx", "--for", "fp16", "--random", 1, "--runtime", "openvino")
    assert (result.status, "(unused-option)" in result.err) == (0, True)
