"""Lines of text become a language model's inputs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, naive_snr, plain_outputs, write_model

import tracediff
from tracediff import Preprocessing, TracediffError
from tracediff.base.errors import collect_warnings
from tracediff.data.inputs.finding import find_inputs
from tracediff.graph.model import InputSpec

pytest.importorskip("tokenizers")

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "good", "bad", "café"]
PADDING = {"strategy": {"Fixed": 16}, "direction": "Left", "pad_id": 6, "pad_type_id": 0, "pad_token": "café"}
ENCODER = "g (int64[1,{0}] input_ids, int64[1,{0}] attention_mask) => (float[1,{0}] y) {{ {1} }}"
BODY = "kept = Mul(input_ids, attention_mask) y = Cast<to = 1>(kept)"


def save_tokenizer(**settings):
    """Write the file directly, since versions 0 and 1 of the library build it differently."""
    parts = {
        "model": {"type": "WordLevel", "vocab": {w: n for n, w in enumerate(WORDS)}, "unk_token": "[UNK]"},
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 2], "cls": ["[CLS]", 1]},
    }
    Path("tokenizer.json").write_text(json.dumps({"version": "1.0", "added_tokens": [], **parts, **settings}))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer()
    Path("a.txt").write_bytes("\ufeffgood café\r\n \r\nbad bad good what\r\n".encode())


def fed(given="a.txt", **shapes):
    """Each keyword is an input's shape. Caches are float16, and all else int32."""
    specs = [InputSpec(n, np.dtype(np.float16 if "past" in n else np.int32), s) for n, s in shapes.items()]
    with collect_warnings() as warnings:
        inputs = find_inputs(given, Preprocessing(tokenizer=".")).adapt(specs)
        feeds = [inputs.feed(sample, specs) for sample in range(len(inputs))]
    assert all(feed[spec.name].dtype == spec.dtype for feed in feeds for spec in specs)
    return feeds, [warning.code for warning in warnings]


def rows(feed):
    return {name: value[0].tolist() if value.ndim == 2 else value.shape for name, value in feed.items()}


def test_every_input_of_a_decoder_is_filled_and_nothing_is_padded():
    save_tokenizer(padding=PADDING)  # as the files of some published models ask
    names = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids", "position_ids"), (None, None))
    caches = {"past_key_values.0.key": (None, 2, None, 4), "past_1": (2, None, 2, None, 4)}
    (first, second), warnings = fed(**names, **caches, use_cache_branch=(1,))
    assert rows(first) == {
        "input_ids": [1, 4, 6, 2],
        "attention_mask": [1, 1, 1, 1],
        "token_type_ids": [0, 0, 0, 0],
        "position_ids": [0, 1, 2, 3],
        "past_key_values.0.key": (1, 2, 0, 4),
        "past_1": (2, 1, 2, 0, 4),
        "use_cache_branch": (1,),
    }
    assert (rows(second)["input_ids"], warnings) == ([1, 5, 5, 4, 0, 2], [])


def test_a_line_keeps_its_leading_spaces_only():
    Path("a.txt").write_text(" good \t\n")
    assert find_inputs("a.txt", Preprocessing(tokenizer=".")).samples[0][None].text == " good"


def test_a_fixed_length_is_padded_or_cut_with_a_warning():
    (first, second), warnings = fed(**{"input_word_ids:0": (2, 5), "input_mask:0": (2, 5)})
    assert list(rows(first).values()) == [[1, 4, 6, 2, 3], [1, 1, 1, 1, 0]]
    assert (second["input_word_ids:0"].tolist(), warnings) == ([[1, 5, 5, 4, 2]] * 2, ["truncated-text"])


def test_the_tokenizers_config_gives_the_limit_and_the_padding():
    config = {"model_max_length": 3, "pad_token": "bad", "padding_side": "left"}
    Path("tokenizer_config.json").write_text(json.dumps(config))
    feeds, warnings = fed(x=(1, None))
    assert (rows(feeds[0]), warnings) == ({"x": [1, 4, 2]}, ["truncated-text"])
    feeds, _ = fed(input_ids=(1, 6), position_ids=(1, 6))
    assert list(rows(feeds[0]).values()) == [[5, 5, 1, 4, 6, 2], [0, 0, 0, 1, 2, 3]]


