import json
import re

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx import numpy_helper
from support import CLASSIFIER, VENDOR_SAMPLES, needs_vendor_samples, write_model

FIX_INFO = "0 data 8 -1\n1 conv1 8 -1 8 3 8 13 8 5\n2 relu1 8 3 8 3\n3 conv2/a 8 2 8 7 8 3 8 4\n"
reusing_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def check(cli, tmp_path):
    def run(path):
        result = cli("check", path, "--for", "dpu", "--json", tmp_path / "found.json")
        result.findings = json.loads((tmp_path / "found.json").read_text())["findings"]
        result.named = [(found["code"], found["severity"], found["node"]) for found in result.findings]
        return result

    return run


def pair(name, position):
    return f"""s_{name} = Constant<value_float = {2.0**-position:.12f}>()
        q_{name} = QuantizeLinear({name}, s_{name}, zero)
        d_{name} = DequantizeLinear(q_{name}, s_{name}, zero)
    """


def fix_neuron(name, position):
    return f'd_{name} = com.vai.quantize.FixNeuron<bit_width = "8", pos = "{position}">({name})\n'


def layer_model(path, body, fix=pair, **positions):
    """`body` reads d_x, d_w and the like, and writes y."""
    output = fix("y", positions.pop("y"))
    inputs = "".join(fix(name, position) for name, position in positions.items())
    ones = np.ones(2, np.float32)
    return write_model(
        path / "model.onnx",
        f"g (float[1,2,4,4] x, float[1,2,4,4] z) => (float[1,2,4,4] d_y) {{ {inputs} {body} {output} }}",
        zero=np.int8(0),
        w=np.ones((2, 2, 1, 1), np.float32),
        b=ones,
        gamma=ones,
        gains=ones.reshape(2, 1, 1),
        factor=np.float32(1.0001),
    )


@pytest.mark.parametrize("fix", [pair, fix_neuron])
@pytest.mark.parametrize(
    "body",
    [
        "[culprit] y = Conv(d_x, d_w)",
        "[culprit] y = ConvTranspose(d_x, d_w)",
        "[culprit] c = Conv(d_x, d_w)  y = Relu(c)",
        "[culprit] c = Conv(d_x, d_w)  y = LeakyRelu(c)",
        "[culprit] y = BatchNormalization(d_x, d_gamma, b, b, b)",
        "[culprit] y = Mul(d_gains, d_x)",
    ],
)
def test_a_negative_shift_cut_names_its_layer_and_shows_the_arithmetic(check, tmp_path, body, fix):
    result = check(layer_model(tmp_path, body, fix, x=2, w=3, gamma=3, gains=3, y=7))
    assert result.status == 1
    assert result.named == [("shift_cut", "error", "culprit")]
    assert "2 + 3 - 7 = -2" in result.prose
    assert "output's position to 5" in result.prose


@pytest.mark.parametrize(("output", "status"), [(10, 0), (11, 1), (-6, 0), (-7, 1)])
def test_the_bounds_of_shift_cut_are_inclusive(check, tmp_path, output, status):
    assert check(layer_model(tmp_path, "y = Conv(d_x, d_w)", x=4, w=6, y=output)).status == status


@pytest.mark.parametrize(
    ("body", "cut", "by_quark", "by_others"),
    [
        ("y = Conv(d_x, d_w)", 17, ["error"], ["error"]),
        ("y = Mul(d_gains, d_x)", 17, [], ["warning"]),
        ("y = Mul(d_gains, d_x)", 32, [], ["warning"]),
        ("y = Mul(d_gains, d_x)", 33, ["warning"], ["warning"] * 2),
        ("y = Mul(d_gains, d_x)", -1, ["error"], ["error"]),
        ("y = MatMul(d_x, d_z)", 40, [], ["warning"]),
    ],
)
def test_quark_holds_only_convolutions_to_a_shift_of_16(check, tmp_path, body, cut, by_quark, by_others):
    path = layer_model(tmp_path, body, x=9, w=9, z=9, gains=9, y=18 - cut)
    assert [found[1] for found in check(path).named] == by_others
    model = onnx.load(path)
    model.producer_name = "quark.onnx"
    onnx.save(model, path)
    assert [found[1] for found in check(path).named] == by_quark


SWISH = "h = HardSigmoid<alpha = 0.16666667>(d_x)  m = Mul(h, factor)" + pair("m", 7) + "y = Mul(d_x, d_m)"


