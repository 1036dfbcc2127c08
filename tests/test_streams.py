"""Models that run in a loop. Every figure is checked against a plain onnxruntime loop."""

import json
import shutil

import numpy as np
import onnxruntime as ort
import pytest
from quantizing import quantized
from support import naive_snr, plain_outputs, warning_codes, write_model

import tracediff

# A slow sum, packed with a counter that is far larger.
NETWORK = """
net (float[1,16] x, float[2,16] state) => (float[1,16] y, float[2,16] stateN) {
    [unpack] sum, count = Split <axis = 0> (state)
    [mix] mixed = MatMul (x, w)
    [fade] faded = Mul (sum, decay)
    [add] new_sum = Add (faded, mixed)
    [tick] new_count = Add (count, one)
    [read] y = MatMul (new_sum, u)
    [pack] stateN = Concat <axis = 0> (new_sum, new_count)
}
"""
STEPS = 96


class Job:
    def __init__(self, folder):
        random = np.random.default_rng(0)
        w, u = np.float32(random.normal(0, 0.25, (2, 16, 16)))
        self.frames = np.float32(random.normal(0, 0.1, (STEPS, 1, 16)))
        self.float = write_model(
            folder / "f.onnx", NETWORK, 17, w=w, u=u, decay=np.float32(0.9), one=np.float32(6)
        )
        self.feeds = self.loop(self.float)[0]
        self.lossy = quantized(self.float, folder / "q.onnx", self.feeds, op_types_to_quantize=["Concat"])
        self.sound = quantized(self.float, folder / "m.onnx", self.feeds, nodes_to_quantize=["read"])
        np.save(folder / "frames.npy", self.frames)
        self.stack = folder / "frames.npy"

    def loop(self, model, starts=(0,)):
        session, feeds, results = ort.InferenceSession(str(model)), [], []
        for step, frame in enumerate(self.frames):
            state = np.zeros((2, 16), np.float32) if step in starts else results[-1][1]
            feeds.append({"x": frame, "state": state})
            results.append(session.run(None, feeds[-1]))
        return feeds, np.array([y for y, _ in results])

    def snr(self, model, starts=(0,)):
        return naive_snr(self.loop(self.float, starts)[1], self.loop(model, starts)[1])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return Job(tmp_path_factory.mktemp("stream"))


def test_a_state_that_is_rounded_away_is_found_and_named(job, cli, tmp_path):
    result = cli("compare", job.float, job.lossy, "-i", job.stack, "--json", tmp_path / "r.json")
    report = json.loads((tmp_path / "r.json").read_text())
    verdict, stream = report["verdict"], report["stream"]
    assert (verdict["status"], verdict["culprits"][0]) == ("localized", "stateN")
    assert (stream["pairs"], stream["steps"]) == (["stateN=state"], STEPS)
    assert verdict["snr_db"] == stream["snr_db"] == pytest.approx(job.snr(job.lossy), abs=1)
    assert stream["step_snr_db"] > 40
    assert stream["parts_at"] == 1
    assert "share one scale" in result.prose
    assert "stateN to state" in cli("show", tmp_path / "r.json").prose


def test_a_sound_stream_is_ok_and_the_user_may_switch_it_off(job):
    report = tracediff.compare(job.float, job.sound, job.feeds)
    assert report.verdict.status == "ok"
    assert report.stream.snr_db == pytest.approx(job.snr(job.sound), abs=1)
    assert tracediff.compare(job.float, job.lossy, job.feeds[:8], state="none", fast=True).stream is None


def test_each_file_and_each_reset_starts_a_stream(job, tmp_path):
    for name, part in zip("ab", np.split(job.frames, 2), strict=True):
        np.save(tmp_path / f"{name}.npy", part)
    expected = job.snr(job.lossy, (0, 48))
    for inputs in (tmp_path, job.loop(job.float, (0, 48))[0]):
        report = tracediff.compare(job.float, job.lossy, inputs, fast=True)
        assert report.outputs[0].snr_db == pytest.approx(expected, abs=0.001)


