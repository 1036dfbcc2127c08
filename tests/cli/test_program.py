"""The program as a process: closed streams, Ctrl-C, odd folders, absurd sizes and the wrong kind of file."""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support import CLASSIFIER, write_model

import tracediff

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 48\n"
COMPARE = "compare m.onnx m.onnx --random 1 --fast --json r.json"
posix_only = pytest.mark.skipif(
    sys.platform != "linux", reason="needs a POSIX shell, and any bytes in file names"
)


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = "g (float[1,3,2,2] x) => (float[1,3,2,2] y) { y = Mul(x, w) }"
    proto = onnx.load(write_model("m.onnx", graph, w=np.float32([2, 3])))
    onnx.save(proto, "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    np.save("x.npy", np.ones((1, 3, 2, 2), np.float32))
    Image.new("RGB", (2, 2)).save("a.png")
    tracediff.dump("m.onnx", "x.npy", "outer/t")


@posix_only
@pytest.mark.parametrize(
    ("command", "status"),
    [(COMPARE, 0), (f"{COMPARE} >&- 2>&-", 0), (f"{COMPARE} --bogus", 2), ("show gone.json", 2)],
)
def test_closed_streams_cost_neither_the_files_nor_the_status(command, status):
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(
        f"'{sys.executable}' -m tracediff {command}", shell=True, stdout=writer, stderr=writer
    )
    os.close(writer)
    assert (result.returncode, Path("r.json").exists()) == (status, status == 0)


@posix_only
@pytest.mark.parametrize("module", ["tracediff.cli.interrupts", "typer", "numpy"])
def test_ctrl_c_during_start_up_gives_no_traceback(module):
    code = f"""if True:
        import signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(lambda event, args: event == "import" and args[0] == {module!r} and signal.raise_signal(2))
        from tracediff.cli.main import main
        main()"""
    result = subprocess.run([sys.executable, "-c", code, *COMPARE.split()], capture_output=True)
    assert (result.returncode, result.stderr) == (128 + signal.SIGINT, b"")


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
@pytest.mark.parametrize(
    ("command", "file"),
    [
        (f"compare {CLASSIFIER}/float.onnx {CLASSIFIER}/int8.onnx --random 1", "optimized.onnx"),
        ("expose m.onnx -o scratch/copy.onnx", ".copy.onnx.partial"),
    ],
    ids=["compare", "expose"],
)
def test_a_stopped_command_leaves_no_copy_of_the_model(command, file, name):
    """The signal comes as `file` is opened, and again as the first file is removed, as from `timeout`."""
    code = f"""if True:
        import signal, sys, time
        time.monotonic = lambda: 0.0
        signal.signal(signal.{name}, signal.SIG_DFL)
        moments = [("open", {file!r}), ("os.remove", "")]
        def stop(event, args):
            if moments and event == moments[0][0] and moments[0][1] in str(args[0]):
                moments.pop(0)
                signal.raise_signal(signal.{name})
        sys.addaudithook(stop)
        from tracediff.cli.main import main
        main()"""
    Path("scratch").mkdir()
    result = subprocess.run(
        [sys.executable, "-c", code, *command.split()],
        capture_output=True,
        env=os.environ | {"TMPDIR": str(Path("scratch").absolute())},
    )
    left = [path for path in Path("scratch").rglob("*") if "onnx" in path.name or path.is_dir()]
    assert (result.returncode, result.stderr, left) == (128 + getattr(signal, name), b"", [])


@posix_only
@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_a_folder_with_a_latin_1_name_works(cli, runtime):
    if not importlib.util.find_spec(runtime):
        pytest.skip(f"{runtime} is not installed")
    folder = Path(os.fsdecode(b"caf\xe9"))
    folder.mkdir()
    for name in ("m.onnx", "weights", "x.npy"):
        shutil.copy(name, folder)
    model, flags = folder / "m.onnx", ("-i", folder / "x.npy", "--runtime", runtime)
    assert cli("dump", model, *flags, "-o", folder / "t").status == 0
    files = [word for kind in ("json", "html", "bundle") for word in (f"--{kind}", folder / kind)]
    assert cli("compare", folder / "t", model, *flags, *files).status == 0


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("compare m.onnx t.zip", "zip archive. Unpack it"),
        ("inspect t.tar.gz", "gzip archive"),
        ("compare m.onnx outer", "trace's own folder: outer/t"),
        ("inspect outer/t/manifest.json", "trace's own folder: outer/t"),
        ("dump m.onnx -o t --random 100001", "at most 100,000"),
        ("dump m.onnx -o t -i a.png --resize 9000", "limit of 67,108,864 pixels"),
        ("dump m.onnx -o t -i a.png --resize 8000", "Wrong shape"),
        (f"dump m.onnx -o t -i x.npy --max-memory {'9' * 400}", "as a size"),
        ("dump m.onnx -o t -i deep.json", "100 levels"),
        ("show deep.json", "100 levels"),
        ("compare m.onnx qnn", "100 levels"),
    ],
    ids=lambda text: text[:50],
)
def test_a_refusal_names_the_cause(cli, command, words):
    for kind in ("zip", "gztar"):
        shutil.make_archive("t", kind, "outer")
    Path("qnn/Result_0").mkdir(parents=True)
    for name, depth in {"deep.json": 101, "qnn/m_net.json": 100_000, "qnn/Result_0/y.raw": 24}.items():
        Path(name).write_text("[" * depth + "]" * depth)
    result = cli(*command.split())
    assert (result.status, words in result.prose) == (2, True), result.prose


def test_a_zipped_trace_is_named_in_python_too():
    with pytest.raises(tracediff.TracediffError, match="zip archive"):
        tracediff.open_trace(shutil.make_archive("t", "zip", "outer"))


def test_a_huge_image_is_refused_unread(cli):
    Path("huge.ppm").write_bytes(b"P6 20000 20000 255\n")
    result = cli("dump", "m.onnx", "-o", "t", "-i", "huge.ppm", "--preprocess", "raw")
    assert (result.status, "too large" in result.prose) == (2, True)


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("m.onnx", "check m.onnx"),
        ("weights", "check m.onnx"),
        ("deploy.caffemodel", "check deploy.caffemodel"),
        ("x.npy", "inspect m.onnx -i x.npy"),
        ("d/x.npy", "inspect m.onnx -i d"),
        ("a.png", "inspect m.onnx -i a.png"),
        ("outer/t/manifest.json", "inspect outer/t"),
        ("outer/t/sample_0000/0001_y.npy", "inspect outer/t"),
        ("d/y.bin", "compare m.onnx d -i x.npy"),
    ],
)
def test_a_git_lfs_pointer_is_named(cli, file, command):
    Path("d").mkdir()
    Path(file).write_text(POINTER)
    result = cli(*command.split())
    assert (result.status, "git lfs pull" in result.prose) == (2, True), result.prose


@pytest.mark.filterwarnings("error")
def test_no_librarys_warning_reaches_the_terminal(cli):
    np.save("x.npy", np.full((1, 3, 2, 2), 1e300))
    for command in ("inspect m.onnx", "dump m.onnx -o t", "check m.onnx --for fp16"):
        assert "Warning" not in cli(*command.split(), "-i", "x.npy").err
