"""`--generate` judges a decoder along the reference's answers. The oracle is a plain greedy loop."""

import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic
from support import write_model

import tracediff
from tracediff import Preprocessing, TracediffError
from tracediff.backends.session import ort

pytest.importorskip("tokenizers")

WORDS = ["<unk>", "<end>", "<user>", "<bot>", *(f"w{number}" for number in range(28))]
PROMPTS = [[4 + (5 * number + 3 * place) % 28 for place in range(3 + number % 4)] for number in range(16)]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> {% generation %}{{ m.content }}{% endgeneration %} {% endfor %}"
    "{% if add_generation_prompt %}<bot>{% endif %}"
)
TEXT, SIZE, STEPS = Preprocessing(tokenizer="."), 16, 8
# Each position reads the sum of all keys up to its own. `read` is what it makes of those in the cache.
DECODER = """g (int64[B,T] input_ids, int64[B,A] attention_mask, int64[B,T] position_ids, float[B,1,P,{head}] past_key)
    => (float[B,T,32] logits, float[B,1,A,{head}] present_key) {{
    words = Gather(table, input_ids)  places = Gather(order, position_ids)  x = Add(words, places)
    key = MatMul(x, keys)  new = Unsqueeze(key, ones)  present_key = Concat<axis = 2>(past_key, new)
    read = {read}  before = ReduceSum<keepdims = 0>(read, twos)  running = CumSum(key, one)
    all = Add(before, running)  seen = Sin(all)  mixed = Add(seen, x)  logits = MatMul(mixed, head) }}"""


