"""A dump removes only what tracediff wrote, and two dumps never share a folder."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from support import write_model

import tracediff
from tracediff import TracediffError
from tracediff.base import progress

X = np.float32([1, -2, 3])
OWN_FILES = ["notes.txt", ".hidden", "plots/a/b.png", "sample_0000/mine.npy", "sample_0001/0000_x.txt"]


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model("m.onnx", "g (float[3] x) => (float[3] y) { y = Neg(x) }")
    np.save("x.npy", X)


def dump(*values, **options):
    return tracediff.dump("m.onnx", [{"x": X * value} for value in values], "t", **options)


def put(*names):
    for name in names:
        Path("t", name).parent.mkdir(parents=True, exist_ok=True)
        Path("t", name).write_text(name)


def listing():
    return {path.relative_to("t").as_posix() for path in Path("t").rglob("*") if path.is_file()}


@contextmanager
def meanwhile(action):
    """Runs `action` once, while a dump is writing its tensors."""
    actions = [action]
    token = progress.listener.set(lambda *_: actions and actions.pop()())
    try:
        yield
    finally:
        progress.listener.reset(token)
    assert not actions


def test_force_replaces_the_trace_and_keeps_every_other_file():
    dump(1, 2, 3)
    put(*OWN_FILES)
    Path("t/link").symlink_to("../x.npy")
    Path("t").chmod(0o700)
    assert dump(5, force=True, format="bin").read("y").tolist() == [-5, 10, -15]
    trace = {"manifest.json", "sample_0000/0000_x.bin", "sample_0000/0001_y.bin"}
    assert listing() == {*OWN_FILES, "link", *trace}
    assert [Path("t", name).read_text() for name in OWN_FILES] == OWN_FILES
    assert Path("t").stat().st_mode & 0o777 == 0o700
    assert sorted(path.name for path in Path().iterdir()) == ["m.onnx", "t", "x.npy"]


def test_an_input_kept_beside_the_trace_survives_and_one_within_it_is_refused(cli):
    dump(1)
    shutil.copy("x.npy", "t/mine.npy")
    assert cli("dump", "m.onnx", "-i", "t/mine.npy", "-o", "t", "--force").status == 0
    assert np.load("t/mine.npy").tolist() == X.tolist()
    result = cli("dump", "m.onnx", "-i", "t/sample_0000/0001_y.npy", "-o", "t", "--force")
    assert (result.status, "own inputs" in result.prose) == (2, True)


def test_a_file_with_a_name_that_the_new_trace_needs_stops_the_dump():
    dump(1)
    put("y.bin")
    before = listing()
    with pytest.raises(TracediffError, match=r"would replace .*y\.bin"):
        dump(2, force=True, format="tidl-inspector")
    assert (listing(), Path("t/y.bin").read_text()) == (before, "y.bin")


def test_a_damaged_trace_is_replaced_without_its_neighbours():
    dump(1)
    put(*OWN_FILES)
    os.truncate("t/manifest.json", 100)
    assert dump(2, force=True).read("x").tolist() == [2, -4, 6]
    assert listing() >= set(OWN_FILES)


def test_a_manifest_cannot_have_files_outside_its_folder_removed():
    dump(1)
    manifest = json.loads(Path("t/manifest.json").read_text())
    manifest["samples"][0]["untouched_outputs"]["y"] = manifest["samples"][0]["tensors"]["y"] | {
        "file": "../x.npy"
    }
    Path("t/manifest.json").write_text(json.dumps(manifest))
    dump(2, force=True)
    assert Path("x.npy").exists()


@pytest.mark.parametrize("exists", [False, True])
def test_a_file_saved_during_the_dump_is_kept(exists):
    Path("t" if exists else "other").mkdir()
    with meanwhile(lambda: put("notes.txt")):
        dump(1)
    assert listing() >= {"notes.txt", "manifest.json"}


def test_a_trace_copied_there_during_the_dump_is_not_replaced():
    tracediff.dump("m.onnx", {"x": X}, "first")
    with meanwhile(lambda: shutil.copytree("first", "t")), pytest.raises(TracediffError, match="--force"):
        dump(2)
    assert tracediff.open_trace("t").read("x").tolist() == X.tolist()


def test_a_second_dump_to_the_folder_is_refused_in_a_thread_or_a_process():
    def compete():
        with ThreadPoolExecutor() as pool, pytest.raises(TracediffError, match="right now"):
            pool.submit(dump, 7, force=True).result()
        command = [sys.executable, "-m", "tracediff", "dump", "m.onnx", "-i", "x.npy", "-o", "t", "--force"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert (result.returncode, "right now" in result.stderr) == (2, True)

    with meanwhile(compete):
        trace = dump(1, 2)
    assert [trace.read("x", sample)[0] for sample in (0, 1)] == [1, 2]


@pytest.mark.parametrize("moment", [1, 2, 3, 4])
def test_ctrl_c_during_the_swap_loses_no_file(monkeypatch, moment):
    dump(1)
    put(*OWN_FILES)
    renames, rename = [], Path.rename

    def interrupted(path, target):
        renames.append(rename(path, target))
        if len(renames) == moment:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    with suppress(KeyboardInterrupt):
        dump(2, force=True)
    assert all(list(Path().glob(f"t*/{name}")) for name in OWN_FILES)
    assert tracediff.open_trace("t").read("x")[0] in (1, 2)


def test_what_a_killed_dump_with_this_process_id_left_is_cleared():
    Path(f".t.partial-{os.getpid()}/sample_0009").mkdir(parents=True)
    Path(".t.lock").touch()
    dump(1)
    assert sorted(path.name for path in Path().iterdir()) == ["m.onnx", "t", "x.npy"]


@pytest.mark.parametrize("spelling", [".", "../empty"])
def test_the_current_folder_is_refused_as_such(cli, monkeypatch, spelling):
    Path("empty").mkdir()
    monkeypatch.chdir("empty")
    result = cli("dump", "../m.onnx", "-i", "../x.npy", "-o", spelling)
    assert (result.status, "current folder" in result.prose) == (2, True)
