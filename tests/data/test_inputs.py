import base64
import io
import json
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper
from PIL import Image
from support import CLASSIFIER, feeds, write_model

import tracediff
from tracediff import Preprocessing, TracediffError
from tracediff.base.errors import collect_warnings
from tracediff.data.inputs.finding import find_inputs
from tracediff.data.inputs.samples import random_inputs
from tracediff.graph.model import InputSpec

X = np.arange(6, dtype=np.float32).reshape(1, 2, 3)
ONE = [InputSpec("x", np.dtype(np.float32), (1, 2, 3))]
TWO = [*ONE, InputSpec("a=b", np.dtype(np.int64), (None,))]
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def fed(given, specs=ONE, **preprocessing):
    inputs = find_inputs(given, Preprocessing(**preprocessing))
    return [inputs.feed(index, specs) for index in range(len(inputs))]


def write_test_data_set(folder, *arrays):
    folder.mkdir()
    for index, array in enumerate(arrays):
        (folder / f"input_{index}.pb").write_bytes(numpy_helper.from_array(array).SerializeToString())


def write_npy(path, array):
    with path.open("wb") as file:
        np.save(file, array)


FORMS = {
    "a.npy": lambda path: write_npy(path, X),
    "unbatched.NPY": lambda path: write_npy(path, X[0]),
    "fortran.npy": lambda path: write_npy(path, np.asfortranarray(X)),
    "big_endian.npy": lambda path: write_npy(path, X.astype(">f4")),
    "double.npy": lambda path: write_npy(path, X.astype(np.float64)),
    "a.npz": lambda path: np.savez_compressed(path, x=X),
    "unnamed.npz": lambda path: np.savez(path, X),
    "a.bin": X.tofile,
    "a=1.raw": X.tofile,
    "test_data_set_0": lambda path: write_test_data_set(path, X),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_sample_gives_the_same_feed(tmp_path, name):
    FORMS[name](tmp_path / name)
    for path in (tmp_path / name, tmp_path, f"x={tmp_path / name}"):
        (feed,) = fed(path)
        np.testing.assert_array_equal(feed["x"], X, strict=True)


def test_a_folder_is_read_in_natural_order_without_its_other_files(tmp_path):
    for number in (10, 2, 1):
        np.save(tmp_path / f"frame{number}.npy", X + number)
    for other in ("labels.txt", "._frame1.npy"):
        (tmp_path / other).write_text("not a sample")
    assert [feed["x"].min() for feed in fed([tmp_path, tmp_path / "frame2.npy"])] == [1, 2, 10, 2]


def test_several_inputs_come_from_named_paths_an_npz_or_a_test_data_set(tmp_path):
    ids = np.arange(4)
    (tmp_path / "xs").mkdir()
    for number in range(2):
        np.save(tmp_path / f"xs/{number}.npy", X)
    np.save(tmp_path / "ids.npy", ids.astype(np.int32))
    np.savez(tmp_path / "both.npz", **{"x": X, "a=b": ids})
    write_test_data_set(tmp_path / "test_data_set_0", X, ids)
    named = [f"x={tmp_path}/xs", f"a=b={tmp_path}/ids.npy"]
    samples = fed(named, TWO) + fed([tmp_path / "both.npz", tmp_path / "test_data_set_0"], TWO)
    assert len(samples) == 4
    for feed in samples:
        np.testing.assert_array_equal(feed["x"], X, strict=True)
        np.testing.assert_array_equal(feed["a=b"], ids, strict=True)
    with pytest.raises(TracediffError, match="holds one tensor"):
        fed(tmp_path / "ids.npy", TWO)
    with pytest.raises(TracediffError, match="2 for x, 3 for a=b"):
        fed([*named, named[1], named[1]], TWO)


def test_a_raw_file_of_the_wrong_size_is_refused(tmp_path):
    X.astype(np.float16).tofile(tmp_path / "x.bin")
    with pytest.raises(TracediffError, match=r"takes 24 bytes, but .* has 12"):
        fed(tmp_path / "x.bin")


def test_integers_that_do_not_fit_the_input_are_refused():
    with pytest.raises(TracediffError, match="Wrong dtype"):
        fed({"x": np.array([300])}, [InputSpec("x", np.dtype(np.uint8), (1,))])


def test_random_inputs_repeat_and_carry_a_warning():
    first, second = ([random_inputs(2).feed(index, TWO)["x"] for index in range(2)] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert not np.array_equal(*first)
    assert [notice.code for notice in random_inputs(1).warnings] == ["random-inputs"]


@pytest.fixture
def image(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    return tmp_path / "a.png"


def picture(*shape, dtype=np.float32):
    return [InputSpec("x", np.dtype(dtype), shape)]


@pytest.mark.parametrize(
    ("flags", "oracle"),
    [
        ("--preprocess imagenet", lambda p: (p / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        ("--preprocess TensorFlow", lambda p: p / 127.5 - 1),
        ("--preprocess kneron", lambda p: p / 256 - 0.5),
        ("--preprocess yolo", lambda p: p / 255),
        ("--preprocess raw", lambda p: p),
        ("--mean 10,20,30 --std 2,4,8", lambda p: (p - [10, 20, 30]) / [2, 4, 8]),
        ("--mean 128 --scale 0.0078125", lambda p: (p - 128) * 0.0078125),
        ("--mean 10,20,30 --bgr", lambda p: p[..., ::-1] - [10, 20, 30]),
    ],
)
def test_preprocessing_matches_numpy(cli, tmp_path, image, flags, oracle):
    model = write_model(tmp_path / "m.onnx", "g (float[N,3,4,6] x) => (float[N,3,4,6] y) { y = Neg(x) }")
    result = cli("dump", model, "-i", image, "-o", tmp_path / "t", *flags.split())
    assert (result.status, result.err) == (0, "")
    expected = oracle(PIXELS.astype(np.float64)).transpose(2, 0, 1)[None]
    np.testing.assert_allclose(tracediff.open_trace(tmp_path / "t").read("x"), expected, atol=1e-5)


def test_an_image_takes_the_inputs_layout_type_and_colours(image):
    (feed,) = fed(image, picture(1, None, None, 3, dtype=np.uint8))
    np.testing.assert_array_equal(feed["x"], PIXELS[None], strict=True)
    (feed,) = fed(image, picture(1, 1, 4, 6), preset="raw")
    np.testing.assert_allclose(feed["x"][0, 0], PIXELS @ [0.299, 0.587, 0.114], atol=0.51)


def fed_pixels(path):
    with collect_warnings() as warnings:
        (feed,) = fed(path, [InputSpec("x", np.dtype(np.uint8), (4, 6, 3))])
    return feed["x"].tolist(), [warning.code for warning in warnings]


@pytest.mark.parametrize(("mode", "ink"), [("RGBA", 0), ("LA", 0), ("RGBA", 255)])
def test_a_drawing_on_a_transparent_ground_stays_visible(tmp_path, mode, ink):
    alpha = PIXELS[..., :1]
    drawing = Image.fromarray(np.dstack([np.full_like(PIXELS, ink), alpha]))
    drawing.convert(mode).save(tmp_path / "a.png")
    expected = (alpha if ink else 255 - alpha).repeat(3, -1)
    assert fed_pixels(tmp_path / "a.png") == (expected.tolist(), ["transparent-image"])


@pytest.mark.parametrize(("alpha", "warnings"), [(255, []), (9, ["transparent-image"])])
def test_a_picture_with_transparency_keeps_its_colours(tmp_path, alpha, warnings):
    Image.fromarray(np.dstack([PIXELS, np.full((4, 6), alpha, np.uint8)])).save(tmp_path / "a.png")
    assert fed_pixels(tmp_path / "a.png") == (PIXELS.tolist(), warnings)


def save_in_16_bits(path, values):
    """Pillow writes no such colour."""

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    rows = [row.astype(">u2").tobytes() for row in values]
    header = b"IHDR" + struct.pack(">II5B", 6, 4, 16, 2, 0, 0, 0)
    chunks = [header, b"IDAT" + zlib.compress(b"".join(b"\0" + row for row in rows)), b"IEND"]
    png, ppm = b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)), b"P6 6 4 65535\n" + b"".join(rows)
    path.write_bytes(png if path.suffix == ".png" else ppm)
    return path


@pytest.mark.parametrize("name", ["a.png", "a.ppm"])
def test_16_bit_colour_is_read_unless_it_holds_only_12_bits(tmp_path, name):
    assert fed_pixels(save_in_16_bits(tmp_path / name, np.int32(PIXELS) * 257)) == (PIXELS.tolist(), [])
    with pytest.raises(TracediffError, match="12-bit camera"):
        fed_pixels(save_in_16_bits(tmp_path / name, np.int32(PIXELS) * 16))


def test_an_image_is_stretched_cropped_or_letterboxed(image):
    def resized(height, width, how):
        return fed(image, picture(1, height, width, 3), preset="raw", resize=how)[0]["x"][0]

    stretched = Image.fromarray(PIXELS).resize((3, 8), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(resized(8, 3, "stretch"), stretched)
    np.testing.assert_array_equal(resized(None, None, "8x3"), stretched)
    np.testing.assert_array_equal(resized(4, 4, "crop"), PIXELS[:, 1:5])
    boxed = np.pad(PIXELS, [(1, 1), (0, 0), (0, 0)], constant_values=114)
    np.testing.assert_array_equal(resized(6, 6, "letterbox"), boxed)


@pytest.mark.parametrize(
    ("preprocessing", "message"),
    [
        ({}, "never guessed"),
        ({"preset": "darknet"}, "Choose from imagenet"),
        ({"std": (2,), "scale": (2,)}, "more than one normalisation"),
        ({"std": (0,)}, "cannot hold 0"),
        ({"mean": (1, 2)}, "has 3 channels"),
        ({"preset": "raw", "resize": "big"}, "Cannot read --resize"),
        ({"preset": "raw", "resize": "9x9"}, "Wrong shape"),
    ],
)
def test_bad_preprocessing_is_refused(image, preprocessing, message):
    with pytest.raises(TracediffError, match=message):
        fed(image, picture(1, 3, 4, 6), **preprocessing)


def test_statistics_in_the_wrong_units_are_warned_of(image):
    (notice,) = find_inputs(image, Preprocessing(mean=(0.5,), std=(0.25,))).warnings
    assert "--mean 127.5 --std 63.75" in notice.message


def test_preprocessing_that_no_image_uses_is_warned_of():
    inputs = find_inputs({"x": X}, Preprocessing(preset="yolo"))
    with collect_warnings() as warnings:
        np.testing.assert_array_equal(inputs.feed(0, ONE)["x"], X)
    assert [notice.code for notice in warnings] == ["unused-preprocessing"]


def whole_files():
    streams = {name: io.BytesIO() for name in ("a.npy", "a.npz", "a.png")}
    array = PIXELS[None].astype(np.float32)
    np.save(streams["a.npy"], array)
    np.savez_compressed(streams["a.npz"], x=array)
    Image.fromarray(PIXELS).save(streams["a.png"], "png")
    tensor = numpy_helper.from_array(array, "x").SerializeToString()
    return {name: stream.getvalue() for name, stream in streams.items()} | {"input_0.pb": tensor}


@pytest.mark.parametrize(("name", "whole"), whole_files().items(), ids=whole_files())
@given(st.data())
def test_a_damaged_sample_is_read_or_refused_with_a_message(tmp_path_factory, name, whole, data):
    damaged = bytearray(whole)
    for _ in range(data.draw(st.integers(1, 3))):
        damaged[data.draw(st.integers(-130, 130)) % len(whole)] = data.draw(st.integers(0, 255))
    path = tmp_path_factory.mktemp("sample") / name
    path.write_bytes(damaged[: data.draw(st.none() | st.integers(0, len(whole)))])
    try:
        (feed,) = fed(path.parent, picture(1, 4, 6, 3), preset="raw")
    except TracediffError as error:
        assert path.parent.name in str(error) or name in str(error)
    else:
        assert feed["x"].shape == (1, 4, 6, 3)


@pytest.mark.parametrize("value", [127.5, [127.5], np.array([127.5]), np.float32(127.5)])
def test_a_mean_may_be_a_number_or_an_array(value):
    assert Preprocessing(mean=value, std=value) == Preprocessing(mean=(127.5,), std=(127.5,))


@pytest.mark.parametrize("command", ["fix", "check"])
def test_every_command_takes_polygraphys_inputs(cli, tmp_path, command):
    file = io.BytesIO()
    np.save(file, feeds(CLASSIFIER, 1)[0]["image"])
    (tmp_path / "in.json").write_text(
        json.dumps([{"image": {"array": base64.b64encode(file.getvalue()).decode()}}])
    )
    more = {
        "fix": [CLASSIFIER / "int8.onnx", "--target-snr", 5, "-o", tmp_path / "q.onnx"],
        "check": ["--for", "fp16"],
    }
    assert cli(command, CLASSIFIER / "float.onnx", *more[command], "-i", tmp_path / "in.json").status == 0
