"""Where the comparison itself is wrong, the verdict says so and blames no layer."""

import numpy as np
import onnx
import pytest
from graph_pairs import WITH_RELU, W, X, compare_graphs, write_pair
from onnx import numpy_helper
from support import CLASSIFIER, feeds

import tracediff
from scripts.vendor_dumps import layers_of

FLOAT, INT8 = CLASSIFIER / "float.onnx", CLASSIFIER / "int8.onnx"


def outcome(report):
    assert (report.verdict.culprits, report.remedies) == ([], [])
    return report.verdict.status, report.data.verdict_rule


def write_dump(folder, model, feed):
    """As a board would, without the input."""
    folder.mkdir(parents=True)
    for layer in layers_of(FLOAT, model, feed)[1:]:
        np.save(folder / f"{layer.name.replace('/', '_')}.npy", layer.real)
    return folder


@pytest.mark.parametrize("where", [np.s_[0, 0], np.s_[:]])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nan_in_the_input_has_no_figure(tmp_path, where, value):
    spoiled = X[0]["x"].copy()
    spoiled[where] = value
    report = compare_graphs(tmp_path, WITH_RELU, WITH_RELU, [X[1], {"x": spoiled}])
    assert (outcome(report), report.verdict.snr_db) == (("input", "nan-input"), None)
    assert "#1" in report.verdict.summary


def test_two_sides_that_are_nan_everywhere_do_not_agree(tmp_path):
    report = compare_graphs(tmp_path, "y = Mul(x, k)", "y = Mul(x, k)", k=np.float32(np.nan))
    assert (outcome(report), report.verdict.snr_db) == (("inconclusive", "nan-reference"), None)


def test_nor_do_two_such_dumps(tmp_path):
    for name in ("first.npz", "second.npz"):
        np.savez(tmp_path / name, a=np.full((4, 4), np.nan, np.float32), b=np.full(4, np.nan, np.float32))
    assert tracediff.compare(tmp_path / "first.npz", tmp_path / "second.npz").verdict.status == "inconclusive"


def test_a_threshold_that_is_no_number_is_refused(cli):
    assert cli("compare", FLOAT, INT8, "--random", 1, "--fail-under", "nan").status == 2


@pytest.mark.parametrize("frame", [1, 2, 3])
def test_a_dump_of_another_frame(tmp_path, frame):
    samples = feeds(CLASSIFIER)
    report = tracediff.compare(
        FLOAT, write_dump(tmp_path / "d", onnx.load(INT8), samples[frame]), samples[:1]
    )
    assert outcome(report) == ("input", "other-frame")


def test_a_dump_of_frames_in_another_order(tmp_path):
    samples = feeds(CLASSIFIER, 3)
    for number, feed in enumerate([samples[0], samples[2], samples[1]]):
        write_dump(tmp_path / f"d/{number}", onnx.load(INT8), feed)
    assert outcome(tracediff.compare(FLOAT, tmp_path / "d", samples)) == ("input", "other-order")


def with_noise(size, only=None):
    model, random = onnx.load(FLOAT), np.random.default_rng(0)
    for tensor in (
        tensor for tensor in model.graph.initializer if tensor.dims[1:] and only in (None, tensor.name)
    ):
        values = numpy_helper.to_array(tensor)
        noisy = values + size * values.std() * random.standard_normal(values.shape)
        tensor.CopyFrom(numpy_helper.from_array(np.float32(noisy), tensor.name))
    return model


def test_wrong_weights_in_a_dumps_first_layer_are_still_blamed(tmp_path):
    samples = feeds(CLASSIFIER, 1)
    report = tracediff.compare(
        FLOAT, write_dump(tmp_path / "d", with_noise(2, "stem.conv.weight"), samples[0]), samples
    )
    assert (report.verdict.status, report.rows[0].tensor.startswith("/stem/")) == ("localized", True)


@pytest.mark.slow
@pytest.mark.parametrize("size", [0.3, 2])
def test_a_float_model_from_another_checkpoint(size):
    report = tracediff.compare(with_noise(size), INT8, feeds(CLASSIFIER, 2))
    assert outcome(report) == ("inconclusive", "other-weights")


def test_swapped_sides():
    report = tracediff.compare(CLASSIFIER / "int8_broken.onnx", FLOAT, feeds(CLASSIFIER, 2))
    assert outcome(report) == ("inconclusive", "swapped")
    assert "swapped" in tracediff.compare(INT8, FLOAT, feeds(CLASSIFIER, 2)).verdict.summary


def test_a_candidate_with_no_quantization_is_said_to_have_none():
    assert "no quantization" in tracediff.compare(FLOAT, FLOAT, feeds(CLASSIFIER, 1)).verdict.summary
    assert "no quantization" not in tracediff.compare(INT8, INT8, feeds(CLASSIFIER, 1)).verdict.summary


def test_a_dump_of_a_random_model(tmp_path, random):
    body = "a = MatMul(x, u) n = RandomNormalLike(a) b = Add(a, n) y = MatMul(b, v)"
    model, a = write_pair(tmp_path, "float[64,16] y", body, body)[0], X[0]["x"] @ W["u"]
    b = a + np.float32(random.standard_normal(a.shape))
    np.savez(tmp_path / "dump.npz", a=a, b=b, y=b @ W["v"])
    report = tracediff.compare(model, tmp_path / "dump.npz", X[:1])
    assert (outcome(report), report.layers.share.sum() < 0.01) == (("inconclusive", "random"), True)
