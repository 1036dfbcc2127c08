import re

import numpy as np
import pytest
from faulty_models import compare_counted, compare_detector, compare_masked, compare_nan, compare_wrong_input
from hypothesis import given
from hypothesis import strategies as st
from report_support import (
    AWKWARD_NAMES,
    broken_sample,
    compared,
    faulty_chain,
    lost_epsilon,
    made_report,
    printed,
)
from rich.cells import cell_len
from support import CLASSIFIER, SEGMENTER, feeds, naive_snr, plain_outputs, write_model

import tracediff
from tracediff.cli.app import app
from tracediff.diagnosis.result import Verdict
from tracediff.judging.agreement import Agreement
from tracediff.report.csv_json import to_json
from tracediff.report.findings import describe_shortfall

CULPRIT = "/block3/depthwise/act/Clip_output_0"
LONG = "/resnet/encoder/stages.0/layers.0/shortcut/convolution/Conv_output_0"


def table_lines(text):
    lines = text.splitlines()
    start = next(place for place, line in enumerate(lines) if re.match(r"\s*#\s+tensor", line))
    return lines[start : next(place for place, line in enumerate(lines) if line.startswith("SNR: "))]


@pytest.mark.parametrize("status", ["ok", "localized", "diffuse", "input", "inconclusive"])
def test_the_verdict_comes_first_and_the_table_follows_whatever_it_is(status):
    text = printed(made_report(["first", "last"], verdict=Verdict(status, "In short.")))
    assert text.startswith(f"{status.upper()}: In short.")
    assert text.index("SNR dB") < text.index("2 of 2 layers") < text.rindex("first")


def test_awkward_names_are_printed_as_they_are():
    rows = "\n".join(table_lines(printed(made_report(AWKWARD_NAMES), top=0)))
    assert [name for name in AWKWARD_NAMES if name not in rows] == []


def test_control_characters_cannot_steer_the_terminal():
    text = printed(made_report(["a\x1b[2Jb\nc\u202ed"]))
    assert r"a\x1b[2Jb\nc\u202ed" in text
    assert not {"\x1b", "\u202e"} & set(text)


def test_a_column_gives_way_before_a_name_does():
    name = "n" * 45
    header, _, row = table_lines(printed(made_report([name])))
    assert name in row
    assert "clipping" in row
    assert "MAE" not in header


def test_a_name_too_long_for_its_row_takes_a_line_of_its_own():
    header, _, name, figures = table_lines(printed(made_report([LONG])))
    assert name.split() == ["*1", LONG]
    assert "cosine" in header
    assert figures.index("clipping") == header.index("cause")


def test_a_name_wider_than_the_terminal_loses_its_middle():
    name = table_lines(printed(made_report(["start" + "x" * 200 + "end"])))[2]
    assert re.fullmatch(r"\*1  startx+\.\.\.x+end", name)


@pytest.mark.parametrize("encoding", ["utf-8", "ascii", "cp1252"])
def test_columns_line_up_with_wide_characters_in_any_encoding(encoding):
    header, _, *rows = table_lines(printed(made_report(["卷积层", "plain"]), encoding=encoding))
    assert {cell_len(row[: row.index("Conv")]) for row in rows} == {header.index("op")}


def test_an_ascii_terminal_gets_no_escaped_decoration():
    assert "\\" not in printed(made_report(["x" * 200, LONG]), encoding="ascii")


@given(st.lists(st.text(min_size=1, max_size=120), min_size=1, max_size=4, unique=True), st.integers(60, 120))
def test_any_name_takes_at_most_two_lines(names, width):
    lines = table_lines(printed(made_report(["first", *names]), width))
    assert len(lines) <= 3 + 2 * len(names) + 1
    assert max(map(cell_len, lines)) <= width