def test_the_tokenizers_own_file_gives_the_limit_and_the_padding():
    truncation = {"max_length": 5, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    save_tokenizer(padding=PADDING, truncation=truncation)
    assert [rows(feed)["x"] for feed in fed(x=(1, None))[0]] == [[1, 4, 6, 2], [1, 5, 5, 4, 2]]
    assert [rows(feed)["x"] for feed in fed(x=(1, 6))[0]] == [[6, 6, 1, 4, 6, 2], [1, 5, 5, 4, 0, 2]]


def test_a_cache_of_fixed_size_is_masked_out():
    feeds, _ = fed(input_ids=(1, 5), attention_mask=(1, 8), past_key=(1, 2, 3, 4))
    assert rows(feeds[0])["attention_mask"] == [0, 0, 0, 1, 1, 1, 1, 0]


def test_an_input_that_text_cannot_fill_takes_a_file():
    with pytest.raises(TracediffError, match=r"Cannot fill 'speaker'.*NAME=PATH"):
        fed(input_ids=(1, None), speaker=(1,))
    np.save("s.npy", np.int32([7]))
    feeds, _ = fed(["a.txt", "speaker=s.npy"], input_ids=(1, None), speaker=(1,))
    assert [feed["speaker"].item() for feed in feeds] == [7, 7]


def test_an_open_model_is_padded_like_the_fixed_one_that_it_is_compared_with(cli):
    write_model("open.onnx", ENCODER.format("N", BODY))
    write_model("fixed.onnx", ENCODER.format(8, BODY))
    for sides in (("open.onnx", "fixed.onnx"), ("fixed.onnx", "open.onnx")):
        result = cli("compare", *sides, "-i", "a.txt", "--tokenizer", "tokenizer.json")
        assert (result.status, result.out[:2], result.err) == (0, "OK", "")
    trace = tracediff.dump("open.onnx", "a.txt", "t", preprocessing=Preprocessing(tokenizer="."))
    assert (trace.samples, trace.read("y").tolist()) == (["a.txt:1", "a.txt:3"], [[1, 4, 6, 2]])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("-i a.txt", "add --tokenizer"),
        ("-i a.txt --tokenizer gpt2", "does not exist"),
        ("-i a.txt --tokenizer a.txt", "is not a tokenizer"),
        ("-i wide.txt --tokenizer .", "not UTF-8"),
        ("-i empty.txt --tokenizer .", "holds no text"),
        ("-i table.csv --tokenizer .", "Save it as .txt"),
        ("-i a.txt --tokenizer . --json a.txt", "own inputs"),
        ("-i a.txt --tokenizer . --json tokenizer.json", "own inputs"),
    ],
)
def test_bad_text_or_a_bad_tokenizer_gets_a_message(cli, arguments, words):
    write_model("m.onnx", ENCODER.format("N", BODY))
    Path("wide.txt").write_text("good", encoding="utf-16")
    Path("empty.txt").write_text("\n")
    Path("table.csv").write_text("good,1")
    result = cli("compare", "m.onnx", "m.onnx", *arguments.split())
    assert (result.status, words in result.prose) == (2, True), result.prose


def test_a_missing_extra_gets_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(TracediffError, match=r"pip install '\.\[text\]'"):
        fed(input_ids=(1, None))


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("job", "repository"),
    [("distilbert-dynamic", "distilbert/distilbert-base-uncased"), ("gpt2-dynamic", "distilbert/distilgpt2")],
)
def test_real_models_are_compared_from_text_as_transformers_would_feed_them(cli, job, repository):
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    from scripts.benchmarks.helpers.jobs import prepare_job

    prepared = prepare_job(job)
    reference, candidate = prepared.reference, prepared.candidate
    lines = ["A wonderful film, truly.", "I hated every minute in that café!"]
    Path("a.txt").write_text("\n".join(lines), encoding="utf-8")
    feeds = [dict(AutoTokenizer.from_pretrained(repository)(line, return_tensors="np")) for line in lines]
    for feed in feeds:
        feed.pop("token_type_ids", None)
        if job.startswith("gpt2"):
            feed["position_ids"] = feed["attention_mask"].cumsum(1) - 1
            empty = np.zeros((1, 12, 0, 64), np.float32)
            feed |= {f"past_key_values.{n}.{part}": empty for n in range(6) for part in ("key", "value")}
    flags = ("-i", "a.txt", "--tokenizer", hf_hub_download(repository, "tokenizer.json"), "--json", "r.json")
    assert cli("compare", reference, candidate, "--fast", *flags).status == 0
    oracle = naive_snr(plain_outputs(reference, feeds)[0], plain_outputs(candidate, feeds)[0])
    assert json.loads(Path("r.json").read_text())["outputs"][0]["snr_db"] == pytest.approx(oracle, abs=0.01)


@pytest.mark.downloads
@pytest.mark.parametrize("version", ["==0.20.0", ">=1,<2"])
def test_the_oldest_and_the_newest_library_pass_these_tests(version, tmp_path):
    install = ["install", "--quiet", "--no-deps", "--target", tmp_path / "site", f"tokenizers{version}"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    command = [sys.executable, "-m", "pytest", "-q", "--basetemp", tmp_path / "runs", __file__]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert (result.returncode, "passed" in result.stdout) == (0, True), result.stdout


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("p.csv", '"good, café",bad\nbad,good good\n'),
        (
            "p.csv",
            "\ufeffMy pairs;;\r\nID;Hypothesis;Premise\r\n1;bad;good, café\r\n;;\r\n2;good good;bad\r\n",
        ),
        ("p.csv", 'links,rechts,label\n"good,\ncafé", bad ,yes\nbad,good good,no'),
        ("p.tsv", 'genre\tsentence1\tsentence2\nnews\tgood" café\tbad\n"news\tbad\tgood good\n'),
    ],
)
def test_a_table_gives_sentence_pairs_however_it_was_saved(name, table):
    Path(name).write_bytes(table.encode())
    feeds, _ = fed(name, input_ids=(1, None), token_type_ids=(1, None))
    assert [list(rows(feed).values()) for feed in feeds] == [
        [[1, 4, 0, 6, 2, 5, 2], [0, 0, 0, 0, 0, 1, 1]],
        [[1, 5, 2, 4, 4, 2], [0, 0, 0, 1, 1, 1]],
    ]


def test_a_long_pair_keeps_some_of_both_texts():
    Path("p.csv").write_text("good good good good,bad\n")
    assert rows(fed("p.csv", x=(1, 6))[0][0]) == {"x": [1, 4, 4, 2, 5, 2]}


@pytest.mark.parametrize(
    ("table", "words"),
    [
        ("a b,c d\ne, f,g h\na b,c d", "Line 2"),
        ("a b,c d\ne f,\n", "Line 2"),
        ("a b,c d,e f\n", "found 3"),
        ("text,label\ngood film,positive", "found 1"),
    ],
)
def test_a_table_that_is_not_of_pairs_is_refused(table, words):
    Path("p.csv").write_text(table)
    with pytest.raises(TracediffError, match=words):
        fed("p.csv", x=(1, None))
