"""Causes that are found by experiment: a change to the float layer, or to the places of its values."""

import numpy as np
import onnx
import pytest
from graph_pairs import W, X, compare_graphs, write_pair
from quantizing import quantized
from support import leader, leading_case, write_model

import tracediff
from scripts.vendor_dumps import layers_of

_RANDOM = np.random.default_rng(1)
IMAGE = {"x": np.float32(_RANDOM.standard_normal((1, 6, 10, 10)))}
KERNELS = {name: np.float32(_RANDOM.standard_normal((6, 6, 3, 3)) / 5) for name in "jkl"}
CONV, SAME = "Conv<pads = [1, 1, 1, 1]>", "kernel_shape = [3, 3], pads = [1, 1, 1, 1]"
NUMBERS = {"zero": 0, "six": 6, "twice": [1, 1, 2, 2], "ones": np.ones(6), "zeros": np.zeros(6)}


def write_images(path, step, **weights):
    graph = f"g (float[1,6,10,10] x) => (float[?,?,?,?] y) {{ a = {CONV}(x, j) {step} y = {CONV}(b, l) }}"
    stored = KERNELS | {name: np.float32(value) for name, value in NUMBERS.items()} | weights
    return write_model(path, graph, 17, **{name: v for name, v in stored.items() if name in graph})


def dump_layers(tmp_path, reference, candidate, feed=IMAGE):
    """The values of an int8 run, of the layers a, b and y."""
    model = onnx.load(quantized(candidate, tmp_path / "int8.onnx", [feed]))
    return {layer.name: layer.real for layer in layers_of(reference, model, feed) if layer.name in "aby"}


def compare_dump(tmp_path, reference, values, feed=IMAGE):
    np.savez(tmp_path / "dump.npz", **values)
    return tracediff.compare(reference, tmp_path / "dump.npz", [feed])


@pytest.mark.parametrize("form", ["model", "dump"])
@pytest.mark.parametrize(
    ("before", "after", "subject"),
    [
        (f"b = MaxPool<{SAME}>(a)", f"b = AveragePool<{SAME}>(a)", "MaxPool"),
        (
            "b = AveragePool<kernel_shape = [5, 5], pads = [2, 2, 2, 2]>(a)",
            "b = AveragePool<kernel_shape = [5, 5], pads = [2, 2, 2, 2], count_include_pad = 1>(a)",
            "AveragePool's count_include_pad",
        ),
        (
            "b = ConvTranspose<dilations = [2, 2], pads = [2, 2, 2, 2]>(a, k)",
            "b = ConvTranspose<pads = [1, 1, 1, 1]>(a, k)",
            "ConvTranspose's dilations",
        ),
        (
            "b = Conv<dilations = [3, 3], pads = [6, 6, 0, 0]>(a, k)",
            "b = Conv<pads = [2, 2, 0, 0]>(a, k)",
            "Conv's dilations",
        ),
        (f"b = {CONV}(a, k)", "b = Conv<pads = [0, 0, 2, 2]>(a, k)", "Conv's pads"),
        (
            'b = Resize<mode = "linear">(a, , twice)',
            'b = Resize<mode = "linear", coordinate_transformation_mode = "asymmetric">(a, , twice)',
            "Resize's coordinate_transformation_mode",
        ),
        (
            "b = InstanceNormalization<epsilon = 2.0>(a, ones, zeros)",
            "b = InstanceNormalization(a, ones, zeros)",
            "InstanceNormalization's epsilon",
        ),
        ("b = LeakyRelu<alpha = 0.4>(a)", "b = LeakyRelu<alpha = 0.15>(a)", "LeakyRelu's alpha"),
        ("s = Sigmoid(a) b = Mul(a, s)", "b = Tanh(a)", "Sigmoid, Mul"),
    ],
)
def test_a_change_is_named_in_a_model_and_in_a_dump(tmp_path, before, after, subject, form):
    reference, candidate = write_images(tmp_path / "f.onnx", before), write_images(tmp_path / "c.onnx", after)
    if form == "model":
        report = tracediff.compare(reference, candidate, [IMAGE])
    else:
        report = compare_dump(tmp_path, reference, dump_layers(tmp_path, reference, candidate))
    assert leader(report) == ("localized", "b", "operator")
    assert leading_case(report)[1].startswith(subject)


