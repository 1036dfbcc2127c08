"""Real applications from end to end: Whisper's three files, and a chat model in 4 bits."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT

from tracediff.backends.session import ort

pytestmark = pytest.mark.downloads

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# optimum needs an older transformers, so the exporters are installed apart.
OPTIMUM = (
    "optimum-onnx==0.1.0 optimum==2.1.0 transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.1 "
)
OPTIMUM += "requests urllib3 certifi charset_normalizer"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export(name, packages, command):
    """Run an exporter once, into the cache. Its `command` ends where the output folder goes."""
    from scripts.benchmarks.helpers.real_models import find_cache

    target = find_cache() / "exports" / name
    if not target.exists():
        if not Path("site").exists():
            install = "-m pip install --quiet --no-deps --no-compile --target site"
            subprocess.run([sys.executable, *install.split(), *packages.split()], check=True)
        partial, environment = target.with_suffix(".partial"), os.environ | {"PYTHONPATH": "site"}
        subprocess.run([sys.executable, "-m", *command.split(), partial], env=environment, check=True)
        partial.rename(target)
    return target


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng speaks the recordings")
def test_whispers_encoder_loses_the_words_and_its_decoders_do_not(cli):
    import soundfile

    from scripts.benchmarks.helpers.jobs import converting, samples, texts

    task = "--task automatic-speech-recognition-with-past --no-post-process"
    whisper = export("whisper", OPTIMUM, f"optimum.exporters.onnx -m openai/whisper-tiny {task}")
    Path("speech").mkdir()
    for number, sentence in enumerate(texts.SENTENCES[6:9]):
        soundfile.write(f"speech/{number}.wav", samples.speak(sentence), samples.WHISPER_RATE)
        Path(f"speech/{number}.txt").write_text(sentence)
    application = [sys.executable, ROOT / "scripts/examples/transcribe.py", whisper, "speech"]
    assert cli("record", "-o", "feeds", "--limit", "200MB", "--", *application).status == 0
    converting.quantize_static(
        whisper / "encoder_model.onnx", "encoder_model.onnx", Path("feeds/encoder_model")
    )
    metrics = {}
    for name in ("encoder_model", "decoder_model", "decoder_with_past_model"):
        if name != "encoder_model":
            converting.quantize_dynamic(whisper / f"{name}.onnx", f"{name}.onnx")
        command = subprocess.list2cmdline([*application, f"--{name}", "{model}"])
        flags = f"{name}.onnx -i feeds/{name} --fast --lower-is-better --max-drop 0.05 --json r.json"
        assert cli("compare", whisper / f"{name}.onnx", *flags.split(), "--evaluate", command).status == 0
        report = json.loads(Path("r.json").read_text())
        metrics[name] = report["metric"]
        assert (report["verdict"]["status"] == "ok") == (name != "encoder_model"), report["metric"]
    assert metrics["encoder_model"]["drop"] > 0.3


def test_a_chat_model_in_4_bits_keeps_the_tokens_that_a_plain_loop_counts(cli):
    from huggingface_hub.constants import HF_HUB_CACHE
    from transformers import AutoTokenizer

    build = (
        f"onnxruntime_genai.models.builder -m {CHAT} -e cpu -c {HF_HUB_CACHE} --extra_options hf_token=false"
    )
    folders = [
        export(f"chat-{p}", "onnxruntime-genai==0.18.0", f"{build} -p {p} -o") for p in ("fp32", "int4")
    ]
    models, prompts = (
        [own / "model.onnx" for own in folders],
        ["Why is the sky blue?", "What is 12 times 11?"],
    )
    Path("prompts.txt").write_text("\n".join(prompts))
    flags = "-i prompts.txt --generate 24 --fast --json r.json --tokenizer"
    assert cli("compare", *models, *flags.split(), folders[0]).status == 0

    tokenizer, sessions, kept = (
        AutoTokenizer.from_pretrained(CHAT),
        list(map(ort.InferenceSession, models)),
        [],
    )
    names = [own.name for own in sessions[0].get_inputs() if own.name.startswith("past")]
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in names)]
    for prompt in prompts:
        chat = [{"role": "user", "content": prompt}]
        new = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        caches = [dict.fromkeys(names, np.zeros((1, 3, 0, 64), np.float32))] * 2
        for length in range(len(new), len(new) + 24):
            feed = {"input_ids": [new], "attention_mask": [[1] * length]}
            runs = [own.run(outputs, feed | cache) for own, cache in zip(sessions, caches, strict=True)]
            ours, theirs = (int(run[0][0, -1].argmax()) for run in runs)
            kept.append(ours == theirs)
            new, caches = [ours], [dict(zip(names, run[1:], strict=True)) for run in runs]
            if ours == tokenizer.eos_token_id:
                break
    generation = json.loads(Path("r.json").read_text())["generation"]
    assert (generation["tokens"], generation["kept"]) == (len(kept), pytest.approx(np.mean(kept)))
