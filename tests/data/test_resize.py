"""Images are resized as the libraries do that models are evaluated with, and a dump's own way is recognised."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import CLASSIFIER, ROOT, warning_codes

import tracediff
from tracediff import Preprocessing, TracediffError
from tracediff.data.inputs.images import load_image, load_pixels, parse_resize
from tracediff.graph.model import InputSpec

LIBRARIES = ["opencv-python-headless==5.1.0.95", "torchvision==0.28.0", "ultralytics==8.4.190"]
FLOAT = CLASSIFIER / "float.onnx"


def spec(height, width):
    return InputSpec("x", np.dtype(np.float32), (1, 3, height, width))


def save_noise(path, height, width, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(path)
    return pixels


def install_libraries():
    """Install them apart and without their dependencies, which would replace torch with a CUDA build."""
    from scripts.benchmarks.helpers.real_models import find_cache

    folder = find_cache() / "-".join(LIBRARIES).replace("==", "-")
    if not folder.is_dir():
        partial = folder.with_name("libraries.partial")
        pip = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--upgrade",
            "--target",
            partial,
        ]
        subprocess.run([*pip, *LIBRARIES], check=True)
        partial.rename(folder)
    return folder


@pytest.mark.downloads
def test_each_resize_gives_the_real_librarys_pixels(tmp_path, random):
    cases = [((375, 500), (224, 224), 256), ((500, 333), (224, 224), 232), ((1080, 1920), (640, 640), 700)]
    cases += [((128, 96), (64, 48), 96), ((64, 64), (64, 64), 64), ((3, 400), (32, 32), 40)]
    cases += [(*random.integers(8, 300, (2, 2)).tolist(), int(random.integers(8, 300))) for _ in range(60)]
    for number, (own, _, _) in enumerate(cases):
        save_noise(tmp_path / f"{number}.png", *own, seed=number)
    (tmp_path / "cases.json").write_text(
        json.dumps([(f"{n}.png", *case[1:]) for n, case in enumerate(cases)])
    )
    settings = {"PYTHONPATH": str(install_libraries()), "YOLO_CONFIG_DIR": str(tmp_path)}
    settings |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}  # or Ultralytics goes online at import
    subprocess.run(
        [sys.executable, ROOT / "tests/resize_oracles.py", tmp_path], env=os.environ | settings, check=True
    )
    for number, (_, size, shorter) in enumerate(cases):
        expected, image = np.load(tmp_path / f"{number}.npz"), tmp_path / f"{number}.png"
        for resize in ("opencv", f"torchvision:{shorter}", "ultralytics"):
            found = load_pixels(image, spec(*size), resize)
            np.testing.assert_array_equal(found, expected[resize.partition(":")[0]], f"{resize} {number}")
        found = load_image(image, spec(*size), Preprocessing("caffe", resize="opencv"))
        np.testing.assert_allclose(found, expected["caffe"][0], atol=1e-4)


@given(st.tuples(*[st.integers(1, 40)] * 4))
def test_opencvs_filter_is_plain_bilinear_interpolation(sizes):
    height, width, *size = sizes
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    expected = pixels.astype(float)
    for axis, new in enumerate(size):
        old = expected.shape[axis]
        places = (np.arange(new) + 0.5) * old / new - 0.5
        expected = np.apply_along_axis(
            lambda line, at: np.interp(at, range(len(line)), line), axis, expected, places
        )
    found = parse_resize("opencv").apply(Image.fromarray(pixels), tuple(size))
    np.testing.assert_allclose(found, expected, atol=1)


@pytest.mark.parametrize(
    ("resize", "sides"), [("torchvision", 28), ("Torchvision:32", None), ("torchvision:28x28", None)]
)
def test_torchvision_keeps_seven_eighths_of_the_shorter_side(tmp_path, resize, sides):
    pixels = save_noise(tmp_path / "a.png", 32, 48)
    np.testing.assert_array_equal(
        load_pixels(tmp_path / "a.png", spec(sides, sides), resize), pixels[2:30, 10:38]
    )


def test_ultralytics_puts_the_odd_row_of_padding_last(tmp_path):
    pixels = save_noise(tmp_path / "a.png", 5, 8)
    expected = np.pad(pixels, [(1, 2), (0, 0), (0, 0)], constant_values=114)
    np.testing.assert_array_equal(load_pixels(tmp_path / "a.png", spec(8, 8), "ultralytics"), expected)


@pytest.mark.parametrize("bgr", [False, True])
def test_caffes_preset_is_bgr_less_its_means(tmp_path, bgr):
    pixels = save_noise(tmp_path / "a.png", 4, 4)
    found = load_image(tmp_path / "a.png", spec(4, 4), Preprocessing("Caffe", bgr=bgr))
    np.testing.assert_allclose(
        found.transpose(1, 2, 0), pixels[..., ::-1] - [103.939, 116.779, 123.68], atol=1e-4
    )


@given(st.lists(st.sampled_from(["torchvision", "crop", ":", "x", " ", "0", "7", "9" * 5000, "²", "-"])))
def test_any_text_is_a_resize_or_gets_a_message(words):
    try:
        parse_resize("".join(words))
    except TracediffError as error:
        assert "--resize" in str(error)


@pytest.fixture(scope="module")
def photograph(tmp_path_factory):
    """Larger than the model's input, not square, and with fine detail."""
    path = tmp_path_factory.mktemp("photograph") / "a.png"
    scene = np.asarray(Image.open(CLASSIFIER / "images/03.png").resize((301, 230)))
    Image.fromarray(
        np.uint8((scene + np.random.default_rng(0).normal(0, 30, scene.shape)).clip(0, 255))
    ).save(path)
    return path