@pytest.mark.parametrize(
    ("sort", "first"), [("blame", "t1"), ("snr", "t6"), ("cosine", "t8"), ("mae", "t8"), ("graph", "t8")]
)
def test_each_order_starts_with_its_worst(sort, first):
    _, _, *rows = table_lines(printed(made_report([f"t{n}" for n in range(1, 9)]), sort=sort, top=2))
    assert [len(rows), rows[0].split()[1]] == [2, first]


def test_a_pipe_gets_every_name_whole_on_one_line_without_colour(cli, tmp_path, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    name = "x" * 300
    (tmp_path / "report.json").write_text(to_json(made_report([name]).to_dict()))
    out = cli("show", tmp_path / "report.json").out
    assert table_lines(out)[2].split()[:3] == ["*1", name, "Conv"]
    assert "\x1b" not in out


def test_layer_shows_cause_step_range_histograms_and_the_worst_values(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    result = cli("compare", *broken_sample(CLASSIFIER), "--layer", CULPRIT)
    assert result.status == 0
    assert max(map(len, result.out.splitlines())) <= 80
    for words in ("Cause: clipping", f"step {0.9 / 255:.4g} and range 0 to 0.9", "Worst channels, of 48"):
        assert words in result.prose
    histogram = result.out.split("Histograms")[1].split("\n\n")[0].splitlines()[3:]
    counts = np.array([line.replace("#", "").split()[1:] for line in histogram], int)
    assert counts.sum(axis=0).tolist() == [48 * 8 * 8] * 2
    assert counts[-1, 0] > counts[-1, 1] == 0


def test_layer_finds_the_worst_element_without_a_replay(cli, tmp_path):
    result = cli("compare", *faulty_chain(tmp_path, ["a", "b", "c"]), "--layer", "b", "--fast")
    x = np.load(tmp_path / "x.npy")
    worst = np.unravel_index(np.abs(x).argmax(), x.shape)
    first = result.out.split("Worst elements")[1].splitlines()[3]
    assert first.startswith(str(list(map(int, worst))))
    assert list(map(float, first.split()[-2:])) == pytest.approx([x[worst], 3 * x[worst]], rel=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 3), (1, 2, 3, 4, 5)])
@pytest.mark.parametrize("fault", [0.0, np.nan, 3e38])
def test_every_view_copes_with_odd_shapes_and_values(cli, tmp_path, shape, fault):
    arguments = faulty_chain(tmp_path, ["a", "b", "c"], fault=fault, shape=shape)
    result = cli("compare", *arguments, "--layer", "b", "--bundle", tmp_path / "ticket.zip")
    assert result.status == 0
    assert "Layer b" in result.out
    assert "report.html" in result.out


@pytest.mark.parametrize("sort", ["cosine", "mae"])
def test_a_layer_with_no_finite_value_sorts_as_the_worst_in_a_saved_report(cli, tmp_path, sort):
    document = made_report(["first", "void", "last"]).to_dict()
    document["layers"][1] |= dict.fromkeys(["cosine", "mae", "max_abs_error"])
    (tmp_path / "report.json").write_text(to_json(document))
    result = cli("show", tmp_path / "report.json", "--sort", sort, "--markdown", tmp_path / "report.md")
    assert table_lines(result.out)[2].split()[1:5] == ["void", "Conv", "-", "-"]


def test_a_mask_gets_its_share_of_changed_pixels_in_words(cli):
    models = SEGMENTER / "float.onnx", SEGMENTER / "int8_broken.onnx"
    ours, theirs = (plain_outputs(model, feeds(SEGMENTER, 1))[0].reshape(5, -1).argmax(0) for model in models)
    prose = cli("compare", *broken_sample(SEGMENTER), "--fast").prose
    assert f"{np.mean(ours != theirs):.1%} of its pixels changed class" in prose
    assert "pixels" not in cli("compare", *broken_sample(CLASSIFIER), "--fast").prose


