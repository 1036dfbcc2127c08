"""Sound files become a model's waveform."""

from pathlib import Path

import numpy as np
import pytest
from support import write_model

import tracediff
from tracediff import Preprocessing, TracediffError
from tracediff.base.errors import collect_warnings
from tracediff.data.inputs.finding import find_inputs
from tracediff.graph.model import InputSpec

soundfile = pytest.importorskip("soundfile")

CODES = np.arange(1, 41, dtype=np.int16) * 256
WAVE = CODES / 32768


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("a.wav", CODES, 16000)


def spec(name, shape, dtype=np.float32):
    return InputSpec(name, np.dtype(dtype), shape)


def fed(*specs, given="a.wav", **settings):
    with collect_warnings() as warnings:
        inputs = find_inputs(given, Preprocessing(**settings)).adapt(specs)
        feeds = [inputs.feed(sample, specs) for sample in range(len(inputs))]
    return dict(zip(inputs.labels, feeds, strict=True)), {own.code for own in [*inputs.warnings, *warnings]}


@pytest.mark.parametrize("shape", [(None,), (None, None), (1, 1, None), (None, None, 1), (1, 40), None])
def test_a_whole_file_fits_any_layout_and_its_rate_is_said(shape):
    feeds, warnings = fed(spec("x", shape))
    assert (feeds["a.wav"]["x"].ravel().tolist(), warnings) == (WAVE.tolist(), {"sound-rate"})


@pytest.mark.parametrize(
    ("name", "subtype"), [("b.WAV", "PCM_U8"), ("b.wav", "PCM_24"), ("b.wav", "FLOAT"), ("音.flac", "PCM_16")]
)
def test_every_encoding_gives_the_same_values(name, subtype):
    soundfile.write(name, np.column_stack([2 * WAVE, 0 * WAVE]), 16000, subtype)
    feeds, warnings = fed(spec("x", (1, None), np.int16), given=name, sample_rate=16000)
    assert (feeds[name]["x"][0].tolist(), warnings) == (CODES.tolist(), {"sound-channels"})
    assert fed(spec("x", (1, 2, None)), given=name)[0][name]["x"][0, 0].tolist() == (2 * WAVE).tolist()


def test_frames_follow_each_other_and_lose_nothing():
    feeds, warnings = fed(spec("x", (1, 16)), spec("lengths", (None,), np.int64), sample_rate=16000)
    assert (list(feeds), warnings) == (["a.wav#0", "a.wav#1", "a.wav#2"], {"sound-frames"})
    assert np.concatenate([feed["x"][0] for feed in feeds.values()]).tolist() == [*WAVE, *[0] * 8]
    assert [feed["lengths"].item() for feed in feeds.values()] == [16, 16, 8]
    feeds, warnings = fed(spec("x", (1, None)), spec("sr", (), np.int64), frame="16:10", sample_rate=16000)
    assert [feed["x"][0].tolist() for feed in feeds.values()][:2] == [[*[0] * 6, *WAVE[:10]], [*WAVE[4:20]]]
    assert (len(feeds), feeds["a.wav#0"]["sr"], warnings) == (4, 16000, set())


def test_silero_gets_its_own_frames():
    np.save("state.npy", np.zeros((2, 1, 128), np.float32))
    specs = spec("input", (None, None)), spec("state", (2, None, 128)), spec("sr", (), np.int64)
    feeds, _ = fed(*specs, given=["a.wav", "state=state.npy"])
    assert feeds["a.wav"]["input"].tolist() == [[*[0] * 64, *WAVE, *[0] * 472]]


def test_mixed_rates_need_the_models_and_are_resampled_to_it():
    tone = [np.sin(2 * np.pi * 440 * np.arange(rate) / rate) / 2 for rate in (44100, 16000)]
    soundfile.write("b.wav", tone[0], 44100)
    with pytest.raises(TracediffError, match="--sample-rate"):
        fed(spec("x", (1, None)), given=".")
    feeds, warnings = fed(spec("x", (1, None)), given=".", sample_rate=16000)
    assert np.abs(feeds["b.wav"]["x"][0] - tone[1])[200:-200].max() < 1e-3
    assert warnings == {"sound-rate"}


def test_recordings_beside_their_features_are_not_read():
    np.save("a.npy", np.zeros((1, 80, 9), np.float32))
    feeds, warnings = fed(spec("x", (1, 80, None)), given=".")
    assert (list(feeds), warnings) == (["a.npy"], {"unread-files"})


@pytest.mark.parametrize(
    "taker",
    [spec("x", (1, 80, 3000)), spec("x", (None, None, 80)), spec("x", (1, 1, 257)), spec("mel", (1, 40))],
)
def test_a_model_that_takes_features_is_not_fed_a_waveform(taker):
    with pytest.raises(TracediffError, match="tracediff record"):
        fed(taker)


def test_an_open_model_gets_the_frames_of_the_fixed_one(cli):
    for name, size in (("open", "N"), ("fixed", 16)):
        write_model(f"{name}.onnx", f"g (float[1,{size}] x) => (float[1,{size}] y) {{ y = Neg(x) }}")
    for sides in (("open.onnx", "fixed.onnx"), ("fixed.onnx", "open.onnx")):
        assert tracediff.compare(*sides, "a.wav").run["samples"] == 3
    Path("bad.wav").write_bytes(Path("a.wav").read_bytes()[:20])
    soundfile.write("empty.wav", CODES[:0], 16000)
    flags = ["--frame 8", "--frame 16:32", "--frame x", "--sample-rate 16", "-i bad.wav", "-i empty.wav"]
    for own in [*flags, "--json a.wav"]:
        assert cli("compare", "fixed.onnx", "fixed.onnx", "-i", "a.wav", *own.split()).status == 2
