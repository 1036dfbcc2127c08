"""What differs on Windows. Most is imitated; the tests marked `wine` run Windows' own Python and wheels."""

import errno
import io
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
from report_support import faulty_chain
from support import CLASSIFIER, ROOT

import tracediff
from scripts.benchmarks.helpers.real_models import find_cache

FORBIDDEN = [
    "a<b",
    "a>b",
    'a"b',
    "a|b",
    "a?b",
    "a*b",
    "a\\b",
    "a\x1fb",
    "onnx::Neg_1",
    "CON",
    "nul.x",
    "Com1",
]
CLASHING = ["twin", "TWIN", "0001_a_b"]  # the last with the first tensor's numbered file
ALLOWED = ["dot.", "space ", "console", "卷积"]  # with the suffix that follows
NAMES = [*FORBIDDEN, *CLASHING, *ALLOWED]
FORMATS = ("npy", "bin", "tidl-inspector")


@pytest.fixture(autouse=True)
def chains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    faulty_chain(tmp_path, NAMES)


def assert_windows_allows(paths):
    assert len({path.lower() for path in paths}) == len(paths)
    for name in (name for path in paths for name in path.split("/")):
        assert not set(name) & {*'<>:"\\|?*', *map(chr, range(32))}
        assert name == name.rstrip(". ")
        assert name.split(".")[0].upper() not in ("CON", "NUL", "COM1")


def list_files(folder):
    return [path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()]


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_trace_has_only_names_that_windows_allows(monkeypatch, file_format):
    monkeypatch.setattr("tracediff.data.traces.writer.IS_WINDOWS", True)
    trace = tracediff.dump("faulty.onnx", "x.npy", "t", format=file_format)
    assert_windows_allows(list_files("t"))
    assert len(list_files("t")) == len(["manifest.json", "x", *NAMES])
    for name in NAMES[1:]:
        np.testing.assert_array_equal(trace.read(name), np.load("x.npy") * 3)


@pytest.mark.skipif(os.name == "nt", reason="Windows forbids the colon")
def test_the_inspector_keeps_its_names_wherever_it_can():
    trace = tracediff.dump("faulty.onnx", "x.npy", "t", format="tidl-inspector")
    files = json.loads(Path("t/manifest.json").read_bytes())["samples"][0]["tensors"]
    assert {name for name in NAMES if files[name]["file"] == f"{name}.bin"} == {*ALLOWED, "onnx::Neg_1"}
    assert [record.code for record in trace.info.warnings] == ["file-names"]


def test_a_bundle_has_only_names_that_windows_allows(cli):
    assert cli("compare", "float.onnx", "faulty.onnx", "-i", "x.npy", "--bundle", "b.zip").status == 0
    with zipfile.ZipFile("b.zip") as archive:
        assert "reproducer/model.onnx" in archive.namelist()
        assert_windows_allows(archive.namelist())


@pytest.mark.parametrize("name", ["12:30.json", "what?/r.json", "aux.json", "report."])
@pytest.mark.parametrize("command", ["check float.onnx --json", "dump float.onnx -i x.npy -o"])
def test_an_output_that_windows_forbids_is_refused_before_the_work(cli, monkeypatch, command, name):
    monkeypatch.setattr("tracediff.base.atomic_write.IS_WINDOWS", True)
    before = sorted(Path().iterdir())
    result = cli(*command.split(), name)
    assert (result.status, result.out, "Windows does not allow" in result.prose) == (2, "", True)
    assert sorted(Path().iterdir()) == before


def test_a_dump_needs_no_call_that_windows_lacks(monkeypatch):
    monkeypatch.delattr(Path, "is_mount")
    assert tracediff.dump("float.onnx", "x.npy", "t").names == ["x", *NAMES]


def test_a_closed_pipe_on_windows_does_not_cost_the_files(cli, monkeypatch):
    class Closed(io.TextIOWrapper):
        def write(self, text):
            raise OSError(errno.EINVAL, "Invalid argument")

    with Closed(Path("out").open("wb")) as stdout:
        monkeypatch.setattr(sys, "stdout", stdout)
        assert cli("check", "float.onnx", "--json", "r.json").status == 0
    assert json.loads(Path("r.json").read_bytes())["schema"] == 1


def install_windows_python():
    """Install Windows' Python with the Windows wheels of the dependencies, once for each list of those."""
    wheels = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wheels += ["colorama", "tzdata"]  # pip reads the markers for this system, and so misses these
    wheels += ["typer<0.29"]  # later ones load pydantic, which needs a library that Wine 8 lacks
    folder = find_cache() / f"windows-{zlib.crc32(str(wheels).encode()):08x}"
    if not (folder / "complete").exists():
        shutil.rmtree(folder, ignore_errors=True)
        create = (
            "micromamba create --yes --quiet --platform win-64 --channel conda-forge python=3.11 --prefix"
        )
        subprocess.run([*create.split(), folder / "python"], check=True)
        install = (
            "-m pip install --quiet --platform win_amd64 --python-version 3.11 --only-binary :all: --target"
        )
        subprocess.run([sys.executable, *install.split(), folder / "wheels", *wheels], check=True)
        (folder / "complete").touch()
    return folder


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Wine's own folder, which holds the drive C:. The rest of this machine is Z:."""
    return tmp_path_factory.mktemp("wine")