def test_a_relu6_whose_limit_is_lost_in_int8_is_not_called_missing(tmp_path):
    reference = write_images(tmp_path / "f.onnx", "b = Clip(a, zero, six)", j=KERNELS["j"] * 5)
    candidate = write_images(tmp_path / "c.onnx", "b = Relu(a)", j=KERNELS["j"] * 5)
    report = tracediff.compare(reference, quantized(candidate, tmp_path / "q.onnx", [IMAGE]), [IMAGE])
    assert "computes Relu where the reference has ReLU6" in report.rows[0].evidence


def test_a_spelled_out_norm_that_was_fused_with_the_default_epsilon(tmp_path):
    spelled = "p = Mul(x, x) m = ReduceMean(p, last) e = Add(m, eps) r = Sqrt(e) d = Div(x, r) y = Mul(d, g)"
    numbers = {"last": np.int64([-1]), "eps": np.float32(0.01), "g": W["u"][0]}
    quiet = [{"x": feed["x"] / 20} for feed in X]
    report = compare_graphs(tmp_path, spelled, "y = SimplifiedLayerNormalization(x, g)", quiet, **numbers)
    assert "epsilon is 0.01 in the reference and 1e-05 in the candidate" in report.rows[0].evidence


def test_a_replaced_activation_is_paired_with_the_one_that_it_replaces(tmp_path):
    reference = write_images(tmp_path / "f.onnx", "b = Relu(a)")
    candidate = write_images(tmp_path / "c.onnx", "other = Elu(a) b = Identity(other)")
    model = onnx.load(candidate)
    del model.graph.node[2]
    model.graph.node[2].input[0] = "other"
    onnx.save(model, candidate)
    report = tracediff.compare(reference, candidate, [IMAGE])
    assert (leader(report), leading_case(report)[1]) == (("localized", "b", "operator"), "Relu")


@pytest.mark.parametrize(
    ("change", "detail"),
    [(lambda k: k[..., ::-1, ::-1], "order"), (lambda k: k + np.abs(k).max() / 7, "zero points")],
)
def test_misread_weights_are_named_in_a_dump(tmp_path, change, detail):
    reference = write_images(tmp_path / "f.onnx", step := f"b = {CONV}(a, k)")
    candidate = write_images(tmp_path / "c.onnx", step, k=change(KERNELS["k"]))
    report = compare_dump(tmp_path, reference, dump_layers(tmp_path, reference, candidate))
    assert leading_case(report) == ("weights", detail)


def test_a_change_is_found_behind_layers_whose_weights_are_rounded(tmp_path):
    chain = f"c = {CONV}(a, k) d = {CONV}(c, l) b = Conv<{{}}>(d, k)"
    reference = write_images(tmp_path / "f.onnx", chain.format("dilations = [2, 2], pads = [2, 2, 2, 2]"))
    rounded = {name: np.rint(kernel * 25) / 25 for name, kernel in KERNELS.items()}
    candidate = write_images(tmp_path / "c.onnx", chain.format("pads = [1, 1, 1, 1]"), **rounded)
    layers = layers_of(reference, onnx.load(quantized(candidate, tmp_path / "q.onnx", [IMAGE])), IMAGE)
    report = compare_dump(tmp_path, reference, {layer.name: layer.real for layer in layers})
    assert leading_case(report) == ("operator", "Conv's dilations")


def test_values_that_jump_to_the_top_of_their_range_did_not_wrap_around(tmp_path):
    graph = "g (float[1,1024] x) => (float[1,1024] y) {{ a = Softmax<axis = {}>(x) y = Neg(a) }}"
    reference, candidate = (write_model(tmp_path / f"{axis}.onnx", graph.format(axis)) for axis in (1, 0))
    samples = [{"x": X[0]["x"].reshape(1, -1)}]
    report = tracediff.compare(reference, quantized(candidate, tmp_path / "q.onnx", samples), samples)
    assert leading_case(report) == ("operator", "Softmax's axis")


def test_where_no_change_fits_nothing_is_guessed(tmp_path):
    reference = write_images(tmp_path / "f.onnx", "b = Tanh(a)")
    candidate = write_images(tmp_path / "c.onnx", "b = Sin(a)")
    report = compare_dump(tmp_path, reference, dump_layers(tmp_path, reference, candidate))
    assert (leader(report)[1:], "Ruled out" in report.rows[0].evidence) == (("b", "unexplained"), True)


def misplace(values, order, axis, size):
    padding = [(0, size - values.shape[axis] if a == axis else 0) for a in range(values.ndim)]
    return (
        np.pad(values, padding, constant_values=1)
        .transpose(order)
        .ravel()[: values.size]
        .reshape(values.shape)
    )


