"""TFLite files in the real LiteRT: tracing, feeding, the float twin, and what is refused."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from support import VENDOR_SAMPLES, leader, naive_snr, needs_vendor_samples, warning_codes, write_model

import tracediff

pytest.importorskip("ai_edge_litert")
from tflite_models import (
    Builder,
    calibrate,
    make_weights,
    options,
    run_plain,
    write_onnx,
    write_tflite,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*experimental_preserve_all_tensors")
INPUT = "serving_default_x:0"
REAL = VENDOR_SAMPLES / "toolchains"


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    folder, weights = tmp_path_factory.mktemp("tflite"), make_weights()
    random = np.random.default_rng(1)
    nhwc = np.float32(random.normal(size=(4, 1, 12, 10, 3)) + random.normal(size=(4, 1, 1, 1, 3)))
    nchw = nhwc.transpose(0, 1, 4, 2, 3)
    np.save(folder / "nchw.npy", nchw[:, 0])
    twin = write_tflite(folder / "float.tflite", weights)
    ranges = calibrate(twin, nhwc)
    return SimpleNamespace(
        weights=weights,
        ranges=ranges,
        nhwc=nhwc,
        nchw=nchw,
        stack=folder / "nchw.npy",
        onnx=write_onnx(folder / "float.onnx", weights),
        twin=twin,
        int8=write_tflite(folder / "int8.tflite", weights, ranges),
    )


def plain_snr(reference, candidate, samples):
    runs = [[run_plain(path, x).popitem()[1] for x in samples] for path in (reference, candidate)]
    return naive_snr(*runs)


def test_a_dump_holds_the_interpreters_tensors_with_their_scales_and_graph(net, tmp_path):
    trace = tracediff.dump(net.int8, net.stack, tmp_path / "trace")
    expected = run_plain(net.int8, net.nhwc[2], experimental_preserve_all_tensors=True)
    assert trace.names == [f"{INPUT}_real", *net.ranges]
    for name in net.ranges:
        assert trace.read(name, 2).dtype == np.int8
        np.testing.assert_allclose(trace.real(name, trace.read(name, 2)), expected[name], rtol=1e-6)
    ops = " ".join(node.op for node in trace.info.topology.nodes)
    assert ops == "QuantizeLinear Conv Conv Conv Add ReduceMean Gemm"
    assert trace.info.topology.channel_axis("stem") == -1
    assert trace.info.observer_snr_db > 100 and not trace.info.warnings


def test_a_dump_in_chunks_is_the_same(net, tmp_path):
    whole = tracediff.dump(net.int8, net.stack, tmp_path / "whole")
    chunked = tracediff.dump(
        net.int8, net.stack, tmp_path / "chunked", options=tracediff.RunOptions(max_memory=10_000)
    )
    assert all(np.array_equal(whole.read(name, 1), chunked.read(name, 1)) for name in whole.names)


def test_a_traced_run_that_differs_from_the_plain_one_is_reported(net, monkeypatch, tmp_path):
    from tracediff.backends.tflite.flatbuffer import Flatbuffer

    other = write_tflite(tmp_path / "other.tflite", net.weights | {"b4": 0 * net.weights["b4"]}, net.ranges)
    expose, changed = Flatbuffer.with_outputs, Flatbuffer(other)
    monkeypatch.setattr(
        Flatbuffer,
        "with_outputs",
        lambda file, names: expose(changed if file.path == net.int8 else file, names),
    )
    report = tracediff.compare(net.twin, net.int8, net.stack, fast=True)
    assert "observer-effect" in warning_codes(report)
    assert report.outputs[0].snr_db == pytest.approx(plain_snr(net.twin, net.int8, net.nhwc), abs=0.01)
    assert report.run["candidate"]["observer_snr_db"] == pytest.approx(
        min(plain_snr(net.int8, other, [x]) for x in net.nhwc[:4]), abs=0.01
    )


def test_every_form_of_a_sample_gives_the_same_codes(net, tmp_path):
    codes = tracediff.dump(net.int8, {INPUT: net.nhwc[0]}, tmp_path / "trace").read(INPUT)
    np.savez(tmp_path / "named.npz", x=net.nchw[0])
    np.save(tmp_path / "unbatched.npy", net.nchw[0, 0])
    np.save(tmp_path / "codes.npy", codes)
    net.nhwc[0].tofile(tmp_path / "real.bin")
    codes.tofile(tmp_path / "codes.bin")
    for name in ("named.npz", "unbatched.npy", "codes.npy", "real.bin", "codes.bin"):
        trace = tracediff.dump(net.int8, tmp_path / name, tmp_path / "trace", force=True)
        np.testing.assert_array_equal(trace.read(INPUT), codes, name)


def test_a_uint8_input_takes_pixels_as_codes_or_quantizes_normalised_ones(tmp_path, random):
    b, coded = Builder(), {"dtype": "uint8", "scale": 1 / 127.5, "zero_point": 128}
    y = b.operator("DEQUANTIZE", [b.input("x", (1, 6, 5, 3), **coded)], b.tensor("y", (1, 6, 5, 3)))
    path, pixels = b.save(tmp_path / "m.tflite", y), random.integers(0, 256, (6, 5, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    for preset, tolerance in ((None, 0), ("raw", 0), ("tensorflow", 1)):
        trace = tracediff.dump(path, tmp_path / "a.png", tmp_path / "t", preprocessing=preset, force=True)
        np.testing.assert_allclose(np.int32(trace.read("x")[0]), pixels, atol=tolerance)


@pytest.mark.parametrize("names", [("a", "b"), ("args_0", "args_1")])
def test_inputs_of_one_shape_are_fed_by_their_signature(tmp_path, names):
    b = Builder()
    second, first = (b.input(f"serving_default_{name}:0", (1, 3)) for name in reversed(names))
    b.sign(**dict(zip(names, (first, second), strict=True)))
    path = b.save(
        tmp_path / "m.tflite", b.operator("SUB", [first, second], b.tensor("y", (1, 3)), options("Sub"))
    )
    onnx = write_model(
        tmp_path / "m.onnx", "g (float[1,3] a, float[1,3] b) => (float[1,3] y) { y = Sub(a, b) }"
    )
    for reference, keys in ((onnx, "ab"), (path, names)):
        np.savez(tmp_path / "x.npz", **dict(zip(keys, np.float32([[[1, 2, 4]], [[9, 3, 5]]]), strict=True)))
        report = tracediff.compare(reference, path, tmp_path / "x.npz")
        assert report.verdict.snr_db > 100 and not report.warnings


def test_an_open_size_follows_each_sample(tmp_path):
    b = Builder()
    path = b.save(tmp_path / "m.tflite", b.operator("NEG", [b.input("x", (1, -1))], b.tensor("y", (1, -1))))
    samples = [{"x": np.ones((1, size), np.float32)} for size in (3, 7)]
    trace = tracediff.dump(path, samples, tmp_path / "trace")
    assert [trace.read("y", n).sum() for n in (0, 1)] == [-3, -7]


def test_tensors_with_one_name_or_none_are_told_apart(tmp_path):
    b = Builder()
    y = b.input("x", (2,))
    for name in ("same", "same", ""):
        y = b.operator("NEG", [y], b.tensor(name, (2,)))
    trace = tracediff.dump(b.save(tmp_path / "m.bin.TFLITE", y), {"x": np.float32([1, 2])}, tmp_path / "t")
    assert [trace.read(name)[0] for name in trace.names] == [1, -1, 1, -1]


def test_inspect_shows_each_tensors_step(net, cli, tmp_path):
    assert cli("inspect", net.int8, "-i", net.stack, "--json", tmp_path / "i.json").status == 0
    rows = {row["tensor"]: row for row in json.loads((tmp_path / "i.json").read_text())["tensors"]}
    assert rows["depthwise"]["step"] == pytest.approx(net.ranges["depthwise"][1] / 255)
    assert rows["depthwise"]["shape"] == [1, 12, 10, 8]


def test_the_float_twin_gives_every_layer_its_own_error(net):
    report = tracediff.compare(net.twin, net.int8, net.stack)
    rows = {row.tensor: row for row in report.rows}
    assert report.verdict.status == "ok" and not report.warnings
    assert report.outputs[0].snr_db == pytest.approx(plain_snr(net.twin, net.int8, net.nhwc), abs=0.01)
    assert rows.keys() == net.ranges.keys() and all(25 < row.own_snr_db < 60 for row in report.rows)
    runs = [run_plain(net.int8, x, experimental_preserve_all_tensors=True) for x in net.nhwc]
    replayed = [run["depthwise"] @ net.weights["w3"][:, :, 0, 0].T + net.weights["b3"] for run in runs]
    own = naive_snr(replayed, [run["project"] for run in runs])
    assert rows["project"].own_snr_db == pytest.approx(own, abs=0.01)
    assert sum(row.share or 0 for row in report.rows) == pytest.approx(1, abs=0.01)


def plant(net, folder, fault):
    """The float twin, the float ONNX model and a broken int8 file."""
    weights = make_weights(spread=8 if fault == "weights" else 0)
    twin = write_tflite(folder / "float.tflite", weights)
    onnx, ranges = write_onnx(folder / "float.onnx", weights), calibrate(twin, net.nhwc)
    if fault == "clipping":
        ranges["depthwise"] = (0, ranges["depthwise"][1] / 10)
    if fault == "coarse":
        ranges["depthwise"] = (0, ranges["depthwise"][1] * 150)
    if fault == "offset":
        weights["b2"] = 0 * weights["b2"]
    return twin, onnx, write_tflite(folder / "broken.tflite", weights, ranges, per_channel=fault != "weights")


@pytest.mark.parametrize("fault", ["clipping", "coarse", "offset", "weights"])
def test_either_float_model_finds_a_fault(net, tmp_path, fault):
    twin, onnx, broken = plant(net, tmp_path, fault)
    assert leader(tracediff.compare(twin, broken, net.stack)) == ("localized", "depthwise", fault)
    assert leader(tracediff.compare(onnx, broken, net.stack)) == ("localized", "r2", fault)


def find_remedy(report, verb):
    return next(remedy for remedy in report.remedies if remedy.action.startswith(verb))


@pytest.mark.parametrize(("fault", "verb"), [("clipping", "Calibrate"), ("weights", "Quantize")])
def test_a_remedy_gives_the_figure_of_a_file_that_follows_it(net, tmp_path, fault, verb):
    twin, onnx, broken = plant(net, tmp_path, fault)
    weights = make_weights(spread=8 if fault == "weights" else 0)
    mended = write_tflite(tmp_path / "mended.tflite", weights, calibrate(twin, net.nhwc))
    expected = tracediff.compare(onnx, mended, net.stack, fast=True).verdict.snr_db
    remedy = find_remedy(tracediff.compare(onnx, broken, net.stack), verb)
    assert remedy.verified and remedy.snr_db == pytest.approx(expected, abs=1)


def test_the_proof_is_a_run_that_equals_a_file_with_those_layers_in_float(net, tmp_path):
    twin, _, broken = plant(net, tmp_path, "clipping")
    remedy = find_remedy(tracediff.compare(twin, broken, net.stack), "Keep")
    mixed = write_tflite(tmp_path / "mixed.tflite", net.weights, net.ranges, is_mixed=True)
    assert remedy.verified and remedy.tensors == ["depthwise", "project"]
    report = tracediff.compare(twin, mixed, net.stack, fast=True)
    assert remedy.snr_db == pytest.approx(report.verdict.snr_db, abs=0.01)


def test_saved_traces_are_replayed_too(net, tmp_path):
    twin, _, broken = plant(net, tmp_path, "clipping")
    traces = [tracediff.dump(path, net.stack, tmp_path / path.stem) for path in (twin, broken)]
    assert leader(tracediff.compare(*traces)) == ("localized", "depthwise", "clipping")
    moved = twin.rename(tmp_path / "moved.tflite")
    assert "no-float-model" in warning_codes(tracediff.compare(*traces))
    assert leader(tracediff.compare(*traces, model=moved)) == ("localized", "depthwise", "clipping")


def test_replay_serves_operators_that_order_their_inputs_otherwise_and_float16_weights(tmp_path, random):
    kernel = np.float16(random.normal(size=(4, 2, 2, 3)))

    def write(name, slope):
        b = Builder()
        x, size = b.input("x", (1, 4, 5, 3)), b.constant(np.int32([1, 8, 10, 4]))
        weights = b.operator("DEQUANTIZE", [b.constant(kernel)], b.tensor("weights", kernel.shape))
        settings = options("TransposeConv", strideW=2, strideH=2)
        up = b.operator("TRANSPOSE_CONV", [size, weights, x], b.tensor("up", (1, 8, 10, 4)), settings)
        halves = [b.tensor(half, (1, 8, 10, 2)) for half in ("left", "right")]
        b.operator("SPLIT", [b.constant(np.int32([3])), up], halves, options("Split", numSplits=2))
        settings = options("LeakyRelu", alpha=slope)
        leaky = b.operator("LEAKY_RELU", halves[:1], b.tensor("leaky", (1, 8, 10, 2)), settings)
        y = b.operator("SUB", [leaky, halves[1]], b.tensor("y", (1, 8, 10, 2)), options("Sub"))
        return b.save(tmp_path / name, y)

    feed = {"x": np.float32(random.normal(size=(1, 4, 5, 3)))}
    report = tracediff.compare(write("a.tflite", 0.1), write("b.tflite", 0.9), feed)
    assert report.verdict.culprits == ["leaky"]
    assert len(report.rows) == 6 and all(row.own_snr_db > 100 for row in report.rows[1:])


def write_chain(path, weights, *steps, dynamic=False):
    """Two 3x3 convolutions with a stride of 1, and these operators between them."""
    b, shape = Builder(), (1, 6, 6, 4)
    y = b.input("input", shape)
    for number, kernel in enumerate(weights):
        scale = np.abs(kernel).max((1, 2, 3), keepdims=True) / 127
        held = b.constant(np.int8(np.rint(kernel / scale)), scale=scale) if dynamic else b.constant(kernel)
        operands, settings = (
            [y, held, b.constant(np.zeros(4, np.float32))],
            options("Conv2D", strideW=1, strideH=1),
        )
        y = b.operator("CONV_2D", operands, b.tensor(f"conv{number}", shape), settings)
        for builtin, settings in steps if number == 0 else ():
            y = b.operator(builtin, [y], b.tensor(builtin, shape), settings)
    return b.save(path, y)


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (("LEAKY_RELU", options("LeakyRelu", alpha=0.5)), "alpha is 0.1 in the reference and 0.5 in"),
        (("HARD_SWISH", None), "computes HardSwish where the reference has LeakyRelu"),
    ],
)
def test_another_option_or_operator_is_named(tmp_path, random, step, words):
    weights = np.float32(random.normal(size=(2, 4, 3, 3, 4)) / 6)
    graph = """net (float[1,4,6,6] x) => (float[1,4,6,6] y) {
        c = Conv<pads=[1,1,1,1]>(x, w1)  r = LeakyRelu<alpha=0.1>(c)  y = Conv<pads=[1,1,1,1]>(r, w2) }"""
    w1, w2 = weights.transpose(0, 1, 4, 2, 3)
    twin = write_chain(tmp_path / "float.tflite", weights, ("LEAKY_RELU", options("LeakyRelu", alpha=0.1)))
    broken, x = (
        write_chain(tmp_path / "broken.tflite", weights, step),
        np.float32(random.normal(size=(1, 4, 6, 6))),
    )
    for reference, name in ((write_model(tmp_path / "m.onnx", graph, w1=w1, w2=w2), "x"), (twin, "input")):
        report = tracediff.compare(reference, broken, {name: x})
        assert leader(report)[::2] == ("localized", "operator") and words in report.verdict.summary


def test_an_outlier_is_seen_to_stretch_the_step_of_dynamic_quantization(tmp_path, random):
    weights = np.float32(random.normal(size=(2, 4, 3, 3, 4)) / 6)
    weights[0, ..., 0] = 0
    x = np.float32(random.normal(size=(1, 6, 6, 4)))
    x[0, 0, 0, 0] = 300
    pair = [write_chain(tmp_path / f"{flag}.tflite", weights, dynamic=flag) for flag in (False, True)]
    assert leader(tracediff.compare(*pair, {"input": x})) == ("localized", "conv0", "coarse")


@pytest.mark.parametrize("provider", ["XNNPACK", "BUILTIN"])
@pytest.mark.parametrize("side", [1, 3])
def test_sound_dynamic_quantization_is_rounding_and_its_nhwc_input_is_no_surprise(
    tmp_path, random, provider, side
):
    # These round exactly, each channel on a scale of its own.
    kernel = np.float32(random.choice([-1, 1], (4, 4, side, side)) * random.uniform(1, 2, (4, 1, 1, 1)))
    graph = 'g (float[1,4,6,6] input) => (float[1,4,6,6] y) { y = Conv<auto_pad="SAME_UPPER">(input, w) }'
    report = tracediff.compare(
        write_model(tmp_path / "m.onnx", graph, w=kernel),
        write_chain(tmp_path / "m.tflite", [kernel.transpose(0, 2, 3, 1)], dynamic=True),
        [{"input": np.float32(random.normal(size=(1, 4, 6, 6)) ** 3)} for _ in range(4)],
        options=tracediff.RunOptions(provider=provider),
    )
    assert report.rows[0].cause == "rounding" and not report.warnings


def test_scores_that_take_the_scale_of_boxes_are_found_though_a_quantize_moves_the_names(tmp_path, random):
    def write(name, ranges):
        b, shape = Builder(ranges), (1, 4, 20)
        x = b.input("x", shape)
        y = b.operator(
            "LOGISTIC", [x], b.tensor("scores", shape, *(("int8", 1 / 256, -128) if ranges else ()))
        )
        y = b.operator("QUANTIZE", [y], b.tensor("scores1", shape)) if ranges else y
        y = b.operator(
            "TRANSPOSE",
            [y, b.constant(np.int32([0, 2, 1]))],
            b.tensor("scores11" if ranges else "scores1", (1, 20, 4)),
        )
        parts = [b.input("boxes", (1, 20, 4)), y]
        y = b.operator("CONCATENATION", parts, b.tensor("y", (1, 20, 8)), options("Concatenation", axis=2))
        return b.save(tmp_path / name, y)

    ranges = dict.fromkeys(["scores1", "scores11", "boxes", "y"], (0, 640)) | {"x": (-4, 4)}
    feed = {
        "x": np.float32(random.normal(size=(1, 4, 20))),
        "boxes": np.float32(random.uniform(0, 640, (1, 20, 4))),
    }
    report = tracediff.compare(write("float.tflite", None), write("int8.tflite", ranges), feed)
    assert leader(report) == ("localized", "scores", "coarse") and not report.warnings
    assert "the scale of the Concat y" in report.rows[0].evidence


def test_no_range_is_advised_for_a_pool_that_must_have_its_inputs_scale(tmp_path, random):
    x = np.float32(random.normal(size=(1, 32, 32, 16)))

    def write(name, ranges):
        b = Builder(ranges)
        settings = options("Pool2D", strideW=32, strideH=32, filterWidth=32, filterHeight=32)
        y = b.operator("AVERAGE_POOL_2D", [b.input("x", x.shape)], b.tensor("y", (1, 1, 1, 16)), settings)
        return b.save(tmp_path / name, y)

    pair = write("float.tflite", None), write("int8.tflite", dict.fromkeys("xy", (x.min(), x.max())))
    report = tracediff.compare(*pair, {"x": x})
    assert leader(report) == ("localized", "y", "coarse")
    assert {remedy.action.split()[0] for remedy in report.remedies} == {"Keep", "Use"}


def test_a_division_of_rounded_zeros_is_no_fault(tmp_path, random):
    """onnx2tf spells a sign as x / |x|."""

    def write(name, ranges):
        b, shape = Builder(ranges), (1, 400)
        x = b.input("x", shape)
        real = b.operator("DEQUANTIZE", [x], b.tensor("real", shape)) if ranges else x
        size = b.operator("ABS", [real], b.tensor("size", shape))
        y = b.operator("DIV", [real, size], b.tensor("quotient" if ranges else "sign", shape), options("Div"))
        return b.save(tmp_path / name, b.operator("QUANTIZE", [y], b.tensor("sign", shape)) if ranges else y)

    pair = write("float.tflite", None), write("int8.tflite", {"x": (-4, 4), "sign": (-1, 1)})
    report = tracediff.compare(*pair, {"x": np.float32(random.normal(size=(1, 400)))})
    assert next(row for row in report.rows if row.tensor == "sign").own_snr_db > 30


def test_another_provider_runs_other_kernels(net, tmp_path):
    from ai_edge_litert.interpreter import OpResolverType

    chosen = tracediff.RunOptions(provider="reference")
    trace = tracediff.dump(net.int8, net.stack, tmp_path / "trace", options=chosen)
    expected = run_plain(
        net.int8,
        net.nhwc[0],
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    assert trace.info.runtime["provider"] == "REFERENCE"
    np.testing.assert_allclose(trace.real("sum", trace.read("sum")), expected["sum"], rtol=1e-6)


def write_custom(path, name):
    b = Builder()
    return b.save(path, b.operator("CUSTOM", [b.input("x", (2,))], b.tensor("y", (2,)), custom=name))


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda path, _: write_custom(path, "FlexErf"), "has Flex operators (FlexErf)"),
        (lambda path, _: write_custom(path, "edgetpu-custom-op"), "compiled for the Edge TPU"),
        (lambda path, _: write_custom(path, "MyOwn"), "unresolved custom op: MyOwn"),
        (lambda path, net: path.write_bytes(net.int8.read_bytes()[:900]), "is truncated or damaged"),
        (lambda path, net: path.write_bytes(net.onnx.read_bytes()), "is not a TFLite model"),
        (lambda path, _: path.write_bytes(b""), "it has 0 bytes"),
        (lambda path, _: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs pull"),
    ],
)
def test_a_file_that_cannot_run_is_refused(net, cli, tmp_path, write, words):
    write(tmp_path / "m.tflite", net)
    result = cli("dump", tmp_path / "m.tflite", "--random", 1, "-o", tmp_path / "trace")
    assert result.status == 2 and words in result.prose
    assert not (tmp_path / "trace").exists()


def test_a_file_that_crashes_litert_is_refused_with_its_operator(cli, tmp_path):
    b = Builder({"x": (-1, 1), "twice": (-2, 2), "tiny": (-1e-9, 1e-9), "y": (-1, 1)})
    y = b.input("x", (1, 4))
    for name in ("twice", "tiny", "y"):
        y = b.operator("ADD", [y, y], b.tensor(name, (1, 4)), options("Add"))
    result = cli("inspect", b.save(tmp_path / "m.tflite", y), "--random", 1)
    assert result.status == 2 and "in the ADD that gives tiny, whose scales are 0.0157" in result.prose


def test_a_scalar_is_a_tensor_like_any_other(tmp_path):
    b = Builder()
    total = b.operator(
        "SUM", [b.input("x", (3,)), b.constant(np.int32([0]))], b.tensor("y"), options("Reducer")
    )
    path = b.save(tmp_path / "m.tflite", total)
    assert tracediff.compare(path, path, {"x": np.float32([1, 2, 3])}).outputs[0].snr_db > 100


def test_bad_options_and_samples_are_refused(net, cli, tmp_path):
    np.save(tmp_path / "small.npy", np.zeros((1, 3, 5, 5), np.float32))
    for arguments, words in (
        (["-i", net.stack, "--provider", "GPU"], "It has XNNPACK, BUILTIN, REFERENCE"),
        (["-i", tmp_path / "small.npy"], "1x12x10x3), but sample small.npy is 1x3x5x5"),
    ):
        result = cli("inspect", net.int8, *arguments)
        assert result.status == 2 and words in result.prose


def test_a_missing_extra_gets_its_install_command(net, cli, monkeypatch):
    for module in ("interpreter", "schema_py_generated"):
        monkeypatch.setitem(sys.modules, f"ai_edge_litert.{module}", None)
    result = cli("compare", net.onnx, net.int8, "-i", net.stack)
    assert result.status == 2 and "pip install '.[tflite]'" in result.prose


@needs_vendor_samples
@pytest.mark.parametrize("name", ["clf", "seg", pytest.param("cls", marks=pytest.mark.slow)])
def test_no_fused_or_respelled_layer_of_a_sound_conversion_is_blamed(name):
    model = REAL / f"models/{name}.onnx"
    report = tracediff.compare(model, REAL / f"tflite/{name}.tflite", model.with_suffix(".npy"))
    assert not report.verdict.culprits and not report.warnings and report.rows[0].cause == "rounding"
    assert {row.cause for row in report.rows} <= {None, "rounding", "coarse", "clipping"}
    x, session = np.load(model.with_suffix(".npy")), onnxruntime.InferenceSession(model)
    found = run_plain(REAL / f"tflite/{name}.tflite", x.transpose(0, 2, 3, 1)).popitem()[1]
    expected = session.run(None, {session.get_inputs()[0].name: x})[0]
    found = np.moveaxis(found, -1, 1)
    assert report.outputs[0].snr_db == pytest.approx(naive_snr(expected, found), abs=0.01)


@needs_vendor_samples
def test_a_lost_bias_is_found_in_a_converted_model():
    model = REAL / "models/cls.onnx"
    report = tracediff.compare(model, REAL / "tflite/cls_lost_bias.tflite", model.with_suffix(".npy"))
    assert leader(report) == ("localized", "relu_6.tmp_0", "offset")


@needs_vendor_samples
def test_the_mlperf_pair_gets_own_error_for_every_layer(random):
    pair = [REAL / f"tflite/mlperf_resnet_{kind}.tflite" for kind in ("float", "int8")]
    images = [
        Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).resize((32, 32)) for _ in range(3)
    ]
    samples = np.float32(images)[:, None]
    report = tracediff.compare(*pair, [{"input_1": x} for x in samples])
    assert len(report.rows) == 17 and all(row.own_snr_db > 20 for row in report.rows)
    assert report.outputs[0].snr_db == pytest.approx(plain_snr(*pair, samples), abs=0.1)


def test_state_inside_is_reset_and_that_is_said(tmp_path, random):
    b, (w, r) = Builder(), np.float32(random.normal(size=(2, 4, 4)))
    hidden = b.tensor("hidden", (1, 4))
    b.graph.tensors[hidden].isVariable = True
    inputs = [b.input("x", (1, 4)), b.constant(w), b.constant(r), b.constant(np.zeros(4, np.float32)), hidden]
    path = b.save(tmp_path / "m.tflite", b.operator("RNN", inputs, b.tensor("y", (1, 4)), options("RNN")))
    twin = write_model(tmp_path / "f.onnx", "g (float[1,4] x) => (float[1,4] y) { y = MatMul (x, w) }", w=w.T)
    report = tracediff.compare(twin, path, [{"x": x} for x in np.float32(random.normal(size=(3, 1, 4)))])
    assert (report.verdict.status, "inner-state" in warning_codes(report)) == ("ok", True)
    assert "reset before each sample" in report.verdict.summary
