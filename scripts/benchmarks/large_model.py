"""Take a real model over 2 GB through dump, compare, expose and check, and show that its weights stay put.

The model is XLM-RoBERTa large, exported once into $TRACEDIFF_MODELS (default ~/.cache/tracediff-models).
The candidate is the same graph with a clipping 8-bit quantizer after one layer; it shares the weight file.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import psutil
from onnx import helper, numpy_helper

REPOSITORY = "FacebookAI/xlm-roberta-large"
SENTENCES = ("The night train to Vienna arrived two hours late.", "Der Roboter sortiert heute keine Pakete.")
FAULTY = "/model/encoder/layer.11/output/LayerNorm/LayerNormalization_output_0"
GB = 1024**3
PLAIN_RUN = (
    "import sys, numpy, onnxruntime; "
    "onnxruntime.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2])))"
)


def export(folder: Path) -> None:
    import torch
    from transformers import AutoModel, AutoTokenizer

    class Encoder(torch.nn.Module):
        """The exporter passes arguments by position, and the model takes them by name."""

        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModel.from_pretrained(REPOSITORY, attn_implementation="eager")

        def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
            return self.model(input_ids=ids, attention_mask=mask).last_hidden_state

    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    tokens = tokenizer(list(SENTENCES), padding="max_length", max_length=32, return_tensors="np")
    names = ["input_ids", "attention_mask"]
    (folder / "inputs").mkdir(parents=True, exist_ok=True)
    for row in range(len(SENTENCES)):
        np.savez(folder / f"inputs/{row}.npz", **{name: tokens[name][row : row + 1] for name in names})
    with tempfile.TemporaryDirectory(dir=folder) as scratch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Encoder().eval(),
            tuple(torch.from_numpy(tokens[name][:1]) for name in names),
            f"{scratch}/model.onnx",
            input_names=names,
            output_names=["last_hidden_state"],
            opset_version=17,
            dynamo=False,
        )
        model = onnx.load(f"{scratch}/model.onnx")
    (folder / "weights.data").unlink(missing_ok=True)
    onnx.save(model, folder / "float.onnx", save_as_external_data=True, location="weights.data")


def plant_fault(folder: Path) -> None:
    model = onnx.load(folder / "float.onnx", load_external_data=False)
    place, node = next((place, node) for place, node in enumerate(model.graph.node) if FAULTY in node.output)
    node.output[0] = "unclipped"
    grid = {"step": np.float32(0.004), "zero": np.uint8(128)}
    model.graph.initializer.extend(numpy_helper.from_array(np.array(v), name) for name, v in grid.items())
    model.graph.node.insert(place + 1, helper.make_node("QuantizeLinear", ["unclipped", *grid], ["codes"]))
    model.graph.node.insert(place + 2, helper.make_node("DequantizeLinear", ["codes", *grid], [FAULTY]))
    onnx.save(model, folder / "faulty.onnx")


def measure(label: str, arguments: list[object], allowed: tuple[int, ...] = (0,)) -> float:
    """Run Python with `arguments` and print what it used. Returns the bytes that it wrote, anywhere."""
    process = psutil.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    resident = private = written = 0
    while process.poll() is None:
        with suppress(psutil.Error):
            memory = process.memory_info()
            resident, private = max(resident, memory.rss), max(private, memory.rss - memory.shared)
            written = process.io_counters().write_chars
        time.sleep(0.02)
    if process.returncode not in allowed:
        sys.exit(f"{label} ended with status {process.returncode}")
    print(f"{label:18} {resident / GB:9.2f} GB {private / GB:9.2f} GB {written / GB:9.3f} GB", flush=True)
    return written


def main() -> None:
    cache = Path(os.environ.get("TRACEDIFF_MODELS") or "~/.cache/tracediff-models").expanduser()
    folder = cache / "xlm-roberta-large"
    if not (folder / "faulty.onnx").exists():
        export(folder)
        plant_fault(folder)
    model, inputs, expose_tensors = folder / "float.onnx", folder / "inputs", folder / "exposed.onnx"
    weights = (folder / "weights.data").stat().st_size
    print(f"Weights: {weights / GB:.2f} GB\n{'':18} {'peak memory':>12} {'not mapped':>12} {'written':>12}")
    measure("plain onnxruntime", ["-c", PLAIN_RUN, model, inputs / "0.npz"])
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch) / "report.json"
        commands = {
            "dump": ["dump", model, "-i", inputs, "-o", f"{scratch}/trace"],
            "compare": ["compare", model, folder / "faulty.onnx", "-i", inputs, "--json", report],
            "expose": ["expose", model, "-o", expose_tensors],
            "check": ["check", model],
        }
        for label, command in commands.items():
            if (
                measure(label, ["-m", "tracediff", *command], (0, 1) if label == "check" else (0,))
                > weights / 2
            ):
                sys.exit(f"{label} seems to have copied the weights")
        first = json.loads(report.read_text())["layers"][0]
    expose_tensors.unlink()
    print(f"First by blame: {first['tensor']} ({first['cause']})")
    if first["tensor"] != FAULTY:
        sys.exit(f"The fault is in {FAULTY}")


if __name__ == "__main__":
    main()
