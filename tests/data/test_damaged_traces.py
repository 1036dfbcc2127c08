"""Dumps that are cut short, and traces that are damaged or arrive from strangers."""

import errno
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import ROOT, write_model

import tracediff
from tracediff import TracediffError
from tracediff.base.arrays import read_npy
from tracediff.data.traces import writer

FIXTURE = ROOT / "tests/trace_format_1"


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(FIXTURE, tmp_path / "ticket"))


def read_whole(folder):
    trace = tracediff.open_trace(folder)
    return [
        {name: trace.read(name, index).tolist() for name in trace.names}
        for index in range(len(trace.samples))
    ]


def edit_entry(folder, **fields):
    """Changes the manifest's entry for the tensor y of the first sample, and returns its file."""
    manifest = json.loads((folder / "manifest.json").read_text())
    entry = manifest["samples"][0]["tensors"]["y"]
    entry.update(fields)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder / entry["file"]


@pytest.mark.parametrize("name", ["npy", "bin"])
def test_a_trace_of_format_1_still_opens_whole_and_finds_its_model(copy, name):
    first, second = read_whole(copy / name)
    assert first == {
        "x": [[-1, 0, 0.5, 2]],
        "codes": [[6, 10, 12, 18]],
        "real": [[-1, 0, 0.5, 2]],
        "y": [[1, 0, -0.5, -2]],
    }
    assert second["codes"] == [[255, 0]]
    trace = tracediff.open_trace(copy / name)
    assert trace.read("codes").dtype == np.uint8
    assert trace.real("codes", trace.read("codes")).tolist() == first["real"]
    assert (trace.info.model_path, trace.info.warnings) == (copy / "model.onnx", ())
    assert tracediff.compare(trace, copy / "model.onnx").outputs[0].snr_db == 200


def test_a_trace_moved_with_its_model_is_still_replayed(tmp_path):
    (tmp_path / "old").mkdir()
    model = write_model(tmp_path / "old/m.onnx", "g (float[2] x) => (float[2] y) { y = Neg(x) }")
    tracediff.dump(model, {"x": np.ones(2, np.float32)}, tmp_path / "old/t")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    shutil.copytree(tmp_path / "old/t", tmp_path / "alone")
    assert tracediff.compare(tmp_path / "alone", tmp_path / "alone").warnings == []
    write_model(model, "g (float[2] x) => (float[2] y) { y = Abs(x) }")
    assert tracediff.compare(tmp_path / "new/t", tmp_path / "new/t").warnings == []


@pytest.mark.parametrize("name", ["npy", "bin"])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda t: edit_entry(t).unlink(), "is missing"),
        (lambda t: os.truncate(edit_entry(t), 9), "again"),
        (lambda t: os.truncate(t / "manifest.json", 300), "manifest.json is damaged"),
        (lambda t: (t / "manifest.json").unlink(), ""),
        (lambda t: edit_entry(t, shape=[2**20, 2**20]), "1048576x1048576"),
        (lambda t: edit_entry(t, dtype="object"), "should hold object"),
        (lambda t: edit_entry(t, file="a" * 5000), "is missing"),
        (lambda t: edit_entry(t, file="\ud800"), "points outside"),
        (lambda t: edit_entry(t, file="../model.onnx"), "points outside"),
        (lambda t: edit_entry(t, file=str(t.parent / "model.onnx")), "points outside"),
        (lambda t: edit_entry(t, file="link.npy").symlink_to(t.parent / "model.onnx"), "points outside"),
    ],
)
def test_a_damaged_trace_gets_a_message(cli, copy, name, damage, words):
    damage(copy / name)
    result = cli("compare", copy / name, copy / name)
    assert (result.status, words in result.prose) == (2, True), result.prose


def test_an_edited_value_is_warned_of(copy):
    np.save(edit_entry(copy / "npy"), np.zeros((1, 4), np.float32))
    report = tracediff.compare(copy / "bin", copy / "npy")
    assert "edited-trace" in [notice.code for notice in report.warnings]


def test_a_newer_format_asks_for_an_upgrade(copy):
    (copy / "npy/manifest.json").write_text('{"format": "tracediff", "format_version": 2}')
    with pytest.raises(TracediffError, match="Upgrade tracediff"):
        tracediff.open_trace(copy / "npy")


def test_a_pickled_array_is_never_loaded(copy):
    class Tripwire:
        def __reduce__(self):
            return os.mkdir, (str(copy / "unpickled"),)

    np.save(edit_entry(copy / "npy"), np.array([Tripwire()]))
    with pytest.raises(TracediffError, match="pickled objects"):
        read_whole(copy / "npy")
    assert not (copy / "unpickled").exists()


