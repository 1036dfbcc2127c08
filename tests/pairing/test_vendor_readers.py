"""Each toolchain's files, built from its documented format, read back as the values that were written."""

import base64
import functools
import io
import json
import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    CLASSIFIER,
    VENDOR_SAMPLES,
    feeds,
    naive_snr,
    needs_vendor_samples,
    plain_outputs,
    write_model,
)

import tracediff
from scripts.vendor_dumps import (
    Layer,
    channels_last,
    layers_of,
    tidl_name,
    underscored,
    write_kneron,
    write_text,
    write_tidl,
)
from tracediff.backends.session import ort
from tracediff.pairing.dumps.readers.tidl import parse_layer_info, parse_name

GRAPH = """
net (float[1,3,10,12] x) => (float[1,20] "191") {
    "/c1/Conv" = Conv<pads=[1,1,1,1]>(x, w1)
    "/c1/Relu_0" = Relu("/c1/Conv")
    "onnx::Conv_7" = Conv<pads=[1,1,1,1]>("/c1/Relu_0", w2)
    "input.20" = Conv<strides=[2,2]>("onnx::Conv_7", w3)
    flat = Flatten("input.20")
    "191" = MatMul(flat, w4)
}"""
DUMPED = ["x", "/c1/Relu_0", "onnx::Conv_7", "input.20", "191"]


class Net:
    """A small model, and its tensors rounded to power-of-two int8 grids."""

    def __init__(self, folder):
        random = np.random.default_rng(0)
        shapes = {"w1": (6, 3, 3, 3), "w2": (8, 6, 3, 3), "w3": (4, 8, 3, 3), "w4": (80, 20)}
        weights = {name: np.float32(random.normal(0, 0.2, shape)) for name, shape in shapes.items()}
        self.path = write_model(folder / "net.onnx", GRAPH, **weights)
        self.feeds = [{"x": np.float32(random.normal(size=(1, 3, 10, 12)))} for _ in range(2)]
        model = onnx.load(self.path)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in DUMPED[:-1])
        session = ort.InferenceSession(model.SerializeToString())
        runs = [dict(zip(DUMPED, session.run(DUMPED, feed), strict=True)) for feed in self.feeds]
        self.positions = {n: int(np.log2(127 / max(abs(run[n]).max() for run in runs))) for n in DUMPED}
        self.samples = [[self._rounded(name, run[name]) for name in DUMPED] for run in runs]
        self.layers = self.samples[0]

    def _rounded(self, name, values):
        codes = np.int8(np.rint(values * 2.0 ** self.positions[name]))
        return Layer(name, np.float32(codes * 2.0 ** -self.positions[name]), codes)


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    return Net(tmp_path_factory.mktemp("net"))