@pytest.mark.parametrize(
    ("code", "body", "healthy", "change"),
    [
        ("shift_bias", "y = Conv(d_x, d_w, d_b)", {"x": 4, "w": 6, "b": 20, "y": 4}, {"b": 21}),
        ("shift_bias", "y = Conv(d_x, d_w, d_b)", {"x": 4, "w": 6, "b": -5, "y": 4}, {"b": -6}),
        (
            "shift_bias",
            "c = Conv(d_x, d_w, d_b) y = LeakyRelu(c)",
            {"x": 4, "w": 6, "b": 10, "y": 4},
            {"b": 11},
        ),
        ("shift_read", "y = Add(d_x, d_z)", {"x": 1, "z": 8, "y": 1}, {"z": 9}),
        ("shift_read", "y = Sub(d_x, d_z)", {"x": 1, "z": 8, "y": 1}, {"z": 9}),
        ("shift_write", "y = Add(d_x, d_z)", {"x": 1, "z": 2, "y": 8}, {"y": 9}),
        ("shift_write", "y = Mul(d_x, d_z)", {"x": 1, "z": 2, "y": 3}, {"y": 4}),
        ("shift_swish", SWISH, {"x": 4, "y": -4}, {"y": -5}),
        ("hard_sigmoid", "y = HardSigmoid<alpha = 0.16666667>(d_x)", {"x": 4, "y": 7}, {"y": 6}),
        ("hard_swish", "y = HardSwish(d_x)", {"x": 1, "y": 8}, {"y": 9}),
        ("alignment", "y = Concat<axis = 1>(d_x, d_z)", {"x": 4, "z": 4, "y": 4}, {"z": 5}),
        ("alignment", "p = GlobalAveragePool(d_x) y = Mul(p, factor)", {"x": 4, "y": 4}, {"y": 5}),
    ],
)
def test_one_step_past_any_other_bound_is_a_warning(check, tmp_path, code, body, healthy, change):
    assert check(layer_model(tmp_path, body, **healthy)).findings == []
    result = check(layer_model(tmp_path, body, **healthy | change))
    assert (result.status, [found[:2] for found in result.named]) == (0, [(code, "warning")])


def test_a_batch_norm_with_float_weights_is_only_suspected(check, tmp_path):
    result = check(layer_model(tmp_path, "[bn] y = BatchNormalization(d_x, gamma, b, b, b)", x=2, y=12))
    assert result.named == [("shift_cut", "warning", "bn")]
    assert "uncertain" in result.prose


def test_scales_that_no_dpu_can_use_are_not_checked_rather_than_rounded(check):
    result = check(CLASSIFIER / "int8.onnx")
    assert result.status == 0
    assert {found["code"] for found in result.findings} == {"not-checked"}
    assert "not a power of two" in result.prose
    assert "Checked 0 layers" in result.prose


def test_power_of_two_scales_per_channel_are_not_checked(check, tmp_path):
    body = "s = Constant<value_floats = [0.5, 0.25]>() q = QuantizeLinear<axis = 0>(w, s) "
    body += "d = DequantizeLinear<axis = 0>(q, s) y = Conv(d_x, d)"
    assert "per channel" in check(layer_model(tmp_path, body, x=2, y=9)).findings[0]["message"]


def test_a_float_model_is_refused(cli):
    result = cli("check", CLASSIFIER / "float.onnx", "--for", "DPU")
    assert (result.status, "float model" in result.err) == (2, True)


@pytest.mark.parametrize(
    "text",
    [
        FIX_INFO,
        "\ufeff" + FIX_INFO.replace("\n", "\r\n"),
        FIX_INFO.replace(" ", "\t"),
        FIX_INFO.replace(" ", ";").replace("\n", ";;\n"),
        "Positions of my network\n\nindex name bits pos\n" + FIX_INFO.replace("\n", "  \n\n"),
    ],
)
def test_fix_info_reads_as_people_save_it(check, tmp_path, text):
    (tmp_path / "Quantize_Info.TXT").write_bytes(text.encode())
    result = check(tmp_path / "Quantize_Info.TXT")
    assert (result.status, result.named) == (1, [("shift_cut", "error", "conv2/a")])
    assert "uncertain" in result.findings[0]["message"]


@pytest.mark.parametrize("line", ["4 conv3 8 2 8", "4 conv3 8 2 8 x", "4 conv3 2 8 -1 8", "conv3 8 2 8 7"])
def test_a_damaged_line_is_refused_by_number(cli, tmp_path, line):
    (tmp_path / "fix_info.txt").write_text(FIX_INFO + line)
    result = cli("check", tmp_path / "fix_info.txt")
    assert (result.status, "Line 5" in result.err) == (2, True)


def test_the_prototxt_tells_a_join_of_three_from_a_convolution(check, tmp_path):
    (tmp_path / "fix_info.txt").write_text(FIX_INFO + "4 join 8 1 8 4 8 1 8 1\n")
    (tmp_path / "deploy.prototxt").write_text(
        """name: "net"  # a comment
        layer { name: "conv2/a" type: "Convolution" bottom: "r" top: "c"
                convolution_param { num_output: 4 weight_filler { type: "xavier" std: 1e-2 } } }
        layer { name: "join" type: "Eltwise" eltwise_param { operation: SUM } }"""
    )
    result = check(tmp_path / "fix_info.txt")
    assert result.named == [("shift_cut", "error", "conv2/a")]
    assert "uncertain" not in result.findings[0]["message"]


def test_without_types_a_line_that_looks_like_a_concat_is_no_error(check, tmp_path):
    (tmp_path / "fix_info.txt").write_text("0 route 8 -1 8 -1 8 -1 8 -1\n")
    assert check(tmp_path / "fix_info.txt").named == [("shift_cut", "warning", "route")]


