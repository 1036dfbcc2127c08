"""Score a model against the float one, by what its user would lose."""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from typing import Literal

import numpy as np

from scripts.benchmarks.helpers.real_models import Feed

from .exporting import WHISPER
from .running import run_model


@dataclass(frozen=True)
class Score:
    value: float  # Higher is better.
    unit: Literal["share", "dB"]
    text: str


def score_labels(reference: Path, model: Path, feeds: list[Feed]) -> Score:
    """Measure the share of samples whose top class is kept."""
    return _score_top_classes(reference, model, feeds, "labels")


def score_tokens(reference: Path, model: Path, feeds: list[Feed]) -> Score:
    """Measure the share of positions whose most likely next token is kept."""
    return _score_top_classes(reference, model, feeds, "tokens")


def score_real_tokens(reference: Path, model: Path, feeds: list[Feed]) -> Score:
    """Measure the SNR of the hidden states, without the padding."""
    is_real = np.concatenate([feed["attention_mask"] for feed in feeds]).astype(bool)
    expected, found = (np.concatenate(run_model(path, feeds))[is_real] for path in (reference, model))
    snr_db = measure_snr_db(expected, found)
    return Score(snr_db, "dB", f"{snr_db:.1f} dB over the real tokens{'' if found.any() else ', all zeros'}")


def score_transcripts(reference: Path, model: Path, feeds: list[Feed]) -> Score:
    """Measure the share of the float transcript's words that are kept, in order."""
    expected, found = (transcribe(run_model(path, feeds)) for path in (reference, model))
    kept = sum(
        block.size
        for pair in zip(expected, found, strict=True)
        for block in SequenceMatcher(None, *pair, autojunk=False).get_matching_blocks()
    )
    return _score_share(kept, sum(map(len, expected)), "words")


def score_voice(reference: Path, model: Path, feeds: list[Feed]) -> Score:
    """Measure the SNR of the magnitude spectrograms, with the noise turned off and the frames aligned.

    A waveform's SNR says nothing here: one phoneme that lasts a frame longer shifts all that follows.
    """
    # The scales are the sound's noise, the length, and the durations' noise.
    feeds = [feed | {"scales": feed["scales"] * [0, 1, 0]} for feed in feeds]
    expected, found = (run_model(path, feeds) for path in (reference, model))
    pairs = list(zip(expected, found, strict=True))
    aligned = [align_frames(*map(compute_spectrogram, pair)) for pair in pairs]
    snr_db = measure_snr_db(*np.concatenate(aligned, axis=1))
    drift = np.mean([abs(second.size / first.size - 1) for first, second in pairs])
    return Score(snr_db, "dB", f"{snr_db:.1f} dB on aligned spectrograms, lengths differ by {drift:.1%}")


def _score_top_classes(reference: Path, model: Path, feeds: list[Feed], noun: str) -> Score:
    expected, found = (
        np.concatenate([logits.argmax(-1).ravel() for logits in run_model(path, feeds)])
        for path in (reference, model)
    )
    return _score_share(int(np.sum(expected == found)), expected.size, noun)


def _score_share(kept: int, total: int, noun: str) -> Score:
    return Score(kept / total, "share", f"{kept / total:.0%} of {noun} kept ({kept} of {total})")


def measure_snr_db(expected: np.ndarray, found: np.ndarray) -> float:
    if not np.isfinite(found).all():
        return -np.inf
    expected = expected.astype(np.float64)
    noise = np.sum((found - expected) ** 2)
    return float(10 * np.log10(np.sum(expected**2) / noise)) if noise else np.inf


def transcribe(encodings: list[np.ndarray]) -> list[list[str]]:
    """Decode each of the encoder's outputs to words, with Whisper's float decoder."""
    import torch
    from transformers import AutoTokenizer, WhisperForConditionalGeneration
    from transformers.modeling_outputs import BaseModelOutput

    torch.set_num_threads(1)
    tokens = WhisperForConditionalGeneration.from_pretrained(WHISPER).generate(
        encoder_outputs=BaseModelOutput(torch.from_numpy(np.concatenate(encodings))),
        language="en",
        task="transcribe",
        max_length=48,
    )
    texts = AutoTokenizer.from_pretrained(WHISPER).batch_decode(tokens, skip_special_tokens=True)
    return [re.findall(r"[\w']+", text.lower()) for text in texts]


def compute_spectrogram(sound: np.ndarray) -> np.ndarray:
    """Compute magnitudes by frame and frequency, with Piper's own window and hop."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(sound.ravel(), 512), 1024)[::256]
    return np.abs(np.fft.rfft(frames * np.hanning(1024)))


def align_frames(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Stack two spectrograms, with frames repeated as dynamic time warping pairs them."""
    from scipy.spatial.distance import cdist

    costs = np.full((len(first) + 1, len(second) + 1), np.inf)
    costs[0, 0] = 0
    for (row, column), distance in np.ndenumerate(cdist(first, second, "sqeuclidean")):
        before = min(costs[row, column], costs[row, column + 1], costs[row + 1, column])
        costs[row + 1, column + 1] = before + distance
    pairs = []
    row, column = len(first), len(second)
    while row and column:
        pairs.append((first[row - 1], second[column - 1]))
        steps = [(row - 1, column - 1), (row - 1, column), (row, column - 1)]
        row, column = min(steps, key=costs.__getitem__)
    return np.stack(pairs[::-1], axis=1)
