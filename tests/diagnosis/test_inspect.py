import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import CLASSIFIER, ROOT, SEGMENTER, VENDOR_SAMPLES, feeds, needs_vendor_samples, write_model

import tracediff
from tracediff.data.traces.statistics import TensorStats

RAMP = ROOT / "sample_models/ramp.png"
PICTURE, OTHER_PICTURE = sorted((SEGMENTER / "images").iterdir())[:2]
IMAGENET = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])


@pytest.fixture
def inspect(cli, tmp_path):
    def run(*arguments):
        result = cli("inspect", *arguments, "--json", tmp_path / "seen.json")
        assert result.status == 0, result.err
        document = json.loads((tmp_path / "seen.json").read_text())
        result.rows = {row["tensor"]: row for row in document["tensors"]}
        result.input = next(iter(document["inputs"]), None)
        result.found = [(found["code"], found["tensor"]) for found in document["findings"]]
        return result

    return run


def pixels(path, size=(64, 64), resample=Image.BILINEAR):
    return np.float32(Image.open(path).convert("RGB").resize(size, resample))


def kneron_dump(folder, radix=None, **tensors):
    """As Dynasty writes it: flat text with no shape, real values, and codes where a radix is given."""
    (folder := folder / "dump").mkdir(exist_ok=True)
    for name, values in tensors.items():
        if name in (radix or {}):
            codes = np.clip(np.rint(values * 2.0 ** radix[name]), -128, 127)
            np.savetxt(folder / f"layer_output_{name}_fx.txt", codes.ravel(), "%d")
            values = codes / 2.0 ** radix[name]
        np.savetxt(folder / f"layer_output_{name}_fl.txt", values.ravel(), "%.6f")
    return folder


def chw(picture):
    return picture.transpose(2, 0, 1)


def test_the_figures_are_those_of_all_samples_together(inspect, tmp_path):
    trace = tracediff.dump(CLASSIFIER / "int8.onnx", feeds(CLASSIFIER, 3), tmp_path / "trace")
    result = inspect(tmp_path / "trace")
    assert list(result.rows) == trace.names
    for name, grid in trace.info.quantizations.items():
        codes = np.stack([trace.read(name, sample) for sample in range(3)])
        real, row = (codes - grid.zero_point) * grid.scale, result.rows[name]
        assert (row["shape"], row["levels"]) == (list(codes.shape[1:]), len(np.unique(codes)))
        assert [row[key] for key in ("min", "max", "step", "zero_share")] == pytest.approx(
            [real.min(), real.max(), grid.scale.item(), np.mean(real == 0)]
        )
    assert inspect(tmp_path / "trace", "--max-memory", "100KB").rows == result.rows


@given(st.lists(st.lists(st.floats(width=32), max_size=8), min_size=1, max_size=4))
def test_a_tally_of_any_values_agrees_with_numpy(samples):
    tally, whole = TensorStats((), "float32"), np.float32([value for sample in samples for value in sample])
    for sample in samples:
        tally.add(np.float32(sample))
    finite = whole[np.isfinite(whole)]
    assert (tally.nans, tally.infinities) == (np.isnan(whole).sum(), np.isinf(whole).sum())
    assert (tally.low, tally.levels.size) == (finite.min(initial=np.inf), len(set(finite.tolist())))
    assert tally.step() is None or tally.step() > 0


@pytest.mark.parametrize(
    "model", [CLASSIFIER / "int8.onnx", SEGMENTER / "int8.onnx", SEGMENTER / "float.onnx"]
)
def test_healthy_models_are_not_called_coarse(inspect, model):
    result = inspect(model, "-i", PICTURE, "--preprocess", "imagenet")
    assert (result.found, result.input["fits"]) == ([], ["imagenet"])