def varint(number):
    number %= 2**64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, payload):
    return varint(number << 3 | 2) + varint(len(payload)) + payload


def caffemodel(*layers):
    """Caffe's wire format, written without the protobuf library."""
    encoded = field(1, b"net")
    for name, kind, positions in layers:
        fixed = b"".join(varint(5 << 3) + varint(value) for p in positions for value in (8, p))
        blob = field(7, field(5, bytes(64)))
        encoded += field(100, field(1, name.encode()) + field(2, kind.encode()) + blob + field(1100, fixed))
    return encoded


NETWORK = caffemodel(
    ("data", "Input", [-1]),
    ("conv1", "Convolution", [-1, 3, 13, 5]),
    ("bn1", "BatchNorm", [3, 9, 4, 6]),
    ("scale1", "Scale", [-2, 7, 6, 4]),
    ("three", "Concat", [-1, -1, -1, -1]),
)


def test_a_caffemodel_names_stand_alone_batch_norm_and_scale(check, tmp_path):
    (tmp_path / "deploy.caffemodel").write_bytes(NETWORK)
    result = check(tmp_path / "deploy.caffemodel")
    assert result.named == [("shift_cut", "error", "bn1"), ("shift_cut", "error", "scale1")]
    assert "(-2) + 6 - 7 = -3" in result.prose
    assert result.prose.count("fractional bits") == 1


@pytest.mark.parametrize("content", [b"", NETWORK[:-3], caffemodel(("conv1", "Convolution", []))])
def test_a_truncated_or_float_caffemodel_is_refused(cli, tmp_path, content):
    (tmp_path / "deploy.caffemodel").write_bytes(content)
    assert cli("check", tmp_path / "deploy.caffemodel", "--for", "dpu").status == 2


@reusing_fixtures
@given(
    data=st.data(), name=st.sampled_from(["a.txt", "a.caffemodel", "a.prototxt"]), junk=st.binary(max_size=4)
)
def test_no_damage_to_a_caffe_file_gives_a_traceback(cli, tmp_path, data, name, junk):
    prototxt = b'layer { name: "a" type: "Scale" x { y: [1, 2] } fixed_param { fix_info: [8, 1, 8, 2] } }'
    whole = {"a.txt": FIX_INFO.encode(), "a.caffemodel": NETWORK, "a.prototxt": prototxt}[name]
    place = data.draw(st.integers(0, len(whole)))
    (tmp_path / name).write_bytes(whole[:place] + junk + whole[place + 1 :])
    result = cli("check", tmp_path / name)
    assert ("error: " in result.err) == (result.status == 2)


@needs_vendor_samples
def test_the_quark_model_passes_until_one_weight_scale_is_altered(check, tmp_path):
    path = VENDOR_SAMPLES / "mobilenet/quark/model.onnx"
    assert check(path).findings == []
    model = onnx.load(path)
    conv = [node for node in model.graph.node if node.op_type == "Conv"][1]  # a Relu follows it
    weights = next(node for node in model.graph.node if node.output[0] == conv.input[1])
    scale = next(tensor for tensor in model.graph.initializer if tensor.name == weights.input[1])
    scale.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(scale) * np.float32(2**12), scale.name))
    onnx.save(model, tmp_path / "altered.onnx")
    result = check(tmp_path / "altered.onnx")
    assert result.status == 1
    assert [found for found in result.named if found[1] == "error"] == [("shift_cut", "error", conv.name)]


@needs_vendor_samples
def test_xilinx_examples_give_their_known_shifts(check):
    fpn = check(VENDOR_SAMPLES / "vitis/fix_info_fpn_cityscapes.txt")
    assert fpn.findings == []
    assert re.search("67 layers.* from 6 to 13", fpn.prose)
    pix2pix = check(VENDOR_SAMPLES / "vitis/fix_info_pix2pix_maps.txt")
    assert re.search("30 layers.* from 3 to 15", pix2pix.prose)
    assert pix2pix.named == [("shift_bias", "warning", f"conv2d_transpose_{n}") for n in (1, 2, 3)]
    shifts = [re.search(r"= (-\d+), .* (-\d+) to", found["message"]).groups() for found in pix2pix.findings]
    assert shifts == [("-10", "-5"), ("-7", "-1"), ("-5", "-3")]


@needs_vendor_samples
def test_a_real_caffemodel_passes_until_one_position_is_altered(check, tmp_path):
    path = VENDOR_SAMPLES / "vitis/decent/deploy.caffemodel"
    assert re.search("Nothing found. Checked 15 layers.* from 3 to 7", check(path).prose)
    # A position is stored as field 5 twice over: 8 bits, then the position. The second is the output's.
    content = path.read_bytes()
    found = re.search(rb"(\(\x08\([\x00-\x0f]){4}", content)
    (tmp_path / "deploy.caffemodel").write_bytes(
        content[: found.start() + 7] + b"\x28" + content[found.start() + 8 :]
    )
    assert check(tmp_path / "deploy.caffemodel").named[0][:2] == ("shift_cut", "error")