def test_a_header_that_claims_terabytes_is_refused(copy):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (2**42,)})
    edit_entry(copy / "npy").write_bytes(header.getvalue())
    with pytest.raises(TracediffError, match="header claims"):
        read_whole(copy / "npy")
    with zipfile.ZipFile(edit_entry(copy / "npy", file="y.npz", dtype="sequence"), "w") as archive:
        archive.writestr("arr_0.npy", header.getvalue())
        archive.filelist[0].file_size += 2**44
    with pytest.raises(TracediffError, match=r"claims 16\.0 TB"):
        read_whole(copy / "npy")


def places(document, path=()):
    inner = (
        document.items()
        if isinstance(document, dict)
        else enumerate(document)
        if isinstance(document, list)
        else ()
    )
    return [path, *(place for key, value in inner for place in places(value, (*path, key)))]


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    2**70,
    1.5,
    float("nan"),
    "",
    "x",
    "y",
    "..",
    "\0",
    "\ud800",
    "a" * 5000,
    [],
    [[]],
    [-1, -4],
    ["x"],
    {},
    {"a": 1},
]


@given(data=st.data())
def test_a_fuzzed_manifest_is_compared_or_refused_with_a_message(tmp_path_factory, data):
    folder = tmp_path_factory.getbasetemp() / "fuzzed"
    if not folder.exists():
        shutil.copytree(FIXTURE, folder)
    manifest = parent = json.loads((FIXTURE / "bin/manifest.json").read_text())
    *path, last = data.draw(st.sampled_from(places(manifest)[1:]))
    for key in path:
        parent = parent[key]
    parent[last] = data.draw(st.sampled_from(ODD_VALUES))
    if data.draw(st.integers(0, 5)) == 0:
        del parent[last]
    (folder / "bin/manifest.json").write_text(json.dumps(manifest))
    try:
        assert tracediff.compare(folder / "npy", folder / "bin").verdict.summary
    except TracediffError as error:
        assert str(error).endswith(".")


@given(
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.unicode_string_dtypes(), arrays.array_shapes(min_dims=0, min_side=0)
    )
)
def test_the_array_reader_agrees_with_numpy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    read = read_npy(io.BytesIO(stream.getvalue()), stream.tell(), "a.npy")
    assert (read.shape, read.flags.writeable) == (array.shape, True)
    np.testing.assert_array_equal(read, array)


@pytest.fixture
def earlier(tmp_path):
    """A model, and a whole trace of it that the next dump is told to replace."""
    model = write_model(tmp_path / "m.onnx", "g (float[8] x) => (float[8] y) { a = Neg(x) y = Exp(a) }")
    tracediff.dump(model, {"x": np.ones(8, np.float32)}, tmp_path / "t")
    return ["dump", str(model), "-o", str(tmp_path / "t"), "--force"], read_whole(tmp_path / "t")


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_stopped_dump_leaves_the_earlier_trace_whole(cli, tmp_path, earlier, stop):
    command, before = earlier
    process = subprocess.Popen(
        [sys.executable, "-m", "tracediff", *command, "--random", "100000"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    )
    while process.poll() is None and not list(tmp_path.glob(".t.partial-*/sample_0002")):
        time.sleep(0.01)
    process.send_signal(stop)
    assert b"Traceback" not in process.communicate()[1]
    assert process.returncode != 0
    assert read_whole(tmp_path / "t") == before
    for partial in tmp_path.glob(".t.partial-*"):
        assert stop == signal.SIGKILL
        result = cli("compare", tmp_path / "t", partial)
        assert (result.status, "manifest.json" in result.prose) == (2, True), result.prose
    assert cli(*command, "--random", 1).status == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "t"]


@pytest.mark.parametrize("moment", [1, 2, 3])
def test_ctrl_c_while_traces_are_swapped_leaves_one_whole(tmp_path, earlier, monkeypatch, moment):
    renames, rename = [], Path.rename

    def interrupted(path, target):
        renames.append(rename(path, target))
        if len(renames) == moment:
            raise KeyboardInterrupt
        return renames[-1]

    monkeypatch.setattr(Path, "rename", interrupted)
    with suppress(KeyboardInterrupt):
        tracediff.dump(tmp_path / "m.onnx", {"x": np.ones(8, np.float32)}, tmp_path / "t", force=True)
    assert read_whole(tmp_path / "t") == earlier[1]


def test_a_disk_that_fills_up_is_reported_and_cleaned(cli, tmp_path, earlier, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(writer, "write_manifest", full)
    result = cli(*earlier[0], "--random", 2)
    assert (result.status, "No space left" in result.prose) == (2, True)
    assert read_whole(tmp_path / "t") == earlier[1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "t"]


def test_a_disk_that_is_too_small_is_refused_at_once(cli, tmp_path, earlier, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1024)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    result = cli(*earlier[0], "--random", 1024)
    assert (result.status, "needs about 96.0 KB" in result.prose) == (2, True), result.prose
