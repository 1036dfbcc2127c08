"""Wrong preprocessing is named in the user's words, whether or not the candidate's input can be seen."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image
from support import CLASSIFIER, SEGMENTER, feeds

import tracediff

MEAN = np.float32([123.675, 116.28, 103.53]).reshape(3, 1, 1)
STD = np.float32([58.395, 57.12, 57.375]).reshape(3, 1, 1)


def imagenet(pixels):
    return (pixels - MEAN) / STD


# name: (from channels-first pixels to the wrong input, words that the verdict must hold)
MISTAKES = {
    "bgr": (lambda p: imagenet(p[::-1]), ["BGR"]),
    "bgr after normalising": (lambda p: imagenet(p)[::-1], ["BGR"]),
    "missing 255": (lambda p: (p - MEAN / 255) / (STD / 255), ["255 is missing", "123.675, 116.28, 103.53"]),
    "doubled 255": (lambda p: imagenet(p / 255), ["255 twice"]),
    "nhwc": (lambda p: imagenet(p).transpose(1, 2, 0).reshape(p.shape), ["NHWC data is read as NCHW"]),
    "twice": (lambda p: imagenet(imagenet(p)), ["normalised twice"]),
    "other preset": (lambda p: p / 127.5 - 1, ["tensorflow", "58.395, 57.12, 57.375"]),
    "raw": (lambda p: p, ["not normalised"]),
    "several": (lambda p: (p[::-1] / 255).transpose(1, 2, 0).reshape(p.shape), ["yolo", "BGR", "NHWC"]),
    "gain and offset": (lambda p: imagenet(p) * np.float32([[[2]], [[1]], [[0.5]]]) + 0.7, ["2, 1, 0.5"]),
}
KEYWORDS = ("BGR", "NHWC", "twice", "is missing")


def pixels(folder, count=2):
    return [np.rint(feed["image"][0] * STD + MEAN) for feed in feeds(folder, count)]


def dumped(folder, model, pictures, path, **options):
    return tracediff.dump(folder / model, [{"image": np.float32(p)[None]} for p in pictures], path, **options)


def assert_named(report, words):
    assert report.verdict.status == "input"
    assert report.rows[0].cause == "input"
    for word in words:
        assert word in report.verdict.summary
    for word in KEYWORDS:
        assert (word in report.verdict.summary) == any(word in wanted for wanted in words)


@pytest.mark.parametrize(
    ("folder", "model"),
    [(CLASSIFIER, "int8.onnx"), pytest.param(SEGMENTER, "float.onnx", marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_in_the_input_is_named(folder, model, mistake, tmp_path):
    wrong, words = MISTAKES[mistake]
    candidate = dumped(folder, model, map(wrong, pixels(folder)), tmp_path / "t")
    report = tracediff.compare(folder / "float.onnx", candidate, feeds(folder, 2))
    assert_named(report, words)
    assert "different-inputs" in {notice.code for notice in report.warnings}


@pytest.mark.parametrize("folder", [CLASSIFIER, SEGMENTER])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_from_the_first_layer_when_the_input_was_not_dumped(folder, mistake, tmp_path):
    wrong, words = MISTAKES[mistake]
    candidate = dumped(folder, "float.onnx", map(wrong, pixels(folder, 1)), tmp_path / "t")
    candidate.names.remove("image")
    assert_named(tracediff.compare(folder / "float.onnx", candidate, feeds(folder, 1)), words)


@pytest.mark.slow
@pytest.mark.parametrize("folder", [CLASSIFIER, SEGMENTER])
def test_another_crop_is_told_from_another_picture(folder, tmp_path):
    first, second = pixels(folder)
    image = Image.fromarray(np.uint8(first).transpose(1, 2, 0))
    cropped = np.float32(image.resize((64, 64), box=(4, 4, 60, 60))).transpose(2, 0, 1)
    for name, picture in (("resize or crop", cropped), ("another picture", second)):
        candidate = dumped(folder, "int8.onnx", [imagenet(picture)], tmp_path / name)
        assert_named(tracediff.compare(folder / "float.onnx", candidate, feeds(folder, 1)), [name])


@pytest.mark.slow
@pytest.mark.parametrize(("factor", "cause"), [(0.2, "clipping"), (40, "coarse")])
@pytest.mark.parametrize("folder", [CLASSIFIER, SEGMENTER])
def test_input_quantization_is_never_called_a_mistake(folder, factor, cause, tmp_path):
    model = onnx.load(folder / "int8.onnx")
    scale = next(tensor for tensor in model.graph.initializer if tensor.name == "image_scale")
    scale.CopyFrom(numpy_helper.from_array(np.float32(numpy_helper.to_array(scale) * factor), scale.name))
    onnx.save(model, tmp_path / "q.onnx")
    options = tracediff.RunOptions(opt_level="none")
    trace = tracediff.dump(tmp_path / "q.onnx", feeds(folder, 2), tmp_path / "t", options=options)
    trace.names.remove("image")  # as in a vendor's dump, which holds only the quantized input
    for candidate in (tmp_path / "q.onnx", trace):
        report = tracediff.compare(folder / "float.onnx", candidate, feeds(folder, 2), options=options)
        assert report.verdict.status != "input"
        assert (report.rows[0].tensor, report.rows[0].cause) == ("image", cause)


def with_preprocessing(path, mean, std):
    """The classifier, taking raw pixels under the same input name."""
    model = onnx.load(CLASSIFIER / "float.onnx")
    nodes = [
        helper.make_node("Sub", ["image", "mean"], ["centred"]),
        helper.make_node("Div", ["centred", "std"], ["x"]),
    ]
    for node in model.graph.node:
        node.input[:] = ["x" if name == "image" else name for name in node.input]
    model.graph.node.extend(nodes)
    model.graph.initializer.extend(
        [numpy_helper.from_array(mean, "mean"), numpy_helper.from_array(std, "std")]
    )
    onnx.save(model, path)
    return path


IMAGE = ("-i", CLASSIFIER / "images/00.png", "--preprocess", "imagenet")


@pytest.mark.parametrize("speed", [[], ["--fast"]])
def test_right_preprocessing_built_into_the_candidate_is_ok(cli, tmp_path, speed):
    candidate = with_preprocessing(tmp_path / "m.onnx", MEAN, STD)
    result = cli(
        "compare", CLASSIFIER / "float.onnx", candidate, *IMAGE, "--candidate-preprocess", "raw", *speed
    )
    assert result.out.startswith("OK")
    assert not result.err


def test_a_model_that_normalises_itself_warns_of_normalised_values(cli, tmp_path):
    candidate = with_preprocessing(tmp_path / "m.onnx", MEAN, STD)
    assert "normalised-twice" in cli("compare", candidate, candidate, *IMAGE).err
    result = cli("compare", CLASSIFIER / "float.onnx", candidate, *IMAGE)
    assert "The candidate's input is not the reference's: it is normalised twice" in result.prose


def test_statistics_in_zero_to_one_units_get_a_warning(cli):
    model = CLASSIFIER / "float.onnx"
    result = cli(
        "compare", model, model, *IMAGE[:2], "--mean", "0.485,0.456,0.406", "--std", "[0.229, 0.224, 0.225]"
    )
    assert "--mean 123.675,116.28,103.53 --std 58.395,57.12,57.375" in result.err


@pytest.mark.parametrize("folder", [CLASSIFIER, SEGMENTER])
def test_wrong_units_and_bgr_built_into_an_openvino_model(cli, folder, tmp_path):
    pytest.importorskip("openvino")
    from tracediff.backends.openvino import import_openvino

    openvino = import_openvino()
    builder = openvino.preprocess.PrePostProcessor(openvino.Core().read_model(folder / "float.onnx"))
    builder.input().tensor().set_layout(openvino.Layout("NCHW"))
    builder.input().preprocess().reverse_channels().mean([0.485, 0.456, 0.406]).scale([0.229, 0.224, 0.225])
    openvino.save_model(builder.build(), tmp_path / "m.xml")
    result = cli(
        *("compare", folder / "float.onnx", tmp_path / "m.xml", "-i", folder / "images/00.png"),
        *("--preprocess", "imagenet", "--candidate-preprocess", "raw"),
    )
    assert result.out.startswith("INPUT")
    for words in ("255", "BGR", "mean 123.675, 116.28, 103.53 and scale 58.395, 57.12, 57.375"):
        assert words in result.prose


def test_a_candidate_that_was_fed_zeros_is_told_so(tmp_path):
    candidate = dumped(CLASSIFIER, "int8.onnx", [np.zeros((3, 64, 64))], tmp_path / "t")
    assert_named(
        tracediff.compare(CLASSIFIER / "float.onnx", candidate, feeds(CLASSIFIER, 1)), ["it is all 0"]
    )


def test_an_input_that_the_candidate_preprocesses_cannot_be_shown_as_a_layer(cli, tmp_path):
    models = CLASSIFIER / "float.onnx", with_preprocessing(tmp_path / "m.onnx", MEAN, STD)
    result = cli("compare", *models, *IMAGE, "--candidate-preprocess", "raw", "--layer", "image")
    assert (result.status, "not a paired tensor" in result.err) == (2, True)
