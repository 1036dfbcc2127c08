"""What every format says: the verdict's answers, each layer's role, and no wall of names."""

import io
from dataclasses import replace

import numpy as np
import onnx
import pandas as pd
import pytest
from onnxruntime.quantization import quantize_dynamic
from report_support import compared, faulty_chain, made_report, printed, write_chain
from support import CLASSIFIER, feeds, write_model

import tracediff
from tracediff.diagnosis.result import Output
from tracediff.diagnosis.roles import assign_roles
from tracediff.diagnosis.wording import share_by_block
from tracediff.report.csv_json import to_csv
from tracediff.report.html import to_html
from tracediff.report.markdown import to_markdown

CULPRIT = "/block3/depthwise/act/Clip_output_0"
FORMATS = pytest.mark.parametrize(
    "show", [lambda report: printed(report, 500), to_markdown, to_html], ids=["terminal", "markdown", "html"]
)


@pytest.fixture(scope="module")
def broken():
    return tracediff.compare(CLASSIFIER / "float.onnx", CLASSIFIER / "int8_broken.onnx", feeds(CLASSIFIER, 2))


@FORMATS
def test_the_answers_come_first_and_nothing_is_said_twice(broken, show):
    text = show(broken).split("<script")[0].split("</style>")[-1]
    places = [text.index(words) for words in ("Where", "by block", "Why", "To do", "How sure", "victim of ")]
    assert places == sorted(places)
    assert [text.count(words) for words in ("with min-max", "are pinned")] == [1, 1]
    assert "the scores less their mean" in text  # why the verdict's figure is not the plain one


def test_a_victim_follows_from_its_source_and_a_harmless_layer_has_no_alarming_cause(broken):
    layers = pd.read_csv(io.BytesIO(to_csv(broken).encode())).set_index("tensor")
    after = {CULPRIT}
    for node in onnx.load(CLASSIFIER / "float.onnx").graph.node:
        after |= set(node.output) if after & set(node.input) else set()
    victims = layers[layers.role == "victim"]
    assert (set(victims.index), set(victims.inherits_from)) == (
        after & set(layers.index) - {CULPRIT},
        {CULPRIT},
    )
    assert set(layers.role[~layers.index.isin(after)]) == {"harmless"}
    assert set(layers.cause.dropna()) == {"clipping", "rounding"}


def test_a_fault_that_the_outputs_hardly_feel_keeps_its_cause(tmp_path):
    report = compared(faulty_chain(tmp_path, ["a", "b", "c"], fault=1.02))
    first = report.rows[0]
    assert (report.verdict.status, first.tensor, first.role, first.cause) == (
        "ok",
        "b",
        "contributor",
        "operator",
    )


def test_many_small_errors_that_add_up_are_not_called_harmless(tmp_path):
    names = [f"t{n}" for n in range(30)]
    arguments = faulty_chain(tmp_path, names)
    write_chain(arguments[1], names, [1.01] * len(names))  # each alone leaves 40 dB
    assert sum(row.role == "harmless" for row in compared(arguments).rows) <= 5


def test_an_inconclusive_verdict_clears_no_layer(broken):
    verdict = replace(broken.verdict, status="inconclusive", culprits=[])
    assert {row.role for row in assign_roles(replace(broken, verdict=verdict)).rows} == {None}


@pytest.mark.parametrize("show", [printed, to_markdown])
def test_a_group_of_culprits_is_one_row(show):
    names = [f"block{n}/mask" for n in range(6)]
    report = made_report([*names, "last"])
    report.rows[:6] = [replace(row, cause="mask", share=0.15) for row in report.rows[:6]]
    report.run["culprits"] = names
    text = show(report)
    assert [name for name in names if name in text] == names[:1]
    assert all(words in text for words in ("mask x6", "90%", "7 of 7 layers"))
    assert all(name in printed(report, top=0) for name in names)


@pytest.mark.parametrize("show", [printed, to_markdown])
def test_thirteen_outputs_do_not_fill_the_screen(show):
    caches = [Output(f"present.{n}", 0.9, 0.1, 6.0, kind="state") for n in range(12)]
    logits = Output("logits", 0.9, 0.1, 20.0, kind="classes", judged_snr_db=20.0)
    text = show(made_report(["a"], outputs=[*caches, logits]))
    assert ("logits" in text, text.count("present."), "12 more outputs" in text) == (True, 2, True)


def test_the_helper_tensors_of_dynamic_quantization_are_only_in_the_json(tmp_path, random):
    graph = "g (float[4,16] x) => (float[4,16] y) { a = MatMul (x, w)\nb = MatMul (x, v)\ny = Mul (a, b) }"
    weights = dict(zip("wv", np.float32(random.normal(size=(2, 16, 16))), strict=True))
    reference = write_model(tmp_path / "float.onnx", graph, **weights)
    quantize_dynamic(onnx.load(reference), tmp_path / "q.onnx", reduce_range=True)
    report = tracediff.compare(reference, tmp_path / "q.onnx", {"x": weights["w"][:4]})
    assert "x_scale" in {entry.tensor for entry in report.unmatched}
    assert "Left out" not in printed(report)


@pytest.mark.parametrize("prefix", ["", "/bert", "/wav2vec2", "/t5/gpt2"])
def test_blocks_are_found_whatever_the_model_is_called(prefix):
    names = [
        f"{prefix}/layer.{n}/{part}/MatMul_output_0" for n in range(3) for part in ("q", "k", "fc1", "fc2")
    ]
    assert share_by_block(names, {names[5]: 1.0}) == {f"{prefix}/layer.{n}": n == 1 for n in range(3)}
