"""How many tensors pair between PyTorch's two exports of one model, of those that both compute.

The truth comes from plain onnxruntime: two float tensors are the same if they hold the same values.
"""

import argparse
import logging
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.quantization import QuantType, quantize_dynamic, quantize_static

import tracediff
from scripts.benchmarks.helpers import real_models
from scripts.benchmarks.helpers.real_models import Feed

REPOSITORIES = {
    "resnet18": "microsoft/resnet-18",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "vit": "facebook/dinov2-small",
}


def export_twice(name: str, feed: Feed) -> tuple[Path, Path]:
    folder = real_models.find_cache() / "two-exports" / name
    if not folder.exists():
        import torch
        from transformers import AutoModel

        model = AutoModel.from_pretrained(REPOSITORIES[name]).eval()
        given = {key: torch.from_numpy(values) for key, values in feed.items()}

        class First(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(self, *values: torch.Tensor) -> torch.Tensor:
                return self.model(**dict(zip(given, values, strict=True)))[0]

        with real_models.build_atomically(folder) as draft, warnings.catch_warnings(action="ignore"):
            draft.mkdir()
            for file, is_new in (("old.onnx", False), ("new.onnx", True)):
                options = {"opset_version": 18, "dynamo": is_new, "external_data": False, "verbose": False}
                torch.onnx.export(
                    First().eval(), (*given.values(),), draft / file, input_names=[*feed], **options
                )
    return folder / "old.onnx", folder / "new.onnx"


def compute_all(path: Path, feed: Feed) -> dict[str, np.ndarray]:
    """The float tensors that follow from the inputs' values."""
    model, varying = onnx.load(path), dict.fromkeys(feed)
    for node in model.graph.node:
        if node.op_type != "Shape" and any(name in varying for name in node.input):
            varying |= dict.fromkeys(filter(None, node.output))
    names = [name for name in varying if name not in feed]
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    results = onnxruntime.InferenceSession(model.SerializeToString()).run(names, feed)
    return {name: values for name, values in zip(names, results, strict=True) if values.dtype == np.float32}


def is_same(first: np.ndarray, second: np.ndarray, in_order: bool = True) -> bool:
    if first.size != second.size:
        return False
    a, b = (np.where(x < -1e4, -1, x) for x in (first, second))  # a mask would drown the rest
    a, b = (x.ravel() if in_order else np.sort(x, None) for x in (a, b))
    return bool(np.linalg.norm(a - b) <= 1e-3 * np.linalg.norm(a))


def count_pairs(old: Path, new: Path, candidate: Path, feed: Feed) -> str:
    """`candidate` is made from `new`, and keeps its names."""
    kept = {name for node in onnx.load(candidate).graph.node for name in node.output}
    ours = compute_all(old, feed)
    theirs = {name: values for name, values in compute_all(new, feed).items() if name in kept}
    shared, free = Counter[str](), dict(theirs)
    first_alike = {name: next(n for n in ours if is_same(ours[n], ours[name])) for name in ours}
    for name, values in ours.items():
        if twin := next(
            (n for n in free if free[n].shape == values.shape and is_same(values, free[n])), None
        ):
            shared[first_alike[name]] += 1
            del free[twin]
    right, wrong = Counter[str](), 0
    # onnxruntime would fuse some of these tensors away.
    for row in tracediff.compare(
        old, candidate, feed, fast=True, options=tracediff.RunOptions(opt_level="none")
    ).rows:
        held = theirs.get(row.candidate_tensor.split("_QuantizeLinear")[0])
        if row.tensor in ours and held is not None:
            is_right = is_same(ours[row.tensor], held, in_order=False)
            right[first_alike[row.tensor]] += is_right
            wrong += not is_right
    found, total = (right & shared).total(), shared.total()
    return f"{found} of {total} ({found / total:.0%}) | {wrong}"


def list_candidates(name: str, new: Path, feeds: list[Feed], folder: Path) -> Iterator[tuple[str, Path]]:
    yield "float", new
    if name == "resnet18":
        options = {"activation_type": QuantType.QUInt8, "per_channel": True, "reduce_range": True}
        quantize_static(onnx.load(new), folder / "q.onnx", real_models.FeedReader(feeds), **options)
    else:
        quantize_dynamic(onnx.load(new), folder / "q.onnx", per_channel=True, reduce_range=True)
    yield "int8", folder / "q.onnx"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(REPOSITORIES))
    logging.disable(logging.WARNING)
    print("| Model | The newer export | Paired | Wrong pairs |\n|---|---|---|---|")
    for name in parser.parse_args().models:
        feeds = real_models.load_feeds(real_models.prepare(name) / "inputs")[:4]
        old, new = export_twice(name, feeds[0])
        with tempfile.TemporaryDirectory() as scratch:
            for form, candidate in list_candidates(name, new, feeds, Path(scratch)):
                print(f"| {name} | {form} | {count_pairs(old, new, candidate, feeds[0])} |", flush=True)


if __name__ == "__main__":
    main()
