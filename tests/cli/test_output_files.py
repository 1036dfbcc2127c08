"""No command writes over what it reads, over another of its results, or over a special file."""

import os

import numpy as np
import onnx
import pytest
from report_support import faulty_chain

import tracediff

COMPARE = "compare float.onnx faulty.onnx -i x.npy"


@pytest.fixture(autouse=True)
def chains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    faulty_chain(tmp_path, ["a", "b"])
    model = onnx.load("float.onnx")
    onnx.save(model, "float.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    tracediff.dump("faulty.onnx", [{"x": np.load("x.npy")}], "trace")
    (tmp_path / "dump").mkdir()
    np.save("dump/b.npy", np.load("x.npy"))
    (tmp_path / "list.txt").write_text("x.npy")
    (tmp_path / "test_data_set_0").mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(np.load("x.npy")), "test_data_set_0/input_0.pb")


@pytest.mark.parametrize(
    "command",
    [
        f"{COMPARE} --json x.npy",
        f"{COMPARE} --html weights",
        f"{COMPARE} --export nncf=x.npy",
        "compare float.onnx trace --json trace/manifest.json",
        "compare trace float.onnx --json faulty.onnx",
        "compare float.onnx trace --csv trace/sample_0000/0000_x.npy",
        "compare float.onnx dump -i x.npy --csv dump/b.npy",
        "compare float.onnx faulty.onnx -i list.txt --csv list.txt",
        "compare float.onnx faulty.onnx -i list.txt --csv x.npy",
        "compare float.onnx faulty.onnx -i test_data_set_0 --csv test_data_set_0/input_0.pb",
        "inspect dump --json dump/b.npy",
        "inspect float.onnx -i x.npy --json x.npy",
        "inspect trace --model float.onnx --json weights",
        "check float.onnx --json weights",
        "check float.onnx --for fp16 -i x.npy --json x.npy",
        "fix float.onnx faulty.onnx -i x.npy -o weights",
    ],
)
def test_samples_weights_and_manifests_are_never_replaced(cli, tmp_path, command):
    file = tmp_path / command.replace("=", " ").split()[-1]
    before = file.read_bytes()
    result = cli(*command.split())
    assert (result.status, "own inputs" in result.prose, file.read_bytes()) == (2, True, before)


def test_an_earlier_report_is_replaced(cli, tmp_path):
    (tmp_path / "report.json").write_text("earlier")
    assert cli(*COMPARE.split(), "--json", "report.json").status == 0
    assert "verdict" in (tmp_path / "report.json").read_text()


@pytest.mark.parametrize("source", ["trace", "dump"])
def test_reports_kept_in_a_trace_or_a_dump_can_be_written_again(cli, source):
    command = f"compare float.onnx {source} -i x.npy --fast --json {source}/r.json --csv {source}/r.csv"
    assert [cli(*command.split()).status for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("flags", ["--export nncf=out", "--write-map out"])
def test_flags_of_different_kinds_cannot_name_one_file(cli, flags):
    result = cli(*f"{COMPARE} --json out {flags}".split())
    assert (result.status, "two results" in result.prose) == (2, True)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="this system has no named pipes")
@pytest.mark.parametrize(
    "command", [f"{COMPARE} --json", "expose float.onnx -o", "dump float.onnx -i x.npy -o"]
)
def test_a_pipe_is_not_replaced_by_a_file(cli, tmp_path, command):
    os.mkfifo("pipe")
    result = cli(*command.split(), "pipe")
    assert (result.status, result.out, (tmp_path / "pipe").is_fifo()) == (2, "", True)
