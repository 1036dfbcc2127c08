"""Each form of quantization is read, explained and changed in its own terms."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import leader, naive_snr, plain_outputs, write_model

import tracediff
from tracediff.base.levels import QuantParams
from tracediff.graph.model import count_bytes

RANDOM = np.random.default_rng(0)
X = [{"x": x} for x in np.float32(RANDOM.normal(size=(8, 16, 32)))]
W = np.float32(RANDOM.normal(size=(32, 32)) / 5)


def write_net(path, nodes, real="float", **weights):
    model = onnx.load(write_model(path, f"g ({real}[16,32] x) => ({real}[16,32] y) {{ {nodes} }}", **weights))
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, path)
    return path


def write_rounded(folder, step, dtype=np.float32):
    """A product whose result is rounded to `step`, in int8."""
    real = "float" if dtype is np.float32 else "float16"
    rounding = "q = QuantizeLinear(h, s, z) d = DequantizeLinear(q, s, z)"
    common = {"real": real, "k": dtype(1.5)}
    return (
        write_net(folder / "f.onnx", "h = Mul(x, k) y = Neg(h)", **common),
        write_net(
            folder / "q.onnx", f"h = Mul(x, k) {rounding} y = Neg(d)", s=dtype(step), z=np.int8(0), **common
        ),
        [{"x": dtype(feed["x"])} for feed in X],
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_new_range_is_tried_and_stays_a_power_of_two(tmp_path, dtype):
    reference, candidate, samples = write_rounded(tmp_path, 2**-7, dtype)
    remedies = tracediff.compare(reference, candidate, samples).remedies
    edit, figure = next(
        (r.plan[0], r.snr_db) for r in remedies if r.verified and r.plan[0].get("dtype") == "int8"
    )
    assert np.log2(edit["scale"]) % 1 == 0
    again = write_rounded(tmp_path, edit["scale"], dtype)[1]
    assert figure == pytest.approx(
        naive_snr(*(plain_outputs(m, samples)[0] for m in (reference, again))), abs=0.3
    )


def test_scales_per_channel_are_the_same_only_if_each_is():
    def per_channel(*scales):
        return QuantParams(np.float32(scales), np.zeros(2, np.float32), "int8", axis=1)

    assert per_channel(1, 2).is_same(per_channel(1, 2))
    assert not per_channel(1, 2).is_same(per_channel(1, 20))


def test_float8_weights_have_one_cause_whether_stored_or_rounded_by_a_node(tmp_path):
    reference = write_net(tmp_path / "f.onnx", "h = MatMul(x, w) y = Neg(h)", w=W)
    rest, zero = (
        "d = DequantizeLinear(q, s, z) h = MatMul(x, d) y = Neg(h)",
        np.zeros((), ml_dtypes.float8_e4m3fn),
    )
    forms = {"": {"q": (W / 64).astype(zero.dtype)}, "q = QuantizeLinear(w, s, z)": {"w": W}}
    for first, held in forms.items():
        candidate = write_net(tmp_path / "q.onnx", f"{first} {rest}", s=np.float32(64), z=zero, **held)
        assert leader(tracediff.compare(reference, candidate, X))[1:] == ("h", "weights")


def write_blocks(path, weights, groups, bits, inputs="x", before="", setting="", **held):
    middle = 2 ** (bits - 1)
    scales = np.stack([np.abs(weights[groups == group]).max(0) / (middle - 1) for group in (0, 1)], 1)
    codes = np.uint8(np.rint(weights.T / scales[:, groups]) + middle)
    codes = (codes if bits == 8 else codes[:, ::2] + 16 * codes[:, 1::2]).reshape(32, 2, -1)
    order = ", , g" if "g" in held else ""
    node = (
        f"com.microsoft.MatMulNBits <K=32, N=32, bits={bits}, block_size=16{setting}> ({inputs}, c, s{order})"
    )
    return write_net(path, f"{before} h = {node} y = Neg(h)", c=codes, s=scales, **held)


def test_blocks_in_the_order_of_g_idx_are_read(tmp_path):
    groups = RANDOM.permutation(32) // 16
    reference = write_net(tmp_path / "f.onnx", "h = MatMul(x, w) y = Neg(h)", w=W)
    candidate = write_blocks(tmp_path / "q.onnx", W, groups, 4, g=np.int32(groups))
    assert leader(tracediff.compare(reference, candidate, X))[1:] == ("h", "weights")


def test_the_input_that_accuracy_level_4_rounds_is_blamed_and_mended(tmp_path):
    gains, weights = np.float32(np.where(np.arange(32) % 16, 1, 300)), W * (np.arange(32) % 16 > 0)[:, None]
    reference = write_net(
        tmp_path / "f.onnx", "b = Mul(x, k) h = MatMul(b, w) y = Neg(h)", w=weights, k=gains
    )
    candidate = write_blocks(
        tmp_path / "q.onnx",
        weights,
        np.arange(32) // 16,
        8,
        "b",
        "b = Mul(x, k)",
        ", accuracy_level=4",
        k=gains,
    )
    report = tracediff.compare(reference, candidate, X)
    if report.verdict.status == "ok":
        pytest.skip("this CPU has no kernel that rounds the input")
    assert leader(report)[1:] == ("h", "coarse")
    assert any("accuracy_level" in remedy.action and remedy.snr_db > 35 for remedy in report.remedies)


def test_int4_takes_half_a_byte():
    assert count_bytes(onnx.numpy_helper.from_array(np.zeros((10, 10), ml_dtypes.int4))) == 50
