"""The jobs, and the parts that each is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from scripts.benchmarks.helpers.real_models import Feed

from . import converting, exporting, samples, scoring

# The other models, minilm and resnet18, come from real_models.py.
EXPORTS: dict[str, Callable[[Path], None]] = {
    "distilbert": exporting.export_distilbert,
    "gpt2": exporting.export_gpt2,
    "t5": exporting.export_t5_encoder,
    "whisper": exporting.export_whisper_encoder,
    "piper": exporting.download_piper,
}

CONVERSIONS: dict[str, Callable[..., None]] = {
    "static": converting.quantize_static,
    "dynamic": converting.quantize_dynamic,
    "4bit": converting.quantize_4bit,
    "fp16": converting.convert_to_float16,
    "copy": converting.copy_float,
    "published": converting.download_published_minilm,
}

SAMPLES: dict[str, Callable[[Path], samples.Samples]] = {
    "reviews": samples.make_reviews,
    "prompts": samples.make_prompts,
    "steps": samples.make_steps,
    "instructions": samples.make_instructions,
    "photographs": samples.make_photographs,
    "speech": samples.make_speech,
    "phonemes": samples.make_phonemes,
    "sentences": samples.make_sentences,
}


@dataclass(frozen=True)
class Job:
    model: str
    conversion: str
    samples: str
    score: Callable[[Path, Path, list[Feed]], scoring.Score]
    is_broken: bool | None  # As the model's user would see it; None where users would disagree.


JOBS = {
    "distilbert-static": Job("distilbert", "static", "reviews", scoring.score_labels, is_broken=True),
    "distilbert-dynamic": Job("distilbert", "dynamic", "reviews", scoring.score_labels, is_broken=None),
    "gpt2-4bit": Job("gpt2", "4bit", "prompts", scoring.score_tokens, is_broken=True),
    "gpt2-4bit-step": Job("gpt2", "4bit", "steps", scoring.score_tokens, is_broken=True),
    "gpt2-dynamic": Job("gpt2", "dynamic", "prompts", scoring.score_tokens, is_broken=True),
    "gpt2-dynamic-step": Job("gpt2", "dynamic", "steps", scoring.score_tokens, is_broken=True),
    "t5-fp16": Job("t5", "fp16", "instructions", scoring.score_real_tokens, is_broken=True),
    "resnet18-fp16": Job("resnet18", "fp16", "photographs", scoring.score_labels, is_broken=False),
    "whisper-static": Job("whisper", "static", "speech", scoring.score_transcripts, is_broken=True),
    "piper-self": Job("piper", "copy", "phonemes", scoring.score_voice, is_broken=False),
    "piper-dynamic": Job("piper", "dynamic", "phonemes", scoring.score_voice, is_broken=None),
    "piper-fp16": Job("piper", "fp16", "phonemes", scoring.score_voice, is_broken=None),
    "minilm-published": Job("minilm", "published", "sentences", scoring.score_real_tokens, is_broken=None),
}