def test_a_quantized_depth_model_that_makes_stairs_of_a_wall_is_coarse(inspect, tmp_path):
    graph = """g (float[1,3,64,64] image) => (float[1,1,64,64] depth) {
        c = Conv(image, w)  q = QuantizeLinear(c, step)  depth = DequantizeLinear(q, step) }"""
    model = write_model(
        tmp_path / "depth.onnx", graph, w=np.ones((1, 3, 1, 1), np.float32), step=np.float32(0.25)
    )
    result = inspect(model, "-i", RAMP, "--preprocess", "yolo")
    assert result.found == [("coarse", "depth")]
    assert (result.rows["depth"]["levels"], result.rows["depth"]["step"]) == (13, 0.25)


@pytest.mark.parametrize(
    "body",
    [
        "a = ArgMax<axis = 1>(image)  y = Cast<to = 1>(a)",
        "g = Greater(image, half)  y = Cast<to = 1>(g)",
        "r = Round(image)  y = Mul(r, half)",
    ],
)
def test_labels_and_masks_are_not_coarse(inspect, tmp_path, body):
    model = write_model(
        tmp_path / "m.onnx", f"g (float[1,3,64,64] image) => (y) {{ {body} }}", half=np.float32(0.5)
    )
    assert inspect(model, "-i", RAMP, "--preprocess", "yolo").found == []


def test_the_kneron_user_learns_that_no_normalisation_fits_and_that_the_output_is_coarse(inspect, tmp_path):
    wall = np.linspace(2, 5, 64)[None].repeat(48, 0)
    noise = np.random.default_rng(0).normal(size=(3, 5000))
    labels = np.random.default_rng(0).integers(0, 9, 300).repeat(20).astype(float)
    tensors = {"input": chw(pixels(RAMP)) / 255 * 11 - 8, "conv1": noise, "labels": labels, "depth": wall}
    dump = kneron_dump(tmp_path, {"input": 4, "conv1": 2, "depth": 2}, **tensors)
    result = inspect(dump)
    assert [result.input[key] for key in ("tensor", "values", "radix", "fits")] == ["input", "real", 4, []]
    assert "No usual normalisation" in result.prose
    assert result.found == [("coarse", "depth")]
    assert (result.rows["depth"]["step"], result.rows["depth"]["levels"]) == (0.25, 13)
    applied = inspect(dump, "-i", RAMP).input["applied"]
    assert applied["mean"] == pytest.approx([255 * 8 / 11] * 3, abs=1)
    assert applied["std"] == pytest.approx([255 / 11] * 3, rel=0.01)


@pytest.mark.parametrize("image", [RAMP, PICTURE])
@pytest.mark.parametrize(
    ("preset", "mean", "std"),
    [
        ("kneron", 128, 256),
        ("tensorflow", 127.5, 127.5),
        ("yolo", 0, 255),
        ("raw", 0, 1),
        ("imagenet", *IMAGENET),
    ],
)
def test_each_preset_is_recovered_from_a_dump_without_shapes(inspect, tmp_path, image, preset, mean, std):
    dump = kneron_dump(tmp_path, input=chw((pixels(image, (80, 48)) - mean) / std))
    result = inspect(dump, "-i", image)
    assert preset in result.input["fits"]
    assert (result.input["applied"]["preset"], result.input["applied"]["bgr"]) == (preset, False)


@pytest.mark.parametrize(
    ("prepare", "words"),
    [
        (lambda p: chw(p[..., ::-1] / 255), "BGR"),
        (lambda p: (p / 255).reshape(3, 64, 64), "NHWC"),
        (lambda p: chw((p - IMAGENET[0] / 255) / (IMAGENET[1] / 255)), "division by 255 is missing"),
        (lambda p: chw(p / 255 / 255), "divided by 255 twice"),
        (lambda p: chw(pixels(OTHER_PICTURE) / 255), "another picture"),
    ],
)
def test_a_mistake_is_named_from_the_original_image(inspect, tmp_path, prepare, words):
    feed = {"image": np.float32(prepare(pixels(PICTURE)))[None]}
    tracediff.dump(SEGMENTER / "float.onnx", [feed], tmp_path / "trace", include=["image"])
    assert words in inspect(tmp_path / "trace", "-i", PICTURE).prose