def test_scattered_steps_run_from_their_own_states(job, tmp_path):
    feeds = job.feeds[::9]
    report = tracediff.compare(job.float, job.lossy, feeds, fast=True)
    expected = naive_snr(*(plain_outputs(model, feeds)[0] for model in (job.float, job.lossy)))
    assert (report.stream, "scattered-steps" in warning_codes(report)) == (None, True)
    assert report.outputs[0].snr_db == pytest.approx(expected, abs=0.001)
    trace = tracediff.dump(job.lossy, feeds, tmp_path / "t")
    assert np.array_equal(trace.read("state", 5), feeds[5]["state"])


def test_a_gap_in_a_recording_starts_a_stream(job, tmp_path):
    trace = tracediff.dump(job.float, job.feeds[:10] + job.feeds[40:50], tmp_path / "t")
    assert trace.info.runtime["stream"]["starts"] == [0, 10]
    assert np.allclose(trace.read("state", 19), job.feeds[49]["state"])


def test_a_recording_of_the_quantized_model_is_one_stream(job):
    report = tracediff.compare(job.float, job.lossy, job.loop(job.lossy)[0], fast=True)
    assert report.outputs[0].snr_db == pytest.approx(job.snr(job.lossy), abs=0.001)


def test_the_reference_is_loaded_once(job, monkeypatch, tmp_path):
    loaded, make = [], tracediff.graph.model.make_model
    monkeypatch.setattr(
        "tracediff.graph.model.make_model", lambda *given: loaded.append(given[1]) or make(*given)
    )
    tracediff.compare(job.float, job.sound, job.feeds[:2], fast=True)
    assert loaded == [job.float, job.sound]


def test_dumps_feed_their_own_state_and_compare_as_models_do(job, tmp_path):
    traces = [tracediff.dump(model, job.stack, tmp_path / model.stem) for model in (job.float, job.lossy)]
    assert np.array_equal(traces[1].read("y", STEPS - 1), job.loop(job.lossy)[1][-1])
    folders = tmp_path / "f", tmp_path / "q"
    for sides in (
        folders,
        (folders[0], job.lossy),
        (job.float, folders[1]),
        (job.float, folders[1], job.stack),
    ):
        is_fast = sides[0] == job.float  # it is diagnosed as its trace is
        report = tracediff.compare(*sides, fast=is_fast)
        assert is_fast or (report.verdict.status, report.verdict.culprits[0]) == ("localized", "stateN")
        assert report.outputs[0].snr_db == pytest.approx(job.snr(job.lossy), abs=0.001)


def test_a_metric_is_scored_at_every_step(job):
    report = tracediff.compare(
        job.float, job.lossy, job.stack, metric=lambda ours, _: ours["y"][0, 0], fast=True
    )
    assert report.metric.candidate == pytest.approx(job.loop(job.lossy)[1][:, 0, 0].mean(dtype=float))


def test_fix_mends_the_stream_and_holds_out_its_end(job, tmp_path):
    report = tracediff.fix(job.float, job.lossy, job.stack, tmp_path / "fixed.onnx").to_dict()
    assert report["held_out_samples"] == [f"frames.npy#{step}" for step in range(64, STEPS)]
    assert report["before"]["stream_snr_db"] == pytest.approx(job.snr(job.lossy), abs=1)
    assert min(report["stream"]["snr_db"], job.snr(tmp_path / "fixed.onnx")) > 25


@pytest.mark.downloads
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng speaks the stream")
@pytest.mark.parametrize("name", ["dtln", "silero-matmul"])
def test_real_streams(name, tmp_path):
    from scripts.benchmarks import streams

    figures = streams.measure(streams.JOBS[name], tmp_path)
    assert figures["printed"] == pytest.approx(figures["plain"], abs=1)
    assert figures["plain"][1] > 17
    assert figures["verdict"].status == ("localized" if name == "dtln" else "ok")