@pytest.fixture(scope="module")
def windows(prefix):
    """Runs the command line under Wine, and gives what it printed."""
    if missing := [program for program in ("wine", "micromamba") if not shutil.which(program)]:
        pytest.skip(f"{' and '.join(missing)} must be installed, to get and run Python for Windows")
    if platform.machine() != "x86_64":
        pytest.skip("the Windows wheels are for x86-64")
    folder = install_windows_python()
    environment = os.environ | {
        "WINEPREFIX": str(prefix),
        "WINEDEBUG": "-all",
        # No installers and no debugger. Wine's own C runtime lacks functions that numpy calls.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe=;ucrtbase=n,b",
        "PYTHONPATH": f"Z:{ROOT};Z:{folder / 'wheels'}",
    }
    # Wine's services stay up between commands. Started here, they do not inherit a command's pipes.
    subprocess.run(["wineserver", "--persistent"], env=environment, check=True)

    def run(*arguments, status=0):
        command = ["wine", folder / "python/python.exe", "-m", "tracediff", *arguments]
        result = subprocess.run(command, env=environment, input=b"", capture_output=True, timeout=300)
        said = (result.stdout + result.stderr).decode("cp1252", "replace")
        assert (result.returncode, "Traceback" in said) == (status, False), said
        assert not list(prefix.glob("drive_c/users/*/**/Temp/tmp*"))
        return said

    try:
        subprocess.run(["wine", "winecfg", "-v", "win10"], env=environment, check=True, timeout=300)
        yield run
    finally:
        subprocess.run(["wineserver", "--kill"], env=environment, check=False)
        subprocess.run(["wineserver", "--wait"], env=environment, check=False)
        shutil.rmtree(prefix, ignore_errors=True)


@pytest.mark.wine
def test_all_commands_run_on_windows(windows, prefix):
    Path("模型 1/images").mkdir(parents=True)
    for name, folder in {"float": Path("模型 1"), "int8_broken": prefix / "drive_c"}.items():
        model = onnx.load(CLASSIFIER / f"{name}.onnx")
        onnx.save(model, folder / f"{name}.onnx", save_as_external_data=True, location=f"{name}.data")
    for image in sorted((CLASSIFIER / "images").iterdir())[:8]:
        shutil.copy(image, "模型 1/images")
    reference, broken = r"模型 1\float.onnx", r"C:\int8_broken.onnx"  # on two drives
    inputs, culprit = (
        ("-i", r"模型 1\images", "--preprocess", "imagenet"),
        "/block3/depthwise/act/Clip_output_0",
    )

    assert "for 8 samples" in windows("dump", reference, *inputs, "-o", "trace")
    files = [word for kind in ("json", "csv", "markdown", "html", "bundle") for word in (f"--{kind}", kind)]
    assert "LOCALIZED" in windows("compare", "trace", broken, *files)
    report = json.loads(Path("json").read_bytes())
    assert (report["verdict"]["culprits"], report["remedies"][0]["verified"]) == ([culprit], True)
    with zipfile.ZipFile("bundle") as archive:
        assert "reproducer/candidate.onnx" in archive.namelist()
    assert culprit in windows("show", "json", "--csv", "csv")
    assert "logits" in windows("inspect", "trace")
    windows("check", broken, "--json", "json")
    assert "findings" in json.loads(Path("json").read_bytes())
    windows("expose", broken, "-o", r"out\exposed.onnx")
    onnx.checker.check_model("out/exposed.onnx")
    windows("fix", reference, broken, *inputs, "-o", r"out\fixed.onnx", "--target-snr", "20")
    program = (
        f"import numpy, onnxruntime; session = onnxruntime.InferenceSession({reference!r}); "
        "session.run(None, {'image': numpy.zeros([1, *session.get_inputs()[0].shape[1:]], 'f')}); exit(3)"
    )
    windows(
        "record",
        "-o",
        "feeds",
        "--",
        f"Z:{install_windows_python()}/python/python.exe",
        "-c",
        program,
        status=3,
    )
    assert "image" in np.load("feeds/float/000000.npz")
    # What Windows wrote opens here.
    assert tracediff.compare("trace", "out/fixed.onnx", fast=True).verdict.snr_db > 20


@pytest.mark.wine
def test_a_toolchain_builds_on_windows(windows):
    Path("my adapter.py").write_text(windows("adapter", "onnxruntime"))
    python = f"Z:{install_windows_python()}/python/python.exe".replace("/", "\\")
    command = f'"{python}" ".\\my adapter.py"'
    windows(
        "compare",
        "float.onnx",
        "--toolchain",
        command,
        "-i",
        "x.npy",
        "--max-builds",
        "2",
        "--json",
        "r.json",
    )
    assert json.loads(Path("r.json").read_bytes())["run"]["candidate"]["runtime"]["builds"] == 2


@pytest.mark.wine
def test_names_that_windows_forbids_are_dumped_and_replaced_there(windows):
    dump = "dump", "faulty.onnx", "-i", "x.npy", "-o", "t", "--force", "--format"
    for file_format in FORMATS:
        windows(*dump, file_format, "--include", "*")  # which must not become the folder's files
        assert_windows_allows(list_files("t"))
        assert tracediff.open_trace("t").names == ["x", *NAMES]
    assert "Windows does not allow" in windows("check", "float.onnx", "--json", "12:30.json", status=2)


@pytest.mark.wine
def test_renamed_tensors_are_paired_on_windows_and_no_report_names_a_folder(windows, tmp_path):
    faulty_chain(tmp_path / "renamed", [f"t{number}" for number in range(len(NAMES))])
    model = "Z:" + str(tmp_path / "renamed/faulty.onnx").replace("/", "\\")
    windows("compare", "float.onnx", model, "-i", "x.npy", "--json", "r.json")
    text = Path("r.json").read_text(encoding="utf-8")
    assert json.loads(text)["layers"][0]["candidate_tensor"] == "t1"
    assert not re.search(rf"Z:|{tmp_path.name}", text)