@pytest.mark.parametrize(
    ("store", "detail", "words"),
    [
        (lambda y: misplace(y, (0, 1, 2, 3), 3, 32), "stride", "10 values are padded, and stored 32 apart"),
        (lambda y: misplace(y.reshape(6, 100), (0, 1), 1, 128).reshape(y.shape), "stride", "planes of 100"),
        (lambda y: misplace(y, (0, 2, 3, 1), 1, 8), "packed", "NC8HW8"),
        (lambda y: np.resize(np.float16(y).ravel().view(np.float32), y.shape), "type", "written as float16"),
    ],
)
def test_misplaced_values_are_put_back(tmp_path, store, detail, words):
    reference = write_images(tmp_path / "f.onnx", "b = Tanh(a)")
    values = dump_layers(tmp_path, reference, reference)
    report = compare_dump(tmp_path, reference, values | {"y": store(values["y"])})
    assert (leading_case(report), words in report.rows[0].evidence) == (("layout", detail), True)


@pytest.mark.parametrize("width", [16, 8])
def test_swapped_outputs_are_named(tmp_path, width):
    body = "a = MatMul(x, u) p = MatMul(a, v) q = MatMul(x, part) {} = Tanh(p) {} = Neg(q)"
    bodies = body.format("y", "z"), body.format("z", "y")
    models = write_pair(tmp_path, "float[?,?] y, float[?,?] z", *bodies, part=W["w"][:, :width])
    report = tracediff.compare(*models, X)
    assert ("outputs y and z are swapped" in report.verdict.summary, report.remedies) == (True, [])


def test_swapped_outputs_are_named_in_a_dump(tmp_path):
    body = "a = MatMul(x, u) y = MatMul(a, v) z = MatMul(a, w)"
    reference, a = write_pair(tmp_path, "float[?,?] y, float[?,?] z", body, body)[0], X[0]["x"] @ W["u"]
    report = compare_dump(tmp_path, reference, {"a": a, "y": a @ W["w"], "z": a @ W["v"]}, X[0])
    assert "outputs y and z are swapped" in report.verdict.summary


@pytest.mark.parametrize("holds_input", [True, False])
def test_ids_that_are_read_in_another_width_are_the_inputs_fault(tmp_path, random, holds_input):
    graph = "g (int64[1,32] ids) => (float[1,32,16] y) { a = Gather(u, ids) b = MatMul(a, v) y = Tanh(b) }"
    reference, ids = write_model(tmp_path / "f.onnx", graph, **W), random.integers(1, 16, (1, 32))
    misread = ids.view(np.int32)[:, :32]
    a = W["u"][misread]
    values = {"a": a, "b": a @ W["v"], "y": np.tanh(a @ W["v"])} | ({"ids": misread} if holds_input else {})
    verdict = compare_dump(tmp_path, reference, values, {"ids": ids}).verdict
    assert (verdict.status, "int64, but read as int32" in verdict.summary) == ("input", True)


def test_a_mask_that_is_read_as_a_length(tmp_path):
    graph = (
        "g (float[64,16] x, float[1,64] mask) => (float[1,16] y) {{ a = MatMul(x, u) {} y = MatMul(b, v) }}"
    )
    counted = "n = ReduceSum(mask) first = Less(places, n) m = Cast<to = 1>(first) b = MatMul(m, a)"
    places = np.float32([np.arange(64)])
    reference = write_model(tmp_path / "f.onnx", graph.format("b = MatMul(mask, a)"), **W)
    candidate = write_model(tmp_path / "c.onnx", graph.format(counted), places=places, **W)
    report = tracediff.compare(reference, candidate, [X[0] | {"mask": np.float32(places > 20)}])
    assert leading_case(report) == ("operator", "mask")


def test_a_gain_that_one_branch_does_not_undo(tmp_path, random):
    gain, body = (
        np.float32(random.uniform(0.3, 3, 16)),
        "a = MatMul(x, {}) r = Relu(a) b = MatMul(r, {}) y = Add(b, r)",
    )
    weights = {"gained": W["u"] * gain, "after": W["v"] / gain[:, None]}
    report = compare_graphs(tmp_path, body.format("u", "v"), body.format("gained", "after"), **weights)
    assert leading_case(report) == ("gain", "partly undone")
    assert "b does, but the skip connection into y does not" in report.verdict.summary
    assert report.layers.set_index("tensor").cause["b"] == "gain"


@pytest.mark.parametrize("step", ["Add(x, {})", "MatMul(long, {})"])
def test_a_table_whose_angles_were_rounded(tmp_path, step):
    angles = np.arange(64)[:, None] * np.linspace(20.3, 49.1, 16)
    tables = {"exact": np.float32(np.cos(angles)), "half": np.float32(np.cos(np.float64(np.float16(angles))))}
    body = f"t = Transpose(x) long = MatMul(x, t) a = {step} y = MatMul(a, u)"
    report = compare_graphs(tmp_path, body.format("exact"), body.format("half"), **tables)
    assert leading_case(report) == ("weights", "drift")