def dump_on_board(folder, model, photograph, resize, has_input):
    preprocessing = Preprocessing("imagenet", resize=resize)
    trace = tracediff.dump(CLASSIFIER / model, photograph, folder, preprocessing=preprocessing)
    trace.names = [name for name in trace.names if has_input or not name.startswith("image")]
    return trace


@pytest.mark.parametrize("has_input", [False, True])
@pytest.mark.parametrize("resize", ["opencv", "torchvision", "ultralytics", "crop"])
def test_the_candidates_resize_is_named_instead_of_its_first_layer(tmp_path, photograph, resize, has_input):
    trace = dump_on_board(tmp_path / "t", "int8.onnx", photograph, resize, has_input)
    report = tracediff.compare(FLOAT, trace, photograph, preprocessing="imagenet")
    assert (report.verdict.status, report.rows[0].cause) == ("input", "input")
    assert f"--resize {resize}." in report.verdict.summary
    again = tracediff.compare(
        FLOAT, trace, photograph, preprocessing=Preprocessing("imagenet", resize=resize)
    )
    assert again.verdict.status != "input"
    assert "other-resize" not in warning_codes(again)


def test_a_faulty_first_layer_is_not_excused_by_a_resize(tmp_path, photograph):
    model = onnx.load(FLOAT)
    first = next(node for node in model.graph.node if node.op_type == "Conv")
    weights = next(tensor for tensor in model.graph.initializer if tensor.name == first.input[1])
    values = onnx.numpy_helper.to_array(weights)
    weights.CopyFrom(
        onnx.numpy_helper.from_array(np.where(abs(values) < values.std(), 0, values), weights.name)
    )
    onnx.save(model, tmp_path / "faulty.onnx")
    trace = dump_on_board(tmp_path / "t", tmp_path / "faulty.onnx", photograph, "stretch", has_input=False)
    report = tracediff.compare(FLOAT, trace, photograph, preprocessing="imagenet")
    assert (report.verdict.status, report.rows[0].tensor) == ("localized", first.output[0])
    assert "other-resize" not in warning_codes(report)
