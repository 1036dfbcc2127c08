"""Make each job's samples. Every function takes the float model, which a decoding step needs."""

import io
import itertools
import json
import subprocess
import wave
from pathlib import Path

import numpy as np
import onnx

from scripts.benchmarks.helpers import real_models
from scripts.benchmarks.helpers.real_models import Feed

from . import exporting
from .running import open_session
from .texts import COMPLAINTS, PRAISE, REVIEWED, SENTENCES, TASKS

Samples = dict[str, list[Feed]]  # By folder: inputs, fresh and perhaps calibration.

WHISPER_RATE = 16_000


def make_reviews(_reference: Path) -> Samples:
    """Make positive and negative reviews, padded to 32 tokens."""
    reviews = [f"{subject} {opinion}" for subject in REVIEWED for opinion in PRAISE + COMPLAINTS]
    # The fine-tuned model has no tokenizer.json, and shares its vocabulary with this one.
    feeds = _tokenize(
        "distilbert/distilbert-base-uncased", np.random.default_rng(0).permutation(reviews).tolist(), 32
    )
    return _split(feeds, inputs=32, fresh=100, calibration=16)


def make_sentences(_reference: Path) -> Samples:
    """Make sentences for MiniLM, padded to 32 tokens."""
    feeds = real_models.tokenize(real_models.MODELS["minilm"].repository, list(SENTENCES), 32)
    return _split(feeds, inputs=16, fresh=32)


def make_instructions(_reference: Path) -> Samples:
    """Make short prompts for T5, padded to 16 tokens."""
    prompts = [f"{task} {sentence}" for task, sentence in zip(itertools.cycle(TASKS), SENTENCES)]
    padded = [feed for feed in _tokenize(exporting.T5, prompts, 16) if not feed["attention_mask"].all()]
    return _split(padded, inputs=8, fresh=16)


def make_prompts(_reference: Path) -> Samples:
    """Make GPT-2 prompts of differing lengths, each with an empty cache."""
    feeds = [_start_prompt(feed["input_ids"]) for feed in _tokenize(exporting.GPT2, list(SENTENCES))]
    return _split(feeds, inputs=8, fresh=40)


def make_steps(reference: Path) -> Samples:
    """Make two GPT-2 decoding steps within each sentence, with the cache that the float model filled."""
    session = open_session(onnx.load(reference))
    feeds = []
    for feed in _tokenize(exporting.GPT2, list(SENTENCES)):
        tokens = feed["input_ids"]
        _, *present = session.run(None, _start_prompt(tokens))
        for position in (3, 6):
            # Attention is causal, so the start of a sentence's cache is the cache of its start.
            past = [part[:, :, :position] for part in present]
            feeds.append(_join_cache(tokens[:, position : position + 1], past))
    return _split(feeds, inputs=16, fresh=80)


def make_speech(_reference: Path) -> Samples:
    """Make Whisper's spectrograms of two spoken sentences each."""
    from transformers import WhisperFeatureExtractor

    extract = WhisperFeatureExtractor.from_pretrained(exporting.WHISPER)
    sounds = [speak(" ".join(SENTENCES[start : start + 2])) for start in range(0, 18, 2)]
    features = extract(sounds, sampling_rate=WHISPER_RATE, return_tensors="np").input_features
    return _split([{"input_features": row[None]} for row in features], inputs=2, fresh=3, calibration=4)


def make_phonemes(_reference: Path) -> Samples:
    """Make Piper's phoneme ids, with the voice's usual noise."""
    from huggingface_hub import hf_hub_download

    config = json.loads(Path(hf_hub_download(exporting.PIPER, f"{exporting.PIPER_VOICE}.json")).read_bytes())
    scales = [config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]
    feeds = []
    for sentence in SENTENCES[:8]:
        words = _run_espeak(sentence, "-q", "--ipa", "-v", config["espeak"]["voice"]).decode().split()
        phonemes = " ".join(words) + sentence[-1]  # espeak-ng drops the punctuation.
        # Piper marks the start and the end, and puts a blank between any two symbols.
        ids = [number for symbol in "_".join(f"^{phonemes}$") for number in config["phoneme_id_map"][symbol]]
        feeds.append(
            {
                "input": np.array([ids], np.int64),
                "input_lengths": np.array([len(ids)], np.int64),
                "scales": np.array(scales, np.float32),
            }
        )
    return _split(feeds, inputs=4, fresh=4)


def make_photographs(_reference: Path) -> Samples:
    """Make crops of photographs for an ImageNet classifier."""
    return _split(real_models.crop_photographs("", 40), inputs=8, fresh=32)


def _split(feeds: list[Feed], **counts: int) -> Samples:
    remaining = iter(feeds)
    return {folder: [next(remaining) for _ in range(count)] for folder, count in counts.items()}


def _tokenize(repository: str, texts: list[str], length: int | None = None) -> list[Feed]:
    feeds = real_models.tokenize(repository, texts, length)
    return [{name: feed[name] for name in ("input_ids", "attention_mask")} for feed in feeds]


def _start_prompt(tokens: np.ndarray) -> Feed:
    empty = np.zeros((1, exporting.GPT2_HEADS, 0, exporting.GPT2_HEAD_SIZE), np.float32)
    return _join_cache(tokens, [empty] * len(exporting.GPT2_CACHE))


def _join_cache(tokens: np.ndarray, past: list[np.ndarray]) -> Feed:
    """Build GPT-2's feed for the tokens that follow those in the cache."""
    start = past[0].shape[2]
    end = start + tokens.shape[1]
    return {
        "input_ids": tokens,
        "attention_mask": np.ones((1, end), np.int64),
        "position_ids": np.arange(start, end, dtype=np.int64)[None],
        **{f"past_key_values.{name}": part for name, part in zip(exporting.GPT2_CACHE, past, strict=True)},
    }


def speak(text: str) -> np.ndarray:
    """Synthesise speech at Whisper's sampling rate."""
    from scipy.signal import resample_poly

    with wave.open(io.BytesIO(_run_espeak(text, "--stdout", "-v", "en-us", "-s", "150"))) as file:
        sound = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 2**15
        return resample_poly(sound, WHISPER_RATE, file.getframerate()).astype(np.float32)


def _run_espeak(text: str, *options: str) -> bytes:
    return subprocess.run(["espeak-ng", *options, text], check=True, stdout=subprocess.PIPE).stdout
