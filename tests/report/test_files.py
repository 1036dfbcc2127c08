import csv
import html
import io
import json
import re
import subprocess
import sys
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from report_support import AWKWARD_NAMES, faulty_chain, made_report
from support import write_model

from tracediff.base.errors import TracediffError, WarningRecord
from tracediff.diagnosis.result import COLUMNS
from tracediff.pairing.dumps.map_csv import read_map, write_map
from tracediff.report.csv_json import load_report, to_csv, to_json
from tracediff.report.markdown import to_markdown
from tracediff.report.privacy import remove_folders, without_folders
from tracediff.report.terminal import render
from tracediff.report.text import printable

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
OWN_TAGS = {"h2", "h3", "p", "table", "thead", "tbody", "tr", "th", "td", "code", "ul", "li", "strong"}
markup_names = st.text("ab _*`|<>[]()!&;#~\\-=\n", min_size=1, max_size=12).filter(
    lambda s: s == s.strip() and s not in "-#"
)


def saved(tmp_path, document=None):
    path = tmp_path / "report.json"
    path.write_text(json.dumps(document or made_report(["a", "b"]).to_dict()))
    return path


def test_csv_reads_back_in_pandas_with_the_same_values():
    report = made_report([name for name in AWKWARD_NAMES if name != "=1+1"] + ["two\nlines"])
    found = pd.read_csv(io.BytesIO(to_csv(report).encode()))
    assert tuple(found.columns) == COLUMNS
    assert found.tensor.tolist() == report.layers.tensor.tolist()
    assert found["shape"][0] == "1x8x4x4"
    numbers = ["cosine", "mae", "snr_db", "own_snr_db", "impact_snr_db", "worst_channel_snr_db"]
    pd.testing.assert_frame_equal(found[numbers], report.layers[numbers])


def test_csv_is_marked_as_utf8_and_quotes_names_that_look_like_numbers():
    text = to_csv(made_report(["1e5"]))
    assert text.startswith("\ufeffrank,tensor,")
    assert '1,"1e5",' in text


@given(st.text("=+-@'\" ;,\t\r\na1", min_size=1, max_size=8), st.sampled_from(",;\t"))
def test_no_name_starts_a_formula_under_any_separator(name, separator):
    rows = csv.reader(io.StringIO(to_csv(made_report([name])), newline=""), delimiter=separator)
    assert {cell for row in rows for cell in row if cell.startswith(tuple("=+-@"))} <= {"-1.5"}


@given(markup_names)
def test_a_name_stays_text_in_rendered_markdown(name):
    page = MARKDOWN.render(to_markdown(made_report([name], warnings=[WarningRecord("code", name)])))
    assert set(re.findall(r"<(\w+)", page)) <= OWN_TAGS
    text = [html.unescape(re.sub(r"<[^>]*>", "", line)) for line in page.splitlines()]
    assert text.count(printable(name)) == 2  # a cell in each table
    assert f"Accuracy breaks at {printable(name)}." in text


@pytest.mark.parametrize(
    "name",
    ["@octo", "@org/team", "#12", "org/repo#12", "GH-12", "!12", "a_@b_", "`@b`", "<@b>", "www.example.com"],
)
def test_a_name_neither_mentions_nor_links_in_a_ticket(name):
    report = made_report([name, "b"], warnings=[WarningRecord("code", f"At {name}, and ({name}).")])
    report.rows[1] = replace(report.rows[1], role="victim", inherits_from=name)
    page = MARKDOWN.render(to_markdown(report))
    assert not re.search(r"@\w|[#!]\d|GH-|www", re.sub(r"<code>.*?</code>", "", page))
    text = html.unescape(re.sub(r"<[^>]*>", "", page))
    assert (f"At {name}, and ({name})." in text, "victim of #1" in text) == (True, True)


