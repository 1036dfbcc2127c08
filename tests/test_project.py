"""Promises about the project as a whole: its public names, its layout and its documentation."""

import ast
import graphlib
import inspect
import os
import re
import shlex
import subprocess
import sys

import pytest
from support import ROOT

import tracediff

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
# A package may import only those before it.
LAYERS = """version adapters base graph judging data backends pairing sources streams measure experiments diagnosis
repair export report api __init__ cli __main__""".split()  # noqa: SIM905


def test_the_public_names_are_these():
    signatures = {
        name: " ".join(inspect.signature(value).parameters)
        for name in tracediff.__all__
        if callable(value := getattr(tracediff, name)) and name not in ("Report", "Trace", "TracediffError")
    }
    task = "metric labels evaluate max_drop lower_is_better state generate"
    toolchain = "toolchain calibration max_builds build_timeout"
    assert signatures == {
        "dump": "model inputs output format include exclude force preprocessing options encodings state",
        "open_trace": "path model",
        "compare": "reference candidate inputs model baseline fast preprocessing options judge encodings diagnose "
        f"{task} {toolchain} reference_toolchain target",
        "fix": "float_model quantized inputs output target_snr max_float time_limit preprocessing options judge "
        f"encodings {task} {toolchain} target max_latency max_size plan remedy",
        "Preprocessing": "preset mean std scale bgr resize tokenizer sample_rate frame",
        "RunOptions": "runtime provider provider_options opt_level custom_ops max_memory target",
    }
    assert set(tracediff.__all__) - signatures.keys() == {"Report", "Trace", "TracediffError", "__version__"}


@pytest.mark.parametrize("arguments", [["--help"], ["compare", "--help"]])
def test_help_imports_nothing_heavy(arguments):
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "tracediff", *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"onnx", "onnxruntime", "pandas", "numpy"}


def find_imports():
    """For each module, the package's modules that it imports in any way: also in a function, or only for types."""
    paths = {
        ".".join(p.relative_to(ROOT).with_suffix("").parts): p for p in (ROOT / "tracediff").rglob("*.py")
    }
    imports = {}
    for module, path in paths.items():
        names = set()
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
        imports[module] = names & paths.keys()
    return imports


def test_imports_point_one_way():
    for module, imported in find_imports().items():
        assert all(
            LAYERS.index(name.split(".")[1]) <= LAYERS.index(module.split(".")[1]) for name in imported
        ), module


def test_no_modules_import_each_other():
    imports = find_imports()
    assert set(graphlib.TopologicalSorter(imports).static_order()) == imports.keys()


def find_warning_codes():
    calls = (
        node
        for path in (ROOT / "tracediff").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Call)
        and getattr(node.func, "id", "") in ("warn", "WarningRecord", "_warn_of_setting")
    )
    return sorted(
        {call.args[0].value for call in calls if call.args and isinstance(call.args[0], ast.Constant)}
    )


def test_the_listed_warning_codes_are_those_that_are_given():
    """Programs match on them, so one that is renamed or dropped belongs in the changelog."""
    assert (ROOT / "tracediff/warning_codes.txt").read_text().split() == find_warning_codes()


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_the_links_lead_somewhere(page, cli, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    assert text.startswith("# ")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", text):
        assert (path := page.parent / (target or page.name)).exists()
        assert not anchor or anchor in list_anchors(path), f"{target}#{anchor}"
    (tmp_path / "sample_models").symlink_to(ROOT / "sample_models")
    monkeypatch.chdir(tmp_path)
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL):
        if language == "python" and block.startswith("import tracediff"):
            exec(block, {})
        elif language == "python" and block.startswith("import torch"):
            pytest.importorskip("torch")
            exec(block, {})
        for line in block.replace("\\\n", " ").splitlines():
            if line.startswith("tracediff "):
                result = cli(*shlex.split(line, comments=True)[1:])
                assert result.status == 0, f"{line}\n{result.err}"


@pytest.mark.downloads
def test_the_oldest_typer_that_is_allowed_asks_for_a_missing_argument(tmp_path):
    oldest = re.search(r'"typer>=([\d.]+)"', (ROOT / "pyproject.toml").read_text())[1]
    install = ["install", "--quiet", "--no-compile", "--target", tmp_path, f"typer=={oldest}"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    command = [sys.executable, "-m", "tracediff", "compare"]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, "Missing argument" in result.stderr) == (2, True)