@pytest.mark.parametrize("compare", [compare_detector, compare_masked, compare_nan])
def test_the_first_screen_has_the_answers_and_no_culprit_looks_innocent(tmp_path, compare):
    text = printed(compare(tmp_path))
    lines = text.splitlines()
    assert max(map(len, lines)) <= 80
    assert [line[:8].strip() for line in lines[:24] if re.match("Where|Why|To do|How sure", line)] == [
        "Where",
        "Why",
        "To do",
        "How sure",
    ]
    assert text[text.index("SNR: ") :].split("\n\n")[0].strip().count("\n") == 0  # the legend
    header, _, first, *_ = table_lines(text)
    row = dict(zip(header.split(), first.split(), strict=False))
    assert (row["#"], row["own"] in ("0.0", "NaN/inf"), row.get("SNR") == "200.0") == ("*1", True, False)


def test_a_culprit_with_flawless_figures_points_to_where_its_harm_shows():
    text = printed(lost_epsilon())
    assert (table_lines(text)[2].count("see #2"), re.findall(r"\d\.\d", table_lines(text)[2])) == (5, [])
    assert re.search(r"^#1: .* unit\.$", text, re.M)


def test_a_masked_layers_figures_are_those_of_its_real_values(tmp_path):
    row = compare_masked(tmp_path, 1).rows[0]
    real = np.load(tmp_path / "x.npy")[..., :6]  # all of which round to zero
    assert (row.snr_db, row.cosine, row.mae) == pytest.approx(
        (naive_snr(real, 0), 0, np.abs(real).mean()), abs=1e-5
    )


def test_a_tensor_with_a_number_for_a_name_gets_its_operator_and_place(tmp_path):
    text = printed(compared(faulty_chain(tmp_path, ["246", "247", "248"])))
    assert "at 247 (Mul, layer 3 of 4)." in text


def test_a_count_of_labels_is_not_given_in_decibels(tmp_path, random):
    graph = "g (float[64,8] x) => (int64[64] y) { a = Mul (x, k)\ny = ArgMax <axis = 1, keepdims = 0> (a) }"
    x, factors = np.float32(random.normal(size=(64, 8))), np.float32([[1] * 8, [1] * 7 + [5]])
    models = [write_model(tmp_path / f"{n}.onnx", graph, k=k) for n, k in enumerate(factors)]
    tracediff.dump(models[1], {"x": x}, tmp_path / "trace", include=["y"])
    report = tracediff.compare(models[0], tmp_path / "trace", {"x": x})
    assert report.outputs[0].is_count
    assert report.outputs[0].agreement == pytest.approx(np.mean(x.argmax(1) == (x * factors[1]).argmax(1)))
    assert "dB" not in printed(report).split(" layers, by")[0]


def test_counted_outputs_have_no_decibels_in_the_table_a_failure_or_an_export(cli, tmp_path):
    report = compare_counted(tmp_path)
    assert (report.is_count, report.verdict.culprits, report.rows[0].own_snr_db > 50) == (
        True,
        ["raised"],
        True,
    )
    models, export = (tmp_path / "float.onnx", tmp_path / "faulty.onnx"), tmp_path / "keep.json"
    result = cli(
        "compare", *models, "-i", tmp_path / "x.npy", "--fail-under", 30, "--export", f"keep={export}"
    )
    assert (result.status, "impact" in result.out) == (1, False)
    for snr in (report.verdict.snr_db, *(remedy.snr_db for remedy in report.remedies)):
        assert f"{snr:.1f} dB" not in result.prose + export.read_text()
    assert "\n#1: " in result.out  # since its own figures look good


def test_a_count_is_held_against_a_baseline_without_decibels(tmp_path):
    snr, model = compare_counted(tmp_path).verdict.snr_db, tmp_path / "float.onnx"
    report = tracediff.compare(model, tmp_path / "faulty.onnx", tmp_path / "x.npy", baseline=model)
    assert f"1.000 to {report.outputs[0].agreement:.3f}" in report.verdict.summary
    assert f"{snr:.1f} dB" not in report.verdict.summary