def write_decoder(name, read="Identity(past_key)", head=SIZE, noise=0.0):
    generator = np.random.default_rng(0)
    shapes = {"table": (32, SIZE), "order": (32, SIZE), "keys": (SIZE, SIZE), "head": (SIZE, 32)}
    weights = {key: generator.standard_normal(shape, np.float32) for key, shape in shapes.items()}
    weights["keys"] /= 8
    weights["table"][2] *= 100  # as the first token's activations are in real models
    weights["head"] += noise * generator.standard_normal((SIZE, 32), np.float32)
    return write_model(name, DECODER.format(read=read, head=head), ones=[1], twos=[2], one=1, **weights)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = {"type": "WordLevel", "vocab": {w: n for n, w in enumerate(WORDS)}, "unk_token": "<unk>"}
    parts = {
        "version": "1.0",
        "added_tokens": [],
        "model": model,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
    }
    Path("tokenizer.json").write_text(json.dumps(parts))
    Path("tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "<end>"}))
    Path("p.txt").write_text("\n".join(" ".join(WORDS[n] for n in prompt) for prompt in PROMPTS))
    write_decoder("float.onnx")
    write_decoder("noisy.onnx", noise=0.3)


def loop(candidate, prompts=PROMPTS, stops=(1,), frame=([2], [3])):
    """The count of tokens, the share kept and the mean KL."""
    sessions, kept, divergences = [ort.InferenceSession(name) for name in ("float.onnx", candidate)], [], []
    for prompt in prompts:
        new, length, caches = frame[0] + prompt + frame[1], 0, [np.zeros((1, 1, 0, SIZE), np.float32)] * 2
        for _ in range(STEPS):
            places, length = np.arange(length, length + len(new))[None], length + len(new)
            feed = {"input_ids": [new], "attention_mask": [[1] * length], "position_ids": places}
            runs = [own.run(None, feed | {"past_key": c}) for own, c in zip(sessions, caches, strict=True)]
            first, second = (np.float64(run[0][0, -1]) - np.logaddexp.reduce(run[0][0, -1]) for run in runs)
            kept.append(first.argmax() == second.argmax())
            divergences.append(np.exp(first) @ (first - second))
            new, caches = [int(first.argmax())], [run[1] for run in runs]
            if new[0] in stops:
                break
    return pytest.approx((len(kept), np.mean(kept), np.mean(divergences)), abs=1e-4)


def compare(candidate, reference="float.onnx", **keywords):
    return tracediff.compare(reference, candidate, "p.txt", preprocessing=TEXT, generate=STEPS, **keywords)


def figures(generation):
    return generation["tokens"], generation["kept"], generation["kl"]


def test_the_figures_are_a_plain_loops_and_the_prompt_is_not_judged(cli):
    flags = f"-i p.txt --tokenizer . --generate {STEPS} --json r.json --bundle b.zip"
    result = cli("compare", "float.onnx", "noisy.onnx", *flags.split())
    report = json.loads(Path("r.json").read_text())
    generation, parting = report["generation"], report["generation"]["texts"][0]
    assert figures(generation) == loop("noisy.onnx")
    assert generation["kept_at_once"] == generation["kept"] < 0.9
    assert report["outputs"][0]["agreement"] == pytest.approx(generation["kept"], abs=0.02)
    assert report["verdict"]["status"] == "localized" and not report.get("untested")
    ours, theirs = (parting[side].split() for side in ("reference", "candidate"))
    assert [a == b for a, b in zip(ours, theirs, strict=False)].index(False) == parting["token"]
    assert parting["candidate"] in result.prose and parting["candidate"] in cli("show", "r.json").prose
    with zipfile.ZipFile("b.zip") as bundle:
        assert not any(parting["reference"].encode() in bundle.read(name) for name in bundle.namelist())


def test_a_fault_at_the_prompts_positions_alone_changes_no_answer():
    model = onnx.load("float.onnx")
    model.graph.node[-1].output[0] = "sound"
    nodes = "g () => () { at = Equal(input_ids, twos)  rows = Unsqueeze(at, twos)  wrong = Neg(sound) "
    nodes += "logits = Where(rows, wrong, sound) }"
    model.graph.node.extend(onnx.parser.parse_graph(nodes).node)
    onnx.save(model, "start.onnx")
    Path("generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    report = compare("start.onnx")
    assert (report.verdict.snr_db, report.generation.texts) == (200, [])
    assert figures(report.to_dict()["generation"]) == loop("start.onnx", stops=(1, 2))
    assert tracediff.compare("float.onnx", "start.onnx", "p.txt", preprocessing=TEXT).generation is None


def test_a_loss_in_the_cache_is_not_ok_though_one_run_hides_it():
    report = compare(write_decoder("cache.onnx", read="Round(past_key)"))
    assert figures(report.to_dict()["generation"]) == loop("cache.onnx")
    assert (report.verdict.status, report.generation.kept_at_once) == ("inconclusive", 1)


def test_dynamic_ranges_are_measured_step_by_step_and_the_gap_is_said():
    quantize_dynamic("float.onnx", "dynamic.onnx", op_types_to_quantize=["MatMul"], reduce_range=True)
    report = compare("dynamic.onnx", fast=True)
    assert figures(report.to_dict()["generation"]) == loop("dynamic.onnx")
    assert report.generation.depends_on_steps
    assert f"{report.generation.kept_at_once:.1%}" in " ".join(report.verdict.answers["confidence"])


def test_genais_layout_takes_the_size_of_a_head_and_the_template_from_its_files():
    write_decoder("open.onnx", head="D")
    with pytest.raises(TracediffError, match=r"genai_config\.json"):
        compare("noisy.onnx", "open.onnx")
    Path("genai_config.json").write_text('{"model": {"eos_token_id": 9, "decoder": {"head_size": 16}}}')
    Path("chat_template.jinja").write_text("{{ eos_token }} {{ messages[0].content }}")
    report = compare("noisy.onnx", "open.onnx", fast=True)
    assert figures(report.to_dict()["generation"]) == loop("noisy.onnx", stops=(1, 9), frame=([1], []))


def test_fix_proves_its_repair_step_by_step_on_held_out_prompts():
    quantize_dynamic("float.onnx", "dynamic.onnx", op_types_to_quantize=["MatMul"])
    result = tracediff.fix(
        "float.onnx", "dynamic.onnx", "p.txt", "fixed.onnx", preprocessing=TEXT, generate=STEPS, max_float=100
    )
    before, after = result.to_dict()["generation"].values()
    assert figures(before) == loop("dynamic.onnx", PROMPTS[1::2])
    assert figures(after) == loop("fixed.onnx", PROMPTS[1::2])
    assert after["kl"] < before["kl"] / 2


def test_what_cannot_generate_is_refused():
    encoder = "g (int64[1,{}] input_ids) => (float[1,N,{}] y) {{ y = Gather(table, input_ids) }}"
    for length, width, words in (("N", 4, "4 columns"), (9, 32, "exactly 9")):
        write_model("m.onnx", encoder.format(length, width), table=np.ones((32, width), np.float32))
        with pytest.raises(TracediffError, match=words):
            compare("m.onnx", "m.onnx")
    with pytest.raises(TracediffError, match="Give the models"):
        compare(tracediff.dump("noisy.onnx", "p.txt", "trace", preprocessing=TEXT))
    with pytest.raises(TracediffError, match="from prompts"):
        tracediff.compare("m.onnx", "m.onnx", {"input_ids": [[1] * 9]}, generate=2)
    with pytest.raises(TracediffError, match="1 or more"):
        tracediff.compare("float.onnx", "float.onnx", "p.txt", preprocessing=TEXT, generate=0)
    Path("chat_template.jinja").write_text("{{ raise_exception('needs a system message') }}")
    with pytest.raises(TracediffError, match="needs a system message"):
        compare("noisy.onnx")
