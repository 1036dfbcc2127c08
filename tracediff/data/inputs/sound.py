"""Turn a sound file into a model's waveform: whole, or cut into consecutive frames."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.base.arrays import Array, Tensors
from tracediff.base.errors import TracediffError, first_few, import_extra, warn
from tracediff.base.resources import MOST_SAMPLES, check_fits_memory
from tracediff.data.inputs.images import Preprocessing
from tracediff.graph.model import InputSpec

SOUND_SUFFIXES = {".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff"}

_RATE = re.compile(r"sr|fs|sampl(e|ing)_?rate", re.IGNORECASE)
_LENGTH = re.compile(r"len(gth)?s?$", re.IGNORECASE)
_FEATURES = re.compile(r"(?<![a-z])(log_?)?(mel|mfcc|fbank|spec|mag|feat|stft)", re.IGNORECASE)
_MOST_CHANNELS = 8
# silero-vad leaves its length open, but takes only this frame and hop at each rate.
_SILERO_INPUTS, _SILERO_FRAMES = {"input", "state", "sr"}, {16_000: (576, 512), 8_000: (288, 256)}

Sound = tuple[Array, int]  # by time and channel, from -1 to 1; and the rate


def read_sound(path: Path, rate: int | None) -> Sound:
    """Decode a file, and resample it if a `rate` is given."""
    with _open(path) as file:
        check_fits_memory(
            4 * file.frames * file.channels * (rate or 1) // (file.samplerate if rate else 1), path
        )
        try:
            values = file.read(dtype="float32", always_2d=True)
        except (RuntimeError, ValueError) as error:
            raise TracediffError(f"{path} is damaged ({error}). Save or copy it again.") from error
    if not values.size:
        raise TracediffError(f"{path} holds no sound. Remove it.")
    if rate in (None, file.samplerate):
        return values, file.samplerate
    soxr = import_extra("soxr", "--sample-rate needs the soxr package", "sound", "soxr")
    return soxr.resample(values, file.samplerate, rate), rate


def _open(path: Path) -> Any:
    soundfile = import_extra("soundfile", "A sound file needs the soundfile package", "sound", "soundfile")
    try:
        return soundfile.SoundFile(path)
    except RuntimeError as error:
        raise TracediffError(f"Cannot read {path} as sound ({error}). Save it as WAV or FLAC.") from error


def check_rates(paths: Sequence[Path], preprocessing: Preprocessing) -> None:
    """Say at which rate the files are fed. A model does not state its own."""
    by_rate, wanted = dict[int, Path](), preprocessing.sample_rate
    for path in paths:
        with _open(path) as file:
            by_rate.setdefault(file.samplerate, path)
    if not paths and (wanted or preprocessing.frame):
        warn("unused-preprocessing", "No input is a sound file, so --sample-rate and --frame were not used.")
    elif wanted and (others := sorted(by_rate.keys() - {wanted})):
        warn("sound-rate", f"Sound at {first_few(others)} Hz was resampled to {wanted} Hz.")
    elif len(by_rate) > 1:
        found = first_few(f"{path.name} has {rate} Hz" for rate, path in by_rate.items())
        raise TracediffError(
            f"The sound files differ in rate: {found}. Give the model's, with --sample-rate."
        )
    elif paths and not wanted:
        warn(
            "sound-rate",
            f"The sound was fed at its own rate, {next(iter(by_rate))} Hz. State the model's with --sample-rate.",
        )


@dataclass(frozen=True)
class Frame:
    """One sample of sound. Silence lies before the file's start and after its end."""

    path: Path
    read: Callable[[Path], Sound]  # cached, and shared among the frames
    span: range | None = None  # or else the whole file

    def load(self, specs: Sequence[InputSpec]) -> Tensors:
        """Fill the waveform, and any input for its rate, its length or its mask."""
        (spec, axis), (sound, rate) = _find_waveform(self.path, specs), self.read(self.path)
        span = self.span or range(len(sound))
        after = max(span.stop - len(sound), 0)
        values = np.pad(sound[max(span.start, 0) : span.stop], [(max(-span.start, 0), after), (0, 0)])
        feed = {spec.name: _fit(values, spec, axis, self.path)}
        for other in (own for own in specs if own is not spec and own.dtype and own.dtype.kind in "iu"):
            shape = [size or 1 for size in other.shape or ()]
            if _RATE.fullmatch(other.name):
                feed[other.name] = np.full(shape, rate)
            elif _LENGTH.search(other.name) and len(shape) < 2:
                feed[other.name] = np.full(shape, len(span) - after)
            elif other.name == "attention_mask":
                feed[other.name] = np.arange(len(span))[None] < len(span) - after
        return feed