def test_no_csv_file_holds_a_control_character(tmp_path):
    name = "a\x1b[2J\x00\x07\r\x9b\u202eb"
    rows = [{"file": f"{name}\udce9.bin", "tensor": f"={name}\n"}]
    write_map(tmp_path / "map.csv", rows)
    assert read_map(tmp_path / "map.csv") == rows
    report = to_csv(made_report([name])).removeprefix("\ufeff")
    assert r"a\x1b[2J\x00" in report
    for text in (report, (tmp_path / "map.csv").read_bytes().decode()):
        assert text.replace("\r\n", "").isprintable()


def test_markdown_stays_short_for_a_large_model():
    report = made_report(
        [f"t{n}" for n in range(2000)], warnings=[WarningRecord("w", str(n)) for n in range(99)]
    )
    assert len(to_markdown(report).splitlines()) < 60


def test_files_hold_every_layer_and_how_the_report_was_made(cli, tmp_path, monkeypatch):
    files = {flag: tmp_path / f"report.{flag}" for flag in ("csv", "json", "markdown")}
    arguments = [*faulty_chain(tmp_path, AWKWARD_NAMES), "--top", 1]
    arguments += [word for flag, path in files.items() for word in (f"--{flag}", path)]
    monkeypatch.setattr(sys, "argv", ["tracediff", "compare", *map(str, arguments)])
    assert cli("compare", *arguments).status == 0
    document = json.loads(files["json"].read_bytes(), parse_constant=pytest.fail)
    assert {row["tensor"] for row in document["layers"]} == {"x", *AWKWARD_NAMES}
    assert len(pd.read_csv(files["csv"])) == len(document["layers"])
    markdown = files["markdown"].read_text(encoding="utf-8")
    assert "tracediff compare float.onnx faulty.onnx -i x.npy --top 1" in markdown
    for side in ("reference", "candidate"):
        assert document["run"][side]["sha256"] in markdown
        assert document["run"][side]["runtime"]["version"] in markdown


def test_show_gives_the_same_table_csv_and_markdown_again(cli, tmp_path):
    def flags(stem):
        return ["--sort", "snr", "--csv", tmp_path / f"{stem}.csv", "--markdown", tmp_path / f"{stem}.md"]

    first = cli("compare", *faulty_chain(tmp_path, AWKWARD_NAMES), "--json", tmp_path / "r.json", *flags("a"))
    again = cli("show", tmp_path / "r.json", *flags("b"))
    assert (again.status, again.out) == (0, first.out)
    for suffix in ("csv", "md"):
        assert (tmp_path / f"a.{suffix}").read_bytes() == (tmp_path / f"b.{suffix}").read_bytes()


def test_show_imports_no_runtime(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "tracediff", "show", saved(tmp_path)]
    result = subprocess.run(
        [*command, "--markdown", tmp_path / "r.md"], capture_output=True, text=True, check=True
    )
    assert not re.search(r"\| +(onnx|onnxruntime|pandas)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_show_reads_a_report_that_windows_saved_again(tmp_path, encoding):
    report = made_report(AWKWARD_NAMES)
    (tmp_path / "r.json").write_text(to_json(report.to_dict()), encoding, newline="\r\n")
    assert load_report(tmp_path / "r.json").to_dict() == report.to_dict()


def test_show_needs_no_run_section_and_ignores_added_fields(cli, tmp_path):
    document = made_report(["a"]).to_dict()
    del document["run"]
    document["layers"][0]["new"] = 1
    assert cli("show", saved(tmp_path, document), "--markdown", tmp_path / "r.md").status == 0


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"warnings": []', '"warnings": [', "not whole JSON"),
        ('"schema": 1', '"schema": 2', "has schema 2"),
        ('"verdict"', '"findings"', "lacks verdict"),
        ('"snr_db": 7.0', '"snr_db": "7"', 'layers[0].snr_db should be a number, but is "7"'),
        ('"snr_db": 7.0', '"snr_db": NaN', "layers[0].snr_db should be a number"),
        ('"rank": 2, ', "", "layers[1] lacks rank"),
        ('"culprits": ["a"]', '"culprits": 3', "run.culprits should be a list"),
        ('"unmatched": []', '"unmatched": ' + "[" * 5000, "not whole JSON"),
    ],
    ids=lambda text: text[:20],
)
def test_show_says_what_is_wrong_with_a_damaged_report(cli, tmp_path, old, new, words):
    path = saved(tmp_path)
    path.write_text(path.read_text().replace(old, new))
    result = cli("show", path)
    assert (result.status, result.out) == (2, "")
    assert words in result.prose


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from places(node[key])