@pytest.mark.parametrize("order", [chw, np.asarray])
def test_an_unnamed_input_is_found_in_either_order_and_after_another_resize(inspect, tmp_path, order):
    picture = pixels(PICTURE, (100, 75), Image.NEAREST)
    dump = kneron_dump(tmp_path, first=np.arange(300) % 7, rgb=order(picture / 256 - 0.5))
    found = inspect(dump, "-i", PICTURE).input
    assert (found["tensor"], found["applied"]["preset"], found["applied"]["layout"]) == (
        "rgb",
        "kneron",
        "as is",
    )


def test_flags_that_differ_from_what_was_applied_are_pointed_out(inspect, tmp_path):
    dump = kneron_dump(tmp_path, input=chw(pixels(RAMP) / 255))
    assert "not the preprocessing" in inspect(dump, "-i", RAMP, "--preprocess", "kneron").prose
    assert "not the preprocessing" not in inspect(dump, "-i", RAMP, "--preprocess", "yolo").prose


def test_codes_without_a_radix_are_not_taken_for_real_values(inspect, tmp_path):
    np.savetxt(tmp_path / "layer_output_input_fx.txt", chw(pixels(RAMP) - 128).ravel(), "%d")
    result = inspect(tmp_path, "-i", RAMP)
    assert (result.input["values"], result.input["radix"]) == ("codes", None)
    assert "kneron (pixel/256 - 0.5) at radix 8" in result.prose
    assert "at radix 7" in result.prose


def test_the_first_nan_is_pointed_out(inspect, tmp_path):
    graph = "g (float[4] x) => (float[4] y) { r = Sqrt(x)  y = Neg(r) }"
    np.save(tmp_path / "x.npy", np.float32([-1, 0, 4, 9]))
    result = inspect(write_model(tmp_path / "m.onnx", graph), "-i", tmp_path / "x.npy")
    assert result.found == [("overflow", "r")]
    assert [result.rows["y"][key] for key in ("nan_share", "zero_share", "min")] == [0.25, 0.25, -3]
    assert result.input["fits"] is None


def test_a_model_without_inputs_is_refused(cli):
    result = cli("inspect", CLASSIFIER / "float.onnx")
    assert (result.status, "-i" in result.err) == (2, True)


@needs_vendor_samples
def test_a_real_rknn_snapshot_shows_its_normalisation(inspect):
    folder = VENDOR_SAMPLES / "mobilenet"
    for flags in ([], ["--model", folder / "float.onnx"]):
        result = inspect(folder / "rknn/snapshot", *flags)
        assert (result.input["tensor"], result.input["fits"][0], result.found) == ("x", "tensorflow", [])


def test_flags_for_a_dump_are_not_ignored_in_silence(inspect, cli, tmp_path):
    model, trace = CLASSIFIER / "float.onnx", tmp_path / "trace"
    tracediff.dump(model, feeds(CLASSIFIER, 1), trace)
    for source in ([trace], [model, "--random", 1]):
        assert "unused-model" in inspect(*source, "--model", model).err
        result = cli("inspect", *source, "--source-kind", "tidl")
        assert (result.status, "Leave them out" in result.prose) == (2, True)


def test_one_file_of_a_dump_is_enough(inspect, tmp_path):
    folder = kneron_dump(tmp_path, x=np.linspace(-8, 3, 192), y=np.zeros(4))
    rows = inspect(folder / "layer_output_x_fl.txt").rows
    assert {name: (row["min"], row["max"]) for name, row in rows.items()} == {"x": (-8, 3)}


def test_the_json_has_these_fields(inspect, tmp_path):
    tracediff.dump(CLASSIFIER / "float.onnx", feeds(CLASSIFIER, 1), tmp_path / "trace")
    result = inspect(tmp_path / "trace", "-i", min((CLASSIFIER / "images").iterdir()))
    document = json.loads((tmp_path / "seen.json").read_text())
    assert [
        " ".join(part) for part in (document, result.rows["image"], result.input, result.input["applied"])
    ] == [
        "schema sample_count tensors inputs findings warnings",
        "tensor shape dtype min max step levels zero_share nan_share infinite_share",
        "tensor values scale radix fits notes applied",
        "image mean std preset bgr layout resize is_rough",
    ]
