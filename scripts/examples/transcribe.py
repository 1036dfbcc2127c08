"""An application of three models, which knows nothing of tracediff: transcribe speech with optimum's export of Whisper.

Each WAV file has 16 kHz and one channel, and its words in a .txt beside it. The last line is the word error rate.
"""

import argparse
import re
from pathlib import Path

import numpy as np
import onnxruntime
import soundfile
from tokenizers import Tokenizer
from transformers import WhisperFeatureExtractor

FILES = ("encoder_model", "decoder_model", "decoder_with_past_model")
START = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")
MOST_TOKENS = 48


def run(session: onnxruntime.InferenceSession, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Give a model's outputs, each cache under the name of the input that takes it."""
    results = session.run(None, {own.name: values[own.name] for own in session.get_inputs()})
    names = (own.name.replace("present", "past_key_values") for own in session.get_outputs())
    return dict(zip(names, results, strict=True))


def transcribe(
    features: np.ndarray, sessions: list[onnxruntime.InferenceSession], tokenizer: Tokenizer
) -> str:
    encoder, first, later = sessions
    values = {
        "encoder_hidden_states": run(encoder, {"input_features": features})["last_hidden_state"],
        "input_ids": np.array([list(map(tokenizer.token_to_id, START))], np.int64),
    }
    tokens = []
    while len(tokens) < MOST_TOKENS and tokens[-1:] != [tokenizer.token_to_id("<|endoftext|>")]:
        values |= run(later if tokens else first, values)
        values["input_ids"] = values["logits"][:, -1:].argmax(-1)
        tokens.append(values["input_ids"].item())
    return tokenizer.decode(tokens)


def split_words(text: str) -> list[str]:
    return re.findall(r"[\w']+", text.lower())


def count_errors(said: list[str], heard: list[str]) -> int:
    """Count the words to insert, delete or replace."""
    row = list(range(len(heard) + 1))
    for count, word in enumerate(said, 1):
        above, row = row, [count]
        for place, other in enumerate(heard):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[-1] + 1))
    return row[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path, help="the folder that optimum wrote")
    parser.add_argument("speech", type=Path, help="the folder of recordings")
    for name in FILES:
        parser.add_argument(f"--{name}", help="another file for this model")
    given = parser.parse_args()
    paths = (getattr(given, name) or given.export / f"{name}.onnx" for name in FILES)
    sessions = list(map(onnxruntime.InferenceSession, paths))
    tokenizer = Tokenizer.from_file(str(given.export / "tokenizer.json"))
    extract = WhisperFeatureExtractor.from_pretrained(given.export)
    errors = words = 0
    for path in sorted(given.speech.glob("*.wav")):
        sound, rate = soundfile.read(path)
        features = extract(sound, sampling_rate=rate, return_tensors="np").input_features
        print(heard := transcribe(features, sessions, tokenizer))
        said = split_words(path.with_suffix(".txt").read_text(encoding="utf-8"))
        errors, words = errors + count_errors(said, split_words(heard)), words + len(said)
    print(f"Word error rate: {errors / words:.3f}")


if __name__ == "__main__":
    main()