def put(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    {".npy": np.save, ".txt": write_text}.get(path.suffix, lambda p, v: v.tofile(p))(path, values)


def slashed(name):
    return name.replace("/", "_")


def decent_codes(folder, net):
    for layer in net.layers:
        put(folder / f"dump_gpu/{slashed(layer.name)}.bin", channels_last(layer.codes))
        put(folder / f"dump_gpu/{slashed(layer.name)}.txt", channels_last(layer.codes))
        put(folder / f"dump_gpu/{slashed(layer.name)}_weights.bin", np.int8([1, 2, 3]))
    rows = [
        f"{n} {name} 8 1 8 {position} 8 9 8 4" for n, (name, position) in enumerate(net.positions.items())
    ]
    (folder / "quantize_info.txt").write_text("\n".join(rows))


def decent_text(folder, net):
    folder.mkdir()
    for layer in net.layers:
        header = f"shape: {' '.join(map(str, layer.real.shape))}\n"
        write_text(folder / f"{slashed(layer.name)}.txt", layer.real, header)


def vitis_tensorflow(folder, net):
    for sample, layers in enumerate(net.samples):
        for layer in layers:
            stem = folder / f"dump_results_{sample}/{slashed(layer.name)}_aquant"
            put(stem.with_name(f"{stem.name}.bin"), channels_last(layer.codes))
            put(stem.with_name(f"{stem.name}_float.bin"), channels_last(layer.real))
    put(folder / "dump_results_weights/w1_wquant.bin", np.int8([1, 2, 3]))


def quark(folder, net):
    for layer in net.layers:
        put(folder / f"{slashed(layer.name)}_float.bin", layer.real * np.float32(1.01))
        put(folder / f"{slashed(layer.name)}_QuantizeLinear_Output_float.bin", layer.codes)
        put(folder / f"{slashed(layer.name)}_DequantizeLinear_Output_float.bin", layer.real)
    put(folder / "w1_DequantizeLinear_Output_float.bin", np.float32([1, 2, 3]))


def vitis_pytorch(folder, net):
    home, lines = folder / "deploy_check_data_int/Net", []
    for number, layer in enumerate(net.layers):
        node = f"Net::Net/Conv2d[conv]/ret.{number}" if number else "Net::input_0"
        put(home / f"{underscored(node)}.bin", channels_last(layer.real))
        put(home / f"{underscored(node)}_fix.bin", channels_last(layer.codes))
        put(home / f"{underscored(node)}_pre_fix_i0.bin", channels_last(layer.real))
        lines.append(f"{channels_last(layer.real).shape}: {node}")
    put(home / "Net__conv_weight.bin", np.float32([1, 2, 3]))
    (home / "shape.txt").write_text("\n".join(lines))


def dnndk(folder, net):
    for before, layer in zip(net.layers, net.layers[1:], strict=False):
        # A fused node goes by its first operator's name.
        stem = f"dump_1234/net_0_{underscored(layer.name.replace('Relu_0', 'Conv'))}"
        put(folder / f"{stem}_in0.bin", channels_last(before.codes))
        put(folder / f"{stem}_out0.bin", channels_last(layer.codes))
        put(folder / f"{stem}_code.bin", np.int8([1, 2, 3]))
        (folder / f"{stem}_fixinfo.txt").write_text(
            f"8 {net.positions[before.name]} 8 {net.positions[layer.name]} 8 7"
        )


def vart(folder, net):
    for sample, layers in enumerate(net.samples):
        for layer, kind in zip(layers, ["input", *["internal"] * 3, "output"], strict=True):
            put(
                folder / f"subgraph_a/{kind}/{sample}.{underscored(layer.name)}_fix.bin",
                channels_last(layer.codes),
            )


def qualcomm(folder, net, mangle):
    for sample, layers in enumerate(net.samples):
        for layer in layers:
            put(folder / f"Result_{sample}/{mangle(layer.name)}.raw", channels_last(layer.real))


def qnn_native(folder, net):
    tensors = {}
    for layer in net.layers:
        put(
            folder / f"Result_0/{underscored(layer.name)}_native.raw",
            np.uint8(channels_last(layer.codes) + np.int16(128)),
        )
        encoding = {"bitwidth": 8, "scale": 2.0 ** -net.positions[layer.name], "offset": -128}
        tensors[underscored(layer.name)] = {"quant_params": {"scale_offset": encoding}}
    (folder / "net_net.json").write_text(json.dumps({"graph": {"tensors": tensors}}))


def rknn(folder, net):
    for layer in net.layers:
        put(folder / f"simulator/npy/{underscored(layer.name)}.npy", layer.real)
        put(folder / f"simulator/{underscored(layer.name)}.txt", layer.real.round(1))
        put(folder / f"golden/npy/{underscored(layer.name)}.npy", layer.real * 2)
    rows = [f"{layer.name}   {underscored(layer.name)}.txt  " for layer in net.layers]
    (folder / "map_name_to_file.txt").write_text("\n".join(["layer_name  file_name", "-----", *rows]))


def encode_text(values):
    stream = io.BytesIO()
    np.save(stream, values)
    return {"array": base64.b64encode(stream.getvalue()).decode(), "polygraphy_class": "ndarray"}


def polygraphy(folder, net, runners=("trt-runner-N0",)):
    iterations = [
        {"outputs": {x.name: {"values": encode_text(x.real)} for x in layers}} for layers in net.samples
    ]
    folder.mkdir()
    (folder / "outputs.json").write_text(json.dumps({"lst": [[name, iterations] for name in runners]}))


def generic(folder, net, suffix, dtype=np.float32):
    for sample, layers in enumerate(net.samples):
        for layer in layers:
            put(folder / f"frame{sample * 8 + 2}/{slashed(layer.name)}{suffix}", layer.real.astype(dtype))
    (folder / "notes.txt").write_text("2 frames from the board")


def archives(folder, net):
    folder.mkdir()
    for sample, layers in enumerate(net.samples):
        np.savez(folder / f"{sample}.npz", **{layer.name: layer.real for layer in layers})


def tpu_mlir(folder, net):
    x, *layers = net.layers
    keys = [
        f"{layer.name}_{op}" for layer, op in zip(layers, ["Relu", "Conv", "Conv", "MatMul"], strict=True)
    ]
    values = {"x": x.real * np.float32(1.001), f"x{keys[0]}_si8": x.real}
    values |= {key: layer.real for key, layer in zip(keys, layers, strict=True)}
    folder.mkdir()
    np.savez(
        folder / "net_bm1684x_int8_sym_tpu_outputs.npz", **values, **{f"{keys[-1]}_f32": layers[-1].real}
    )
    np.savez(folder / "net_top_outputs.npz", **{key: 2 * array for key, array in values.items()})


def mnn(folder, net):
    names = ["x", "/c1/Conv", "onnx::Conv_7", "input.20_raster_1", "191__matmul_converted"]
    for name, layer in zip(names, net.layers, strict=True):
        put(folder / f"{slashed(name)}.npy", layer.real)


def tidl(**options):
    return lambda folder, net: write_tidl(folder, net.layers, **options)


WRITERS = {
    "tidl": tidl(),
    "tidl, no subgraph name": tidl(prefix="tidl_trace", axes=4),
    "tidl, on a board": tidl(prefix="C7x_1_tidl_trace_{}_"),
    "tidl, test bench of 2019": tidl(prefix="infer_net.txt_", axes=3),
    "tidl, subgraphs named after outputs": tidl(subgraphs=["onnx::Conv_7", "0191"]),
    "tidl, codes only": tidl(floats=False),
    "kneron": lambda folder, net: write_kneron(folder, net.layers),
    "kneron, codes only": lambda folder, net: write_kneron(folder, net.layers, floats=False),
    "decent, codes": decent_codes,
    "decent, text": decent_text,
    "vitis, tensorflow": vitis_tensorflow,
    "vitis, quark": quark,
    "vitis-pytorch": vitis_pytorch,
    "dnndk": dnndk,
    "vart": vart,
    "qualcomm, qnn": functools.partial(
        qualcomm, mangle=lambda name: "_" * name[0].isdigit() + underscored(name)
    ),
    "qualcomm, snpe": functools.partial(qualcomm, mangle=lambda name: name.lstrip("/")),
    "qualcomm, native": qnn_native,
    "rknn": rknn,
    "polygraphy": polygraphy,
    "tpu-mlir": tpu_mlir,
    "mnn": mnn,
    "generic, npy": functools.partial(generic, suffix=".npy"),
    "generic, text": functools.partial(generic, suffix=".txt"),
    "generic, half floats": functools.partial(generic, suffix=".bin", dtype=np.float16),
    "generic, npz": archives,
}
NO_SCALES = {"tidl, codes only", "kneron, codes only", "vart"}


def codes_of(report):
    return {notice.code for notice in report.warnings}


@pytest.mark.parametrize("form", WRITERS)
def test_a_dump_is_recognised_and_every_tensor_paired(form, net, tmp_path):
    WRITERS[form](tmp_path / "dump", net)
    count = len(tracediff.open_trace(tmp_path / "dump").samples)
    report = tracediff.compare(net.path, tmp_path / "dump", net.feeds[:count])
    assert report.to_dict()["run"]["candidate"]["kind"] == form.partition(",")[0]
    assert sorted(report.layers.tensor) == sorted(DUMPED)
    assert report.layers.snr_db.min() > 30
    assert codes_of(report) == ({"fitted-scale"} if form in NO_SCALES else set())
    assert [entry for entry in report.unmatched if entry.side == "candidate"] == []


@pytest.mark.parametrize("form", [form for form in WRITERS if form not in NO_SCALES])
def test_a_dump_opens_with_its_model_and_no_inputs(form, net, tmp_path):
    WRITERS[form](tmp_path / "dump", net)
    trace = tracediff.open_trace(tmp_path / "dump", model=net.path)
    last = len(trace.samples) - 1
    for layer in net.samples[last]:
        np.testing.assert_allclose(trace.read(layer.name, last), layer.real, atol=1e-6, strict=True)


def test_layout_is_settled_by_replay_when_there_is_no_input_at_all(net, tmp_path):
    for layer in net.layers[1:]:
        put(tmp_path / f"{slashed(layer.name)}.bin", channels_last(layer.real))
    trace = tracediff.open_trace(tmp_path, model=net.path)
    for layer in net.layers[1:]:
        np.testing.assert_array_equal(trace.read(layer.name), layer.real)


@pytest.mark.parametrize(
    ("name", "subgraph", "data_id", "shape"),
    [
        (
            "tidl_trace_subgraph_1_0009_0001_0001_00001_00064_00128x00032_float.bin",
            "subgraph_1",
            9,
            (1, 1, 1, 64, 32, 128),
        ),
        (
            "C7x_1_tidl_trace_a::b[0]_0001_0001_0001_00004_00002_000128x00064.y",
            "a::b[0]",
            1,
            (1, 1, 4, 2, 64, 128),
        ),
        ("tidl_trace0072_00001_00256_00010x00014.y", "tidl_trace", 72, (1, 256, 14, 10)),
        ("net.txt_0030_00001_00512x00001.y", "net.txt_", 30, (1, 1, 512)),
    ],
)
def test_tidl_names_give_the_width_before_the_height(name, subgraph, data_id, shape):
    found = parse_name(name)
    assert (found.subgraph, found.data_id, found.shape) == (subgraph, data_id, shape)


@given(
    st.text(st.characters(codec="ascii", exclude_characters="/\n"), min_size=1),
    st.integers(0, 9999),
    st.lists(st.integers(1, 200_000), min_size=6, max_size=6),
)
def test_any_tidl_subgraph_name_survives(subgraph, data_id, shape):
    found = parse_name(tidl_name(f"tidl_trace_{subgraph}_", data_id, shape) + ".y")
    assert (found.subgraph, found.data_id, found.shape) == (subgraph, data_id, tuple(shape))


def test_tidl_files_that_are_not_traces_are_skipped():
    padded = "tidl_trace0072_00001_00256_00010x00014_paded.y"
    assert [
        parse_name(name) for name in (padded, "tidl_trace_subgraph_0_perf.csv", "0001_bias_float.bin")
    ] == [None] * 3


def test_layer_info_keeps_the_first_row_of_an_id_and_drops_the_core_mode(tmp_path):
    (tmp_path / "info").write_bytes(b"\xef\xbb\xbf0 0 0 in put \r\n\r\n1 5 2 168 \r\n2 0 0 other \r\n")
    assert parse_layer_info(tmp_path / "info") == {0: "in put", 5: "168"}


def test_layer_info_is_named_by_a_flag_and_without_it_values_pair(net, tmp_path, cli):
    dump = write_tidl(tmp_path / "dump", net.layers)
    shutil.move(dump / "tempDir", tmp_path / "artifacts")
    assert cli("compare", net.path, dump, "--layer-info", tmp_path / "artifacts").status == 0
    report = tracediff.compare(net.path, dump, net.feeds[:1])
    assert set(report.layers.tensor) >= set(DUMPED)
    assert set(report.layers.matched_by) == {"value"}
    assert "no-layer-info" in codes_of(report)


def test_tidl_altered_names_are_paired_only_where_they_hold_the_tensor(net, tmp_path):
    x, relu, conv, strided, output = net.layers
    layers = [
        x,
        replace(relu, name="/c1/Relu_0__3"),
        Layer("onnx::Conv_7_TIDL_0", conv.real * 3),
        replace(conv, name="onnx::Conv_78"),
        Layer(strided.name, channels_last(strided.real)),
        output,
    ]
    report = tracediff.compare(net.path, write_tidl(tmp_path / "dump", layers))
    rows = report.layers.set_index("tensor")
    assert rows.loc[["/c1/Relu_0", "onnx::Conv_7"]].matched_by.tolist() == ["mangled-name"] * 2
    assert rows.snr_db.min() > 30
    assert [entry.tensor for entry in report.unmatched if entry.side == "candidate"] == [
        "onnx::Conv_7_TIDL_0"
    ]
    assert codes_of(report) == {"transposed"}


def test_tidl_codes_of_mixed_width_and_sign(net, tmp_path):
    x, relu, conv, *rest = net.layers
    unsigned = replace(relu, codes=np.uint8(np.rint(relu.real * 255 / relu.real.max())))
    wide = replace(conv, codes=np.int16(conv.codes) * 200)
    report = tracediff.compare(
        net.path, write_tidl(tmp_path / "dump", [x, unsigned, wide, *rest], floats=False)
    )
    assert (len(report.layers), report.verdict.status) == (5, "ok")
    assert report.layers.snr_db.min() > 30


def test_tidl_leftovers_are_named_and_not_used(net, tmp_path):
    dump = write_tidl(tmp_path / "dump", net.layers)
    for data_id, shape in ((2, (1, 6, 5, 5)), (40, net.layers[1].real.shape)):
        put(
            dump / f"{tidl_name('tidl_trace_subgraph_0_', data_id, shape)}_float.bin",
            np.ones(shape, np.float32),
        )
    (stale,) = dump.glob("*_0003_*_float.bin")
    put(stale, np.zeros_like(net.layers[2].real))
    os.utime(stale, (0, 0))
    report = tracediff.compare(net.path, dump)
    assert "leftover-files" in codes_of(report)
    assert len(report.layers) == 5
    assert report.layers.snr_db.min() > 30


def test_tidl_slices_of_several_cores_are_refused_unless_stitched(net, tmp_path):
    dump = write_tidl(tmp_path / "dump", net.layers, prefix="C7x_1_tidl_trace_{}_")
    shutil.copytree(dump, tmp_path / "whole")
    for path in list(dump.glob("C7x_1_*")):
        shutil.copy(path, dump / path.name.replace("C7x_1", "C7x_2"))
    with pytest.raises(tracediff.TracediffError, match="inference_mode 0"):
        tracediff.compare(net.path, dump)
    shutil.move(tmp_path / "whole", dump / "stitch_traces")
    assert tracediff.compare(net.path, dump).verdict.status == "ok"


def test_tidl_integers_in_a_float_file_are_read_as_integers(tmp_path):
    model = write_model(
        tmp_path / "m.onnx", "m (float[1,5,4,6] x) => (int64[1,1,4,6] y) { y = ArgMax<axis=1>(x) }"
    )
    x = np.float32(np.random.default_rng(0).normal(size=(1, 5, 4, 6)))
    labels = x.argmax(axis=1, keepdims=True)
    trace = tracediff.open_trace(
        write_tidl(tmp_path / "d", [Layer("x", x), Layer("y", np.int32(labels))]), model
    )
    np.testing.assert_array_equal(trace.read("y"), labels, strict=True)


def test_a_model_without_tis_built_in_preprocessing_is_pointed_out(net, tmp_path):
    dump = write_tidl(tmp_path / "dump", [Layer("xNet_IN", np.zeros_like(net.layers[0].real)), *net.layers])
    assert "different-model" in codes_of(tracediff.compare(net.path, dump, net.feeds[:1]))


def test_polygraphy_runners_are_chosen_by_name_and_its_inputs_can_be_fed(net, tmp_path, cli):
    polygraphy(tmp_path / "run", net, runners=("onnxrt-runner-N0", "trt-runner-N0"))
    outputs = tmp_path / "run/outputs.json"
    assert "onnxrt-runner-N0, trt-runner-N0" in cli("compare", net.path, outputs).prose
    (tmp_path / "inputs.json").write_text(json.dumps([{"x": encode_text(feed["x"])} for feed in net.feeds]))
    report = tracediff.compare(net.path, f"{outputs}#trt", tmp_path / "inputs.json")
    assert (report.verdict.status, report.run["samples"]) == ("ok", 2)


def test_polygraphys_older_encoding_is_read_and_its_pickles_are_refused(tmp_path):
    def saved(array):
        (tmp_path / "o.json").write_text(
            json.dumps({"lst": [["r", [{"outputs": {"y": {"values": array}}}]]]})
        )
        return tmp_path / "o.json"

    stream = io.BytesIO()
    np.savez(stream, np.float32([1, 2]))
    assert tracediff.open_trace(saved({"array": stream.getvalue().decode("latin-1")})).read("y").tolist() == [
        1,
        2,
    ]
    with pytest.raises(tracediff.TracediffError, match=r"torch\.save"):
        tracediff.open_trace(saved({"tensor": "gASV"}))


@given(
    st.sampled_from(
        ["layer_output_a_fl.txt", "a.npy", "a.npz", "a.json", "a_tidl_net.bin.layer_info.txt", "fix_info.txt"]
    ),
    st.sampled_from([b"", b'{"lst": [', b"shape: 2 1\n", b"0 0 ", b"PK\x03\x04", b"\x93NUMPY"]),
    st.binary(max_size=30) | st.text('0123456789 .,-e\n[]{}"', max_size=30).map(str.encode),
)
def test_damaged_files_are_read_or_refused_with_a_message(tmp_path_factory, name, start, rest):
    folder = tmp_path_factory.mktemp("fuzz")
    (folder / name).write_bytes(start + rest)
    if "layer_info" in name:
        put(folder / f"{tidl_name('tidl_trace_a_', 0, (2,))}.y", np.int8([1, 2]))
    try:
        trace = tracediff.open_trace(folder)
        assert all(isinstance(trace.read(name), np.ndarray) for name in trace.names)
    except tracediff.TracediffError as error:
        assert str(folder) in str(error)


def test_an_unfinished_trace_is_not_taken_for_a_dump(tmp_path):
    tracediff.dump(CLASSIFIER / "float.onnx", feeds(CLASSIFIER, 1), tmp_path / "trace")
    (tmp_path / "trace/manifest.json").unlink()
    put(tmp_path / ".other.partial-77/a.bin", np.float32([1]))
    for folder in ("trace", "trace/sample_0000", ".other.partial-77"):
        with pytest.raises(tracediff.TracediffError, match="unfinished"):
            tracediff.open_trace(tmp_path / folder)


@needs_vendor_samples
def test_real_layer_info_files_parse():
    files = sorted((VENDOR_SAMPLES / "tidl").rglob("*.layer_info.txt"))
    assert len(files) == 6
    for path in files:
        rows = [line.split() for line in path.read_text().splitlines()]
        assert parse_layer_info(path) == {
            int(index): name for index, data_id, name in rows if index == data_id
        }


@needs_vendor_samples
@pytest.mark.parametrize(("tool", "dump"), [("rknn", "snapshot"), ("polygraphy", ".")])
def test_real_tiny_dumps_compare_on_their_own_inputs(tool, dump):
    folder = VENDOR_SAMPLES / "tiny" / tool
    assert tracediff.compare(folder / "model.onnx", folder / dump).verdict.status == "ok"


@needs_vendor_samples
def test_real_rknn_cosines_agree_with_rknns_own_and_the_logits_are_paired():
    folder = VENDOR_SAMPLES / "mobilenet"
    report = tracediff.compare(
        folder / "float.onnx", folder / "rknn/snapshot", folder / "inputs/00.npy", fast=True
    )
    rows = report.layers.set_index("tensor")
    lines = (line.split() for line in (folder / "rknn/snapshot/error_analysis.txt").read_text().splitlines())
    theirs = {words[1]: float(words[2]) for words in lines if len(words) == 8 and words[1] in rows.index}
    assert len(theirs) > 80
    assert max(abs(rows.cosine[name] - cosine) for name, cosine in theirs.items()) < 0.001
    logits = rows.loc["linear_1.tmp_1"]
    assert (logits.candidate_tensor, logits.matched_by) == ("linear_1.tmp_0_rs_sw", "value")
    golden, simulated = (
        np.load(folder / f"rknn/snapshot/{run}/npy/linear_1_tmp_0_rs_sw.npy")
        for run in ("golden", "simulator")
    )
    assert logits.snr_db == pytest.approx(naive_snr(golden, simulated), abs=0.05)


@pytest.mark.slow
@needs_vendor_samples
def test_real_quark_dump_blames_no_rescaled_tensor():
    folder = VENDOR_SAMPLES / "mobilenet"
    report = tracediff.compare(folder / "float.onnx", folder / "quark/dump_results", folder / "inputs/00.npy")
    rows = report.layers.set_index("tensor")
    assert rows.cause["relu_3.tmp_0"] == "rescaled"
    assert rows[rows.cause == "rescaled"]["rank"].min() > 3
    assert report.run["culprits"] == []
    assert rows.snr_db["linear_1.tmp_1"] == pytest.approx(6.6, abs=0.1)


@needs_vendor_samples
def test_a_real_vai_q_pytorch_dump_is_paired_down_to_its_one_output_value():
    folder = VENDOR_SAMPLES / "vitis/vai_q_pytorch"
    report = tracediff.compare(folder / "float.onnx", folder / "deploy_check_data_int")
    x, y = (
        np.fromfile(folder / f"deploy_check_data_int/FFN/FFN__{name}.bin", np.float32)
        for name in ("input_0", "FFN_Linear_l3__20")
    )
    (wanted,) = plain_outputs(folder / "float.onnx", [{"onnx::Gemm_0": x[None]}])
    assert (report.verdict.status, len(report.layers)) == ("ok", 6)
    assert report.verdict.snr_db == pytest.approx(naive_snr(wanted, y), abs=0.01)


def batched(net):
    """The net with both of its samples as one batch."""
    layers = [
        Layer(a.name, np.concatenate([a.real, b.real]), np.concatenate([a.codes, b.codes]))
        for a, b in zip(*net.samples, strict=True)
    ]
    return SimpleNamespace(layers=layers, samples=[layers], positions=net.positions)


@pytest.mark.parametrize("write", [vitis_tensorflow, decent_codes, decent_text, vitis_pytorch])
@pytest.mark.parametrize("has_inputs", [True, False])
def test_each_frame_of_a_xilinx_batch_is_a_sample(write, has_inputs, net, tmp_path):
    write(tmp_path / "dump", batched(net))
    report = tracediff.compare(net.path, tmp_path / "dump", net.feeds if has_inputs else None)
    assert (report.verdict.status, report.run["samples"], codes_of(report)) == ("ok", 2, set())
    trace = tracediff.open_trace(tmp_path / "dump", model=net.path)
    for layer in net.samples[1]:
        np.testing.assert_array_equal(trace.read(layer.name, 1), layer.real)


def test_a_xilinx_batch_is_counted_without_names_and_needs_all_its_frames(net, tmp_path):
    whole = batched(net)
    whole.samples = [[replace(layer, name=f"tf/op{'abcde'[n]}") for n, layer in enumerate(whole.layers)]]
    vitis_tensorflow(tmp_path / "dump", whole)
    assert tracediff.compare(net.path, tmp_path / "dump", net.feeds).layers.snr_db.min() > 30
    with pytest.raises(tracediff.TracediffError, match="holds 2 samples"):
        tracediff.compare(net.path, tmp_path / "dump", net.feeds[:1])


@pytest.mark.parametrize("runs", [["."], ["frame1", "frame2"]])
def test_the_files_of_varts_idle_engines_are_left_out(runs, net, tmp_path):
    idle = [replace(layer, codes=np.zeros_like(layer.codes)) for layer in net.layers]
    for run, layers in zip(runs, net.samples, strict=False):
        vart(tmp_path / "dump" / run, SimpleNamespace(samples=[layers, idle, idle]))
    report = tracediff.compare(net.path, tmp_path / "dump", net.feeds[: len(runs)])
    assert (report.verdict.status, report.run["samples"]) == ("ok", len(runs))
    assert codes_of(report) == {"fitted-scale", "idle-engines"}


@pytest.mark.parametrize(
    ("data_type", "dtype", "offset"),
    [(0x308, np.int8, 0), (0x316, np.int16, -3), (0x416, np.uint16, -200), (0x216, np.float16, 0)],
)
def test_qnns_native_files_have_the_type_that_the_converter_states(data_type, dtype, offset, net, tmp_path):
    tensors = {}
    for layer in net.layers:
        stored = layer.real if dtype is np.float16 else np.int32(layer.codes) - offset
        put(tmp_path / f"Result_0/{underscored(layer.name)}_native.raw", channels_last(stored).astype(dtype))
        scale = 2.0 ** -net.positions[layer.name]
        encoding = {"bitwidth": 8 * np.dtype(dtype).itemsize, "scale": scale, "offset": offset}
        tensors[underscored(layer.name)] = {
            "data_type": data_type,
            "quant_params": {"scale_offset": encoding},
        }
    (tmp_path / "net_net.json").write_text(json.dumps({"graph": {"tensors": tensors}}))
    trace = tracediff.open_trace(tmp_path, model=net.path)
    for layer in net.layers:
        np.testing.assert_array_equal(trace.read(layer.name), layer.real)


def test_qualcomms_own_input_list_serves_as_the_inputs(tmp_path):
    model, (feed,) = CLASSIFIER / "float.onnx", feeds(CLASSIFIER, 1)
    layers = layers_of(model, onnx.load(CLASSIFIER / "int8.onnx"), feed)[1:]
    qualcomm(tmp_path / "output", SimpleNamespace(samples=[layers]), underscored)
    put(tmp_path / "frame.raw", channels_last(feed["image"]))
    (tmp_path / "list.txt").write_text("image:=frame.raw")
    listed, given = (
        tracediff.compare(model, tmp_path / "output", inputs, fast=True)
        for inputs in (tmp_path / "list.txt", feed)
    )
    assert (listed.verdict.status, listed.verdict.snr_db) == ("ok", given.verdict.snr_db)


def test_tpu_mlirs_results_are_known_by_their_keys_and_two_builds_are_no_samples(net, tmp_path):
    tpu_mlir(tmp_path / "dump", net)
    (results,) = (tmp_path / "dump").glob("*_tpu_outputs.npz")
    report = tracediff.compare(net.path, shutil.copy(results, tmp_path / "board.npz"), net.feeds[:1])
    assert set(report.layers.matched_by) == {"mangled-name"}
    shutil.copy(results, tmp_path / "dump/net_bm1684x_f16_tpu_outputs.npz")
    with pytest.raises(tracediff.TracediffError, match="several runs"):
        tracediff.open_trace(tmp_path / "dump")


@needs_vendor_samples
def test_real_tpu_mlir_results_are_all_paired_by_name():
    folder = VENDOR_SAMPLES / "toolchains"
    results = folder / "tpu-mlir/clf_tpu_outputs.npz"
    report = tracediff.compare(folder / "models/clf.onnx", results, folder / "models/clf.npy", fast=True)
    assert (report.verdict.status, codes_of(report)) == ("ok", set())
    assert list(report.layers.matched_by) == ["mangled-name"] * 36


@needs_vendor_samples
def test_real_mnn_helpers_give_the_tensors_that_have_no_other_copy():
    folder = VENDOR_SAMPLES / "toolchains"
    model, dump = folder / "models/cls.onnx", folder / "mnn/cls_q.npz"
    rows = tracediff.compare(model, dump, folder / "models/cls.npy", fast=True).layers.set_index("tensor")
    assert rows.candidate_tensor["pool2d_0.tmp_0"] == "pool2d_0.tmp_0_raster_0"
    assert rows.candidate_tensor["linear_1.tmp_1"].startswith("linear_1.tmp_1_")