def cut_into_frames(whole: Frame, specs: Sequence[InputSpec], given: Sequence[int] | None) -> list[Frame]:
    """Cut a file at the `given` length and hop, or else at the model's length. No frames, if it takes any."""
    spec, axis = _find_waveform(whole.path, specs)
    fixed = spec.shape[axis] if spec.shape else None
    is_silero = {"state", *(own.name for own in specs)} == _SILERO_INPUTS
    if not (given or fixed or is_silero):
        return []
    sound, rate = whole.read(whole.path)
    if is_silero and rate not in _SILERO_FRAMES and not given:
        raise TracediffError(f"silero-vad takes 8 or 16 kHz, but found {rate} Hz. Add --sample-rate 16000.")
    framing = given or ((fixed,) if fixed else _SILERO_FRAMES[rate])
    length, hop = framing[0], framing[-1]
    if fixed and length != fixed:
        raise TracediffError(
            f"--frame asks for {length} values, but the model's input is {spec}. Give {fixed}."
        )
    ends = range(hop, len(sound) + hop, hop)
    if len(ends) > MOST_SAMPLES:
        raise TracediffError(f"{whole.path} gives over {MOST_SAMPLES:,} frames. Give a shorter file.")
    if not given and len(ends) > 1:
        warn(
            "sound-frames",
            f"The sound was fed to {spec.name} as a waveform, in frames of {length} values, one every {hop}. "
            "For another hop, give --frame LENGTH:HOP.",
        )
    return [Frame(whole.path, whole.read, range(end - length, end)) for end in ends]


def _find_waveform(path: Path, specs: Sequence[InputSpec]) -> tuple[InputSpec, int]:
    """Find the first input of floats or 16-bit integers, if it can be a waveform, and its axis of time."""
    spec = next(
        (own for own in specs if own.dtype and (own.dtype.kind == "f" or own.dtype == np.int16)), None
    )
    shape = spec.shape or (None,) if spec and spec.shape != () else ()
    long = [axis for axis, size in enumerate(shape) if size is None or size > _MOST_CHANNELS]
    fixed = {axis: size for axis in long if (size := shape[axis])}
    # Beside time, a spectrogram has a second long axis; one frame of it has a power of two bins, and one more.
    is_spectrum = any(set(long) - {0, axis} or (size - 1).bit_count() == 1 for axis, size in fixed.items())
    if spec is None or not long or len(fixed) > 1 or is_spectrum or _FEATURES.search(spec.name):
        raise TracediffError(
            f"{path.name} is a waveform, which {first_few([spec] if spec else specs)} does not seem to take. Name the "
            "input with -i NAME=PATH; or save the features that your program computes, with tracediff record."
        )
    return spec, next(iter(fixed), long[-1])


def _fit(values: Array, spec: InputSpec, axis: int, path: Path) -> Array:
    """Lay out values that are by time and channel as the input takes them."""
    others = [size or 1 for place, size in enumerate(spec.shape or (1, 1)) if place != axis]
    if (channels := int(np.prod(others))) == 1 < values.shape[1]:
        warn("sound-channels", f"The channels of the sound were averaged, since {spec.name} takes one.")
        values = values.mean(axis=1, keepdims=True)
    if values.shape[1] != channels:
        raise TracediffError(
            f"{spec} takes {channels} channels, but {path} has {values.shape[1]}. Convert it."
        )
    if spec.dtype == np.int16:
        values = (values * 32768).round().clip(-32768, 32767).astype(np.int16)
    return np.moveaxis(values.reshape(-1, *others), 0, axis if spec.shape else -1)
