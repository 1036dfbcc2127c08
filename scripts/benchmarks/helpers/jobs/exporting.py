"""Write each job's float model."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from scripts.benchmarks.helpers.real_models import download

if TYPE_CHECKING:
    import torch

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GPT2 = "distilbert/distilgpt2"
T5 = "google/flan-t5-small"
WHISPER = "openai/whisper-tiny"
PIPER = "rhasspy/piper-voices"
PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

GPT2_CACHE = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]
GPT2_HEADS = 12
GPT2_HEAD_SIZE = 64
TOKEN_AXES = {0: "batch", 1: "tokens"}


def export_distilbert(target: Path) -> None:
    """Export the sentiment classifier."""
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT, attn_implementation="eager")
    _export_text_encoder(model, {"logits": {0: "batch"}}, target)


def export_t5_encoder(target: Path) -> None:
    """Export the encoder alone."""
    from transformers import T5EncoderModel

    model = T5EncoderModel.from_pretrained(T5, attn_implementation="eager")
    _export_text_encoder(model, {"last_hidden_state": TOKEN_AXES}, target)


def export_gpt2(target: Path) -> None:
    """Export one graph that serves both a prompt, with an empty cache, and a decoding step."""
    import torch
    from transformers import DynamicCache, GPT2LMHeadModel

    class FlatCacheModel(GPT2LMHeadModel):
        def forward(self, input_ids, attention_mask, position_ids, *past):
            cache = DynamicCache()
            for index, layer in enumerate(zip(past[::2], past[1::2], strict=True)):
                cache.update(*layer, index)
                # Filling the cache adds a Concat with an empty tensor, which no real export has.
                cache.layers[index].keys, cache.layers[index].values = layer
            result = super().forward(
                input_ids, cache, attention_mask=attention_mask, position_ids=position_ids, use_cache=True
            )
            return result.logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    past = {f"past_key_values.{name}": torch.zeros(1, GPT2_HEADS, 2, GPT2_HEAD_SIZE) for name in GPT2_CACHE}
    example = {
        "input_ids": torch.tensor([[1, 2, 3]]),
        "attention_mask": torch.tensor([[0, 1, 1, 1, 1]]),
        "position_ids": torch.tensor([[1, 2, 3]]),
        **past,
    }
    axes = {
        "input_ids": TOKEN_AXES,
        "attention_mask": {0: "batch", 1: "all_tokens"},
        "position_ids": TOKEN_AXES,
        **{name: {0: "batch", 2: "past_tokens"} for name in past},
        "logits": TOKEN_AXES,
        **{f"present.{name}": {0: "batch", 2: "all_tokens"} for name in GPT2_CACHE},
    }
    _export(FlatCacheModel.from_pretrained(GPT2, attn_implementation="eager"), example, axes, target)


def export_whisper_encoder(target: Path) -> None:
    """Export the encoder alone, for 30 seconds of sound."""
    import torch
    from transformers import WhisperModel

    encoder = WhisperModel.from_pretrained(WHISPER, attn_implementation="eager").encoder
    axes = {"input_features": {0: "batch"}, "last_hidden_state": {0: "batch"}}
    _export(encoder, {"input_features": torch.zeros(1, 80, 3000)}, axes, target)


def download_piper(target: Path) -> None:
    """Fetch the voice, which is published as ONNX."""
    download(PIPER, PIPER_VOICE, target)


def _export_text_encoder(model: "torch.nn.Module", outputs: dict[str, dict[int, str]], target: Path) -> None:
    import torch

    # The example is padded, so that the tracer cannot leave the mask out.
    example = {"input_ids": torch.tensor([[1, 2, 3, 0]]), "attention_mask": torch.tensor([[1, 1, 1, 0]])}
    _export(model, example, dict.fromkeys(example, TOKEN_AXES) | outputs, target)


def _export(
    model: "torch.nn.Module",
    example: dict[str, "torch.Tensor"],
    axes: dict[str, dict[int, str]],
    target: Path,
) -> None:
    """Trace a model. `axes` holds the dynamic axes of every input and output, in order."""
    import torch

    torch.set_num_threads(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The tracer warns of each branch that it fixes.
        torch.onnx.export(
            model.eval(),
            tuple(example.values()),
            target,
            input_names=list(example),
            output_names=[name for name in axes if name not in example],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
