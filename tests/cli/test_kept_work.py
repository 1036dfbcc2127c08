"""A failed or repeated command destroys nothing that the user kept."""

import errno
import os
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest
from report_support import faulty_chain, write_chain

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    """Two models in m/ that differ only in their external weights."""
    monkeypatch.chdir(tmp_path)
    for path in faulty_chain(Path("m"), ["a", "b"])[:2]:
        location = f"{path.stem}.data"
        onnx.save(onnx.load(path), path, save_as_external_data=True, location=location, size_threshold=0)


def weights_of(path):
    return [onnx.numpy_helper.to_array(tensor).item() for tensor in onnx.load(path).graph.initializer]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.mark.parametrize("step", ["shutil.copyfile", "pathlib.Path.write_bytes"])
def test_a_full_disk_leaves_the_earlier_model_with_its_weights(cli, monkeypatch, step):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    cli("expose", "m/float.onnx", "-o", "out/model.onnx")
    before = contents("out")
    monkeypatch.setattr(step, fail)
    result = cli("expose", "m/faulty.onnx", "-o", "out/model.onnx")
    assert (result.status, "No space left" in result.prose, contents("out")) == (2, True, before)


def test_a_model_that_cannot_be_replaced_keeps_its_weights(cli, monkeypatch):
    """As on Windows, while another program has it open."""
    replace = os.replace

    def replace_unless_open(source, target):
        if Path(target).name == "model.onnx":
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    cli("expose", "m/float.onnx", "-o", "out/model.onnx")
    monkeypatch.setattr(os, "replace", replace_unless_open)
    assert cli("expose", "m/faulty.onnx", "-o", "out/model.onnx").status == 2
    assert weights_of("out/model.onnx") == [1, 1]


def test_a_renamed_model_keeps_its_weights(cli):
    cli("expose", "m/float.onnx", "-o", "out/model.onnx")
    Path("out/model.onnx").rename("out/first.onnx")
    for _ in range(2):
        cli("expose", "m/faulty.onnx", "-o", "out/model.onnx")
    assert (weights_of("out/first.onnx"), weights_of("out/model.onnx")) == ([1, 1], [1, 3])
    assert len(contents("out")) == 4


def test_a_damaged_copy_of_the_weights_is_made_again(cli):
    cli("expose", "m/faulty.onnx", "-o", "out/model.onnx")
    next(Path("out").glob("*.data")).write_bytes(bytes(8))
    cli("expose", "m/faulty.onnx", "-o", "out/model.onnx")
    assert weights_of("out/model.onnx") == [1, 3]


def test_each_corrected_map_is_kept(cli):
    Path("dump").mkdir()
    np.save("dump/b.npy", np.load("m/x.npy"))
    command = "compare", "m/float.onnx", "dump", "-i", "m/x.npy", "--fast", "--write-map", "map.csv"
    assert ["earlier-map" in cli(*command).err for _ in range(2)] == [False, False]
    guess, corrections = Path("map.csv").read_bytes(), [b"file,tensor\nb.npy,a\n", b"file,tensor\nb.npy,-\n"]
    for correction in corrections:
        Path("map.csv").write_bytes(correction)
        said = cli(*command).err
        assert [held for name, held in contents(".").items() if f"kept as {name}" in said] == [correction]
    assert sorted(contents(".").values()) == sorted([guess, *corrections])


@posix_only
@pytest.mark.parametrize("flag", ["--json", "--csv", "--markdown", "--html", "--bundle"])
def test_a_private_report_stays_private(cli, flag):
    Path("report").touch(0o600)
    assert cli("compare", "m/float.onnx", "m/faulty.onnx", "-i", "m/x.npy", flag, "report").status == 0
    assert (stat.S_IMODE(Path("report").stat().st_mode), bool(Path("report").read_bytes())) == (0o600, True)


@posix_only
def test_a_private_model_stays_private_with_its_weights(cli):
    Path("out").mkdir()
    Path("out/model.onnx").touch(0o600)
    cli("expose", "m/float.onnx", "-o", "out/model.onnx")
    assert [stat.S_IMODE(path.stat().st_mode) for path in Path("out").iterdir()] == [0o600, 0o600]


@pytest.mark.parametrize("command", ["check m/float.onnx --json", "expose m/float.onnx -o"])
def test_a_read_only_file_is_not_replaced(cli, command):
    before = write_chain(Path("kept"), ["a"], [1]).read_bytes()
    Path("kept").chmod(0o444)
    result = cli(*command.split(), "kept")
    assert (result.status, "read-only" in result.prose, Path("kept").read_bytes()) == (2, True, before)
