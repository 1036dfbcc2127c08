"""The Python API takes what a notebook has at hand, and raises TracediffError for anything else."""

import itertools
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import write_model

import tracediff
from tracediff import Preprocessing, RunOptions, TracediffError

FEED = {"x": np.float32([1, -2, 3])}


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = "g (float[3] x) => (float[3] y) {{ a = Exp(x) y = {}(a) }}"
    write_model("other.onnx", graph.format("Abs"))
    return onnx.load(write_model("m.onnx", graph.format("Neg")))


def test_a_model_proto_serves_wherever_a_path_does(model, tmp_path, monkeypatch):
    expected, before = tracediff.compare("m.onnx", "other.onnx", FEED), model.SerializeToString()
    Path("scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    assert tracediff.compare(model, onnx.load("other.onnx"), FEED).rows == expected.rows
    assert tracediff.compare("m.onnx", "other.onnx", FEED, model, baseline=model).rows[0].tensor == "y"
    assert (list(Path("scratch").iterdir()), model.SerializeToString()) == ([], before)
    tracediff.dump(model, FEED, "t")
    assert tracediff.compare("t", "other.onnx").rows == expected.rows


def test_a_generator_that_refills_its_arrays_gives_each_sample():
    def refill():
        feed = {"x": np.empty(3, np.float32)}
        for number in range(3):
            feed["x"][:] = number
            yield feed

    trace = tracediff.dump("m.onnx", refill(), "t")
    assert [trace.read("x", sample)[0] for sample in range(3)] == [0, 1, 2]


def test_settings_may_be_spelled_in_plain_ways():
    assert (
        Preprocessing(resize=(48, 64))
        == Preprocessing(resize=np.array([48, 64]))
        == Preprocessing(resize="48x64")
    )
    assert Preprocessing("yolo") == Preprocessing(preset="yolo")
    assert RunOptions(max_memory="2GB") == RunOptions(max_memory=2.0**31) == RunOptions(max_memory=2**31)


def test_a_tilde_is_the_home_folder(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    np.save("x.npy", FEED["x"])
    tracediff.dump("~/m.onnx", "~/x.npy", "~/t")
    assert tracediff.compare(tracediff.open_trace("~/t"), "~/m.onnx", model=Path("~/m.onnx")).rows
    assert cli("compare", "~/t", "~/m.onnx", "--json=~/r.json").status == 0
    assert (Path("~").exists(), Path("r.json").exists()) == (False, True)


def test_traces_and_dumps_still_read_after_a_change_of_directory():
    Path("d").mkdir()
    np.save("d/y.npy", y := -np.exp(FEED["x"]))
    traces = [tracediff.dump("m.onnx", FEED, "t"), tracediff.open_trace("t")]
    traces += [tracediff.open_trace("d"), tracediff.open_trace("d", "m.onnx")]
    os.chdir("d")
    for trace in traces:
        np.testing.assert_allclose(trace.read("y"), y, rtol=1e-6)
    assert tracediff.compare(traces[0], traces[3]).outputs[0].snr_db > 100


ODD = [
    None,
    3,
    -1.5,
    b"m.onnx",
    "",
    "\0",
    "a" * 5000,
    [],
    [[1], 2],
    {},
    {1: 2},
    np.ones((2, 2)),
    object(),
    len,
]
ODD += [onnx.ModelProto(), {"x": [[1], [2, 3]]}, {"x": None}, float("nan"), 10**400]
CALLS = {
    tracediff.dump: {"model": "m.onnx", "inputs": FEED, "output": "t", "force": True}
    | dict.fromkeys(("include", "exclude", "preprocessing", "options"))
    | {"format": "npy"},
    tracediff.compare: {"reference": "m.onnx", "candidate": "m.onnx", "inputs": FEED, "fast": True}
    | dict.fromkeys(("model", "baseline", "preprocessing", "options")),
    tracediff.open_trace: {"path": "t", "model": None},
}


def call(function, **arguments):
    with suppress(TracediffError):
        return function(**arguments)


@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)
def test_any_argument_works_or_raises_tracediff_error(function):
    tracediff.dump("m.onnx", FEED, "t")
    for name, value in itertools.product(CALLS[function], ODD):
        call(function, **CALLS[function] | {name: value})


def test_any_setting_works_or_raises_tracediff_error():
    trace = tracediff.dump("m.onnx", FEED, "t")
    for value in ODD:
        call(trace.read, name=value)
        call(trace.read, name="x", sample=value)
        for keyword, kind in (("preprocessing", Preprocessing), ("options", RunOptions)):
            for name in kind.__dataclass_fields__:
                if settings := call(kind, **{name: value}):
                    call(tracediff.dump, **CALLS[tracediff.dump] | {keyword: settings})


def test_an_endless_generator_is_refused(monkeypatch):
    monkeypatch.setattr("tracediff.data.inputs.finding.MOST_SAMPLES", 50)
    with pytest.raises(TracediffError, match="islice"):
        tracediff.dump("m.onnx", itertools.repeat(FEED), "t")


@pytest.mark.filterwarnings("error")
def test_numpy_does_not_warn_of_values_that_overflow():
    feed = {"x": np.float64([1e300, np.nan, 100])}
    assert tracediff.compare(tracediff.dump("m.onnx", feed, "t"), "other.onnx", feed).verdict.summary
