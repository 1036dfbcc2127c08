"""The models and samples that the speed benchmark times. Run as `speed_jobs.py NAME` to print a job's paths."""

import logging
import shutil
import sys
import warnings
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from PIL import Image

from scripts.benchmarks.helpers import real_models
from scripts.benchmarks.helpers.jobs import converting, prepare_job

Job = tuple[Path, Path, Path]  # the float model, the candidate and the samples

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RARELY_BROKEN = "/resnet/encoder/stages.1/layers.1/layer/layer.1/convolution/Conv_output_0"
IMAGES, BROKEN_IMAGES = 1000, 5


def _build_once(name: str, write: Callable[[Path], object]) -> Path:
    if not (folder := real_models.find_cache() / "speed" / name).exists():
        with real_models.build_atomically(folder) as draft:
            draft.mkdir()
            write(draft)
    return folder


def _copy_samples(name: str, source: Path, count: int) -> Path:
    paths = list(enumerate(islice(cycle(sorted(source.iterdir())), count)))
    return _build_once(f"{name}-{count}", lambda to: [shutil.copy(p, to / f"{n:03}.npz") for n, p in paths])


def prepare_int8(name: str, count: int = 16) -> Job:
    candidate = real_models.quantized(name, "qdq")
    return (
        candidate.with_name("float.onnx"),
        candidate,
        _copy_samples(name, candidate.with_name("inputs"), count),
    )


def prepare_whisper() -> Job:
    job = prepare_job("whisper-static")
    return job.reference, job.candidate, _copy_samples("whisper", job.inputs, 1)


def prepare_language_model() -> Job:
    folder = _build_once("smollm2", _write_language_model)
    return folder / "float.onnx", folder / "4bit.onnx", folder / "inputs"


def _write_language_model(folder: Path) -> None:
    import torch
    from transformers import AutoTokenizer, LlamaForCausalLM

    class Logits(LlamaForCausalLM):
        def forward(self, input_ids):
            return (
                super().forward(input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False).logits
            )

    tokenizer = AutoTokenizer.from_pretrained(LANGUAGE_MODEL)
    texts = map(" ".join, zip(cycle(real_models.SUBJECTS), real_models.PREDICATES))
    feeds = [{"input_ids": tokenizer(text, return_tensors="np")["input_ids"]} for text in texts]
    real_models.save_feeds(feeds, folder / "inputs")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Logits.from_pretrained(LANGUAGE_MODEL, attn_implementation="eager", dtype=torch.float32).eval(),
            torch.from_numpy(feeds[0]["input_ids"]),
            folder / "float.onnx",
            input_names=["input_ids"],
            output_names=["logits"],
            dynamic_axes={name: {1: "tokens"} for name in ("input_ids", "logits")},
            opset_version=17,
            dynamo=False,
        )
    converting.quantize_4bit(folder / "float.onnx", folder / "4bit.onnx")


def prepare_validation_set() -> Job:
    folder = _build_once("validation", _write_validation_set)
    return real_models.prepare("resnet18") / "float.onnx", folder / "rare.onnx", folder / "images"


def _write_validation_set(folder: Path) -> None:
    """One layer of int8 ResNet-18 gives zeros on the few images that drive it hardest, as if it had overflowed."""
    from scripts.benchmarks.helpers.peers import read_image

    (folder / "images").mkdir()
    for number, feed in enumerate(real_models.crop_photographs("", IMAGES)):
        pixels = feed["pixel_values"][0].transpose(1, 2, 0) * real_models.STD + real_models.MEAN
        Image.fromarray(np.uint8(pixels.round())).save(folder / f"images/{number:04}.jpg", quality=95)
    model = onnx.load(real_models.quantized("resnet18", "qdq"))
    graph = model.graph
    place, node = next((place, node) for place, node in enumerate(graph.node) if RARELY_BROKEN in node.output)
    node.output[0] = "sound"
    added = [
        helper.make_node("ReduceMax", ["sound"], ["peak"], keepdims=0),
        helper.make_node("Less", ["peak", "limit"], ["fits"]),
        helper.make_node("Where", ["fits", "sound", "zero"], [RARELY_BROKEN]),
    ]
    for new in reversed(added):
        graph.node.insert(place + 1, new)
    graph.initializer.extend(
        numpy_helper.from_array(np.array(0, np.float32), name) for name in ("zero", "limit")
    )
    graph.output.add(name="peak")
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feeds = ({"pixel_values": read_image(path)} for path in (folder / "images").iterdir())
    peaks = np.sort([session.run(["peak"], feed)[0] for feed in feeds])
    limit = peaks[-BROKEN_IMAGES - 1 : -BROKEN_IMAGES + 1].mean()
    graph.initializer[-1].CopyFrom(numpy_helper.from_array(np.array(limit), "limit"))
    graph.output.pop()
    onnx.save(model, folder / "rare.onnx")


JOBS: dict[str, Callable[[], Job]] = {
    **{name: partial(prepare_int8, name) for name in ("resnet50", "vit", "minilm")},
    "whisper": prepare_whisper,
    "smollm2": prepare_language_model,
    "validation": prepare_validation_set,
}

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    print("", *JOBS[sys.argv[1]](), sep="\n")
