"""Install vendors' toolchains in the models' cache, and build with one of them without tracediff."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from scripts.benchmarks.helpers.real_models import Feed, find_cache

ADAPTERS = Path(__file__).parents[3] / "tracediff/adapters"
# Each row is one call of pip. RKNN asks for an older torch, but works with the one that they all share.
RECIPES = {
    "torch": ["torch==2.13.0"],
    "rknn": [
        "setuptools<80 numpy<=1.26.4 onnx==1.18.0 protobuf<=4.25.4 onnxruntime psutil ruamel.yaml scipy tqdm "
        "opencv-python-headless fast-histogram",
        "--no-deps rknn-toolkit2==2.5.0",
    ],
    "esp-ppq": ["esp-ppq==1.3.12"],
    "quark": ["amd-quark==0.13 onnxruntime"],
    "nncase": ["nncase==2.11.0 nncase-kpu==2.11.0 onnx"],
}
_PACKAGES = f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"


def install(name: str) -> Path:
    """Give the Python of an environment that holds the toolchain."""
    folder = find_cache() / "toolchains" / name
    python, receipt, recipe = folder / "bin/python", folder / "recipe.txt", "\n".join(RECIPES[name])
    if not (receipt.exists() and receipt.read_text() == recipe):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        if name not in ("torch", "nncase"):
            (folder / _PACKAGES / "torch.pth").write_text(f"{install('torch').parents[1] / _PACKAGES}\n")
        for row in RECIPES[name]:
            pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
            subprocess.run([*pip, *row.split()], check=True, env=os.environ | {"PYTHONPATH": ""})
        receipt.write_text(recipe)
    return python


def install_dotnet() -> Path:
    """Give the DOTNET_ROOT that nncase needs."""
    folder = find_cache() / "toolchains/dotnet"
    if not (folder / "lib/dotnet").exists():
        create = ["micromamba", "create", "--yes", "--quiet", "--prefix", folder]
        subprocess.run([*create, "--channel", "conda-forge", "dotnet-runtime=7"], check=True)
    return folder / "lib/dotnet"


def find_command(name: str) -> list[str]:
    python = sys.executable if name == "onnxruntime" else install(name)
    return [str(python), str(ADAPTERS / f"{name.replace('-', '_')}_adapter.py")]


def build_apart(
    command: Sequence[str], model: Path, calibration: list[Feed], inputs: list[Feed], nodes: Sequence[str]
) -> dict[str, np.ndarray]:
    """Give the outputs of a build from the model's own file, in a job that is written here."""
    proto = onnx.load(model)
    tensors = [name for node in proto.graph.node if node.name in nodes for name in node.output]
    for value in proto.graph.input:
        for dimension, size in zip(
            value.type.tensor_type.shape.dim, inputs[0][value.name].shape, strict=True
        ):
            dimension.dim_value = size
    with tempfile.TemporaryDirectory() as job:
        onnx.save(proto, Path(job, "model.onnx"))
        for file, feeds in {"calibration": calibration, "inputs": inputs}.items():
            np.savez(Path(job, file), **{name: np.stack([feed[name] for feed in feeds]) for name in feeds[0]})
        Path(job, "keep.json").write_text(json.dumps({"tensors": tensors, "nodes": list(nodes)}))
        subprocess.run([*command, job], check=True, capture_output=True)
        return dict(np.load(Path(job, "outputs.npz")))


def widen_channel(classifier: Path, target: Path, factor: float = 40) -> Path:
    """Enlarge one channel of the sample classifier's residual path, and leave its float function as it was."""
    model = onnx.load(classifier)
    writers = [f"block{block}.project.conv.{kind}" for block in (3, 4) for kind in ("weight", "bias")]
    for tensor in model.graph.initializer:
        values = numpy_helper.to_array(tensor).copy()
        if tensor.name in writers:
            values[0] *= factor
        elif tensor.name in ("block4.expand.conv.weight", "block5.expand.conv.weight"):
            values[:, 0] /= factor
        tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    onnx.save(model, target)
    return target