json_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@given(st.data(), json_values)
def test_a_report_with_any_value_replaced_is_refused_or_renders(tmp_path_factory, data, value):
    document = made_report(["a"]).to_dict()
    holder, key = data.draw(st.sampled_from(list(places(document))))
    holder[key] = value
    try:
        report = load_report(saved(tmp_path_factory.getbasetemp(), document))
    except TracediffError as error:
        assert "report" in str(error)
    else:
        assert all([render(report, 80), to_csv(report), to_markdown(remove_folders(report))])


def test_no_file_is_written_over_an_input_or_another_report(cli, tmp_path):
    path = saved(tmp_path)
    assert "own inputs" in cli("show", path, "--csv", path).prose
    result = cli("show", path, "--csv", tmp_path / "out", "--markdown", tmp_path / "out")
    assert result.status == 2
    assert "two results" in result.prose


def test_folders_leave_warnings_and_tensor_names_stay(tmp_path):
    folder = tmp_path / "Jane Doe"
    folder.mkdir()
    name = f"/{tmp_path.parts[1]}/Conv_output_0"
    prose = (
        f"Cannot load {folder}/a.onnx at {name}, /block3/Add or (/home/bob/x/b.npy); C:\\Users\\Bob\\c.bin."
    )
    assert without_folders(prose, {name}) == f"Cannot load a.onnx at {name}, /block3/Add or (b.npy); c.bin."


@pytest.mark.parametrize(
    ("typed", "kept"),
    [
        ("models/a.onnx", "models/a.onnx"),
        ("/data/jane/a.onnx", "a.onnx"),
        ("../../jane/a.onnx", "a.onnx"),
        ("jane/lr=0.1/a.onnx", "a.onnx"),
        ("C:\\Users\\jane\\a.onnx", "a.onnx"),
        ("-i/data/jane/images/", "-iimages"),
        ("--input=mask=/data/jane/m.npy", "--input=mask=m.npy"),
        ("--layer=/block/Conv", "--layer=/block/Conv"),
    ],
)
def test_the_recorded_command_names_no_home(tmp_path, monkeypatch, typed, kept):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Path, "home", lambda: tmp_path / "jane")
    assert remove_folders(made_report(["/block/Conv"]), [typed]).run["command"] == f"tracediff {kept}"


def test_settings_name_no_folder():
    report = made_report(["a"])
    report.run["candidate"]["runtime"] = {"provider_options": {"cache": "/data/jane/cache"}}
    assert "jane" not in to_json(remove_folders(report).to_dict())


@pytest.mark.parametrize("scale", [np.nan, np.inf])
def test_every_file_is_written_for_a_scale_that_is_not_finite(cli, tmp_path, scale):
    graph = "g (float[1,4,8,8] x) => (float[1,4,8,8] y) {{ a = Tanh (x)\n{} }}"
    converted = "q = QuantizeLinear (a, scale, zero)\nd = DequantizeLinear (q, scale, zero)\ny = Neg (d)"
    models = (
        write_model(tmp_path / "float.onnx", graph.format("y = Neg (a)")),
        write_model(
            tmp_path / "int8.onnx", graph.format(converted), scale=np.float32(scale), zero=np.uint8(9)
        ),
    )
    files = {f"--{kind}": tmp_path / kind for kind in ("html", "bundle", "json", "csv", "markdown")}
    result = cli("compare", *models, "--random", 1, "--layer", "a", *chain(*files.items()))
    assert (result.status, "cosine NaN/inf, MAE NaN/inf" in result.prose) == (0, True)
    assert all(path.stat().st_size for path in files.values())
    assert cli("show", files["--json"]).status == 0
