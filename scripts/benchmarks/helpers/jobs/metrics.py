"""Each task's own metric, for one sample: `metric(outputs, expected)`, where `expected` is the float model's outputs.

Higher is better, and NaN leaves the sample out.
"""

from difflib import SequenceMatcher

import numpy as np

from scripts.benchmarks.helpers.jobs import scoring

Outputs = dict[str, np.ndarray]


def top_class_kept(outputs: Outputs, expected: Outputs) -> float:
    """The share of labels or next tokens that stay the same."""
    found, wanted = _read_first(outputs, expected)
    return float(np.mean(found.argmax(-1) == wanted.argmax(-1)))


def sentence_cosine(outputs: Outputs, expected: Outputs) -> float:
    """The cosine between the two sides' mean hidden states, over the first eight tokens, which are never padding."""
    found, wanted = (side[:, :8].mean(axis=1) for side in _read_first(outputs, expected))
    norms = np.linalg.norm(found, axis=-1) * np.linalg.norm(wanted, axis=-1)
    return float(np.mean(np.nan_to_num(np.vecdot(found, wanted) / np.maximum(norms, 1e-30))))


def words_kept(outputs: Outputs, expected: Outputs) -> float:
    """The share of the float encoder's transcript that is kept, in order."""
    found, wanted = scoring.transcribe([np.float32(side) for side in _read_first(outputs, expected)])
    blocks = SequenceMatcher(None, wanted, found, autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks) / len(wanted) if wanted else np.nan


def spectrogram_likeness(outputs: Outputs, expected: Outputs) -> float:
    """One less the spectral convergence, once the frames are aligned. 0.9 is an SNR of 20 dB."""
    found, wanted = scoring.align_frames(*map(scoring.compute_spectrogram, _read_first(outputs, expected)))
    return float(1 - np.linalg.norm(found - wanted) / np.linalg.norm(wanted))


def reconstruction_kept(outputs: Outputs, expected: Outputs) -> float:
    """One less the error of an autoencoder's spectrogram, as a share of its spread."""
    found, wanted = _read_first(outputs, expected)
    return float(1 - np.sqrt(np.mean((found - wanted) ** 2)) / wanted.std())


def yolo_overlap(outputs: Outputs, expected: Outputs) -> float:
    def decode(side: Outputs) -> np.ndarray:
        rows = np.float64(side["output0"][0].T)
        centres, sizes, scores = rows[:, :2], rows[:, 2:4], rows[:, 4:]
        return np.column_stack([centres - sizes / 2, centres + sizes / 2, scores.max(1)])

    return _measure_overlap(decode(outputs), decode(expected), least_score=0.25)


def ultraface_overlap(outputs: Outputs, expected: Outputs) -> float:
    def decode(side: Outputs) -> np.ndarray:
        return np.column_stack([side["boxes"][0], side["scores"][0, :, 1]]).astype(float)

    return _measure_overlap(decode(outputs), decode(expected), least_score=0.7)


def centerface_overlap(outputs: Outputs, expected: Outputs) -> float:
    def decode(side: Outputs) -> np.ndarray:
        heat, scale, offset = (np.float64(side[name][0]) for name in ("537", "538", "539"))
        centres, sizes = np.indices(heat.shape[1:]) + offset + 0.5, np.exp(scale)
        return np.concatenate([centres - sizes / 2, centres + sizes / 2, heat]).reshape(5, -1).T

    return _measure_overlap(decode(outputs), decode(expected), least_score=0.5)


def _read_first(outputs: Outputs, expected: Outputs) -> tuple[np.ndarray, np.ndarray]:
    name = next(iter(expected))
    return np.float64(outputs[name]), np.float64(expected[name])


def _measure_overlap(found: np.ndarray, wanted: np.ndarray, least_score: float) -> float:
    """Average the IoU of each side's detections with the other's. Rows hold two corners and a score.

    A detection that is lost or new counts as 0. One that only slips under the threshold is still found.
    """
    overlaps = []
    for side, other in ((wanted, found), (found, wanted)):
        others = _suppress(other, least_score / 2)
        overlaps += [_compute_ious(row, others).max(initial=0) for row in _suppress(side, least_score)]
    return float(np.mean(overlaps)) if overlaps else np.nan


def _suppress(rows: np.ndarray, least_score: float) -> np.ndarray:
    rows, kept = rows[rows[:, 4] >= least_score], []
    while len(rows):
        kept.append(best := rows[rows[:, 4].argmax()])
        rows = np.delete(rows, rows[:, 4].argmax(), axis=0)
        rows = rows[_compute_ious(best, rows) < 0.45]
    return np.reshape(kept, (-1, 5))


def _compute_ious(row: np.ndarray, rows: np.ndarray) -> np.ndarray:
    shared = np.clip(np.minimum(row[2:4], rows[:, 2:4]) - np.maximum(row[:2], rows[:, :2]), 0, None).prod(1)
    union = np.prod(row[2:4] - row[:2]) + (rows[:, 2:4] - rows[:, :2]).prod(1) - shared
    return shared / np.maximum(union, 1e-30)