def test_a_streams_single_steps_are_counted_without_decibels(tmp_path, random):
    graph = """g (float[64] x, float[64] old) => (bool[64] y, float[64] new) {
        new = Mul (x, half)
        total = Add (x, old)
        over = Greater (total, limit)
        y = And (over, over)
    }"""
    models = [
        write_model(tmp_path / f"{n}.onnx", graph, half=np.float32(0.5), limit=np.float32(n)) for n in (0, 1)
    ]
    steps = [{"x": x} for x in np.float32(random.normal(size=(8, 64)))]
    report = tracediff.compare(*models, steps, state="new=old")
    headline = " ".join(report.verdict.answers["loss"])
    assert (report.is_count, "single step" in headline, "dB" in headline) == (True, True, False), headline


def test_labels_that_are_judged_on_their_scores_get_no_plain_snr(tmp_path, random):
    graph = "g (float[64,8] x) => (int64[64] y) { a = Mul (x, k)\ny = ArgMax <axis = 1, keepdims = 0> (a) }"
    models = [write_model(tmp_path / f"{n}.onnx", graph, k=np.float32([1] * 7 + [n])) for n in (1, 5)]
    report = tracediff.compare(*models, {"x": np.float32(random.normal(size=(64, 8)))})
    assert (report.outputs[0].holds_labels, report.is_count, "plain" in printed(report)) == (
        True,
        False,
        False,
    )


def test_a_failure_does_not_give_nan_in_decibels(tmp_path):
    message = describe_shortfall(compare_nan(tmp_path), 30)
    assert ("NaN" in message, "-200" in message) == (True, False)


@pytest.mark.parametrize(("node", "cause"), [("Transpose (a)", "layout"), ("Abs (a)", "operator")])
def test_a_fault_that_is_no_matter_of_precision_is_not_said_to_be_mended_in_float(
    tmp_path, random, node, cause
):
    graph = "g (float[8,8] x) => (float[8,8] y) {{ a = Tanh (x)\ny = {} }}"
    models = [
        write_model(tmp_path / f"{n}.onnx", graph.format(own)) for n, own in enumerate(["Identity (a)", node])
    ]
    report = tracediff.compare(*models, {"x": np.float32(random.normal(size=(8, 8)))})
    (confidence,) = report.verdict.answers["confidence"]
    assert (report.rows[0].cause, "that layer" in confidence, "in float" in confidence) == (
        cause,
        True,
        False,
    )


def test_nearly_all_is_not_rounded_to_all():
    assert Agreement("label", {0: np.array([9999, 10000, 10000])}).figure == "99.9%"


def test_a_wrong_input_is_said_once(cli, tmp_path):
    advice = compare_wrong_input(tmp_path).verdict.answers["advice"][0]
    result = cli("compare", tmp_path / "float.onnx", tmp_path / "faulty.onnx", "-i", tmp_path / "x.npy")
    assert (result.prose.count(advice), "own" in table_lines(result.out)[0]) == (1, False)


def test_a_wrong_input_in_arrays_is_not_told_to_use_a_flag_for_images(tmp_path):
    report = compare_wrong_input(tmp_path)
    assert (report.verdict.status, list(report.verdict.answers)) == (
        "input",
        ["loss", "where", "why", "advice"],
    )
    assert "preprocess" not in report.verdict.summary
    assert {(row.share, row.cause, row.role) for row in report.rows} == {(None, None, None)}
    assert [row.tensor for row in report.rows] == report.run["graph_order"]


@pytest.mark.parametrize("command", [[], *([own.callback.__name__] for own in app.registered_commands)])
def test_help_gives_a_switch_no_type(cli, command):
    text = cli(*command, "--help").out
    assert ("--help" in text, "<bool>" in text) == (True, False)