@pytest.mark.parametrize("stored", [-1, 2, "lost"])
def test_wrong_zero_points_are_told_from_lost_precision(tmp_path, random, stored):
    scale, zero = np.float32(np.abs(W["u"]).max(0) / 7), np.int8(random.integers(-5, 5, 16))
    codes = np.int8(np.rint(W["u"] / scale) + zero)
    candidate = "k = DequantizeLinear<axis = 1>(codes, scale, zero) y = MatMul(x, k)"
    zero = 0 * zero if stored == "lost" else zero + np.int8(stored)
    report = compare_graphs(tmp_path, "y = MatMul(x, u)", candidate, codes=codes, scale=scale, zero=zero)
    assert leading_case(report) == ("weights", "zero points")


def test_culprits_are_told_what_they_share(tmp_path):
    steps = "c = {0}(a, k) d = Tanh(c) e = {0}(d, j) b = Tanh(e)"
    reference = write_images(
        tmp_path / "f.onnx", steps.format("Conv<dilations = [2, 2], pads = [2, 2, 2, 2]>")
    )
    report = tracediff.compare(reference, write_images(tmp_path / "c.onnx", steps.format(CONV)), [IMAGE])
    assert (set(report.verdict.culprits), "Only these 2 layers" in report.rows[0].evidence) == (
        {"c", "e"},
        True,
    )


@pytest.mark.parametrize(("bits", "cause"), [(3, "weights"), (12, "coarse")])
def test_weights_are_told_from_the_step_by_what_each_costs_the_outputs(tmp_path, random, bits, cause):
    """The mean over many rows evens out the step's error, but not that of the weights."""
    step = np.abs(W["u"]).max() / 2**bits
    report = compare_graphs(
        tmp_path,
        "a = MatMul(x, u) y = MatMul(mean, a)",
        "t = MatMul(x, few) q = QuantizeLinear(t, s, z) a = DequantizeLinear(q, s, z) y = MatMul(mean, a)",
        [{"x": feed["x"] + 1} for feed in X],
        few=np.float32(np.rint(W["u"] / step) * step),
        mean=np.float32(np.ones((4, 64)) / 64),
        s=np.float32(0.6 if bits == 3 else 3),
        z=np.uint8(128),
    )
    assert leader(report) == ("localized", "a", cause)


@pytest.mark.parametrize("result", [lambda mask: 1 + 0 * mask, lambda mask: 1 / (1 + np.exp(mask - 1))])
def test_no_formula_is_guessed_from_the_two_values_of_a_mask(tmp_path, result):
    graph = "g (float[64,16] x) => (float[64,16] y) { a = Sub(one, x) y = MatMul(a, u) }"
    reference, mask = (
        write_model(tmp_path / "f.onnx", graph, one=np.float32(1), **W),
        np.float32(X[0]["x"] > 0),
    )
    values = {"x": mask, "a": result(mask), "y": result(mask) @ W["u"]}
    report = compare_dump(tmp_path, reference, values, {"x": mask})
    assert report.rows[0].tensor == "a"
    assert leading_case(report)[0] != "operator" or leading_case(report)[1] == "mask"


@pytest.mark.parametrize(
    ("before", "after", "holds_input", "status"),
    [
        (3, 1, False, "inconclusive"),
        (0.4, 1, False, "inconclusive"),
        (3, 1, True, "localized"),
        (1, 3, False, "localized"),
    ],
)
def test_a_factor_on_an_unseen_input_is_not_blamed_on_the_first_layer(
    tmp_path, before, after, holds_input, status
):
    graph = "g (float[64,16] x) => (float[64,16] y) { g = Gemm(x, u, c) a = Relu(g) b = MatMul(a, v) y = MatMul(b, w) }"
    reference, x = write_model(tmp_path / "f.onnx", graph, c=2 * W["w"][0], **W), X[0]["x"]
    a = after * np.maximum(before * x @ W["u"] + 2 * W["w"][0], 0)
    values = {"a": a, "b": a @ W["v"], "y": a @ W["v"] @ W["w"]} | ({"x": x} if holds_input else {})
    verdict = compare_dump(tmp_path, reference, values, X[0]).verdict
    assert (verdict.status, f"x were {before} times" in verdict.summary) == (status, status == "inconclusive")
