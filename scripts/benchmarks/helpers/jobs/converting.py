"""Make a candidate from a float model. Each tool keeps its defaults, apart from the caller's `overrides`."""

import logging
import shutil
from pathlib import Path
from typing import Any

import onnx
from onnxruntime import quantization

from scripts.benchmarks.helpers import real_models

# The tools are given a loaded model: given a path, they write a scratch file beside it, in the shared cache.


def quantize_static(reference: Path, target: Path, calibration: Path, **overrides: Any) -> None:
    """Quantize weights and activations, with ranges from the calibration samples."""
    reader = real_models.FeedReader(real_models.load_feeds(calibration))
    quantization.quantize_static(onnx.load(reference), target, reader, **overrides)


def quantize_dynamic(reference: Path, target: Path, **overrides: Any) -> None:
    """Quantize weights, and leave the activations' ranges to run time."""
    quantization.quantize_dynamic(onnx.load(reference), target, **overrides)


def quantize_4bit(reference: Path, target: Path, **overrides: Any) -> None:
    """Replace each MatMul that has weights with a MatMulNBits, in blocks of 32."""
    logging.basicConfig()  # Otherwise this import turns on INFO logging for the whole process.
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(reference), **{"block_size": 32, **overrides})
    quantizer.process()
    quantizer.model.save_model_to_file(str(target))


def convert_to_float16(reference: Path, target: Path, **overrides: Any) -> None:
    """Convert to float16, inputs and outputs included."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    if overrides.get("node_block_list"):  # As an export's note asks.
        model = OnnxModel(onnx.load(reference))
        model.convert_float_to_float16(keep_io_types=False, **overrides)
    else:
        model = OnnxModel(convert_float_to_float16(onnx.load(reference), **overrides))
    model.save_model_to_file(str(target))  # This sorts the nodes: the converter appends its Casts at the end.


def copy_float(reference: Path, target: Path) -> None:
    """Copy the float model unchanged."""
    shutil.copyfile(reference, target)


def download_published_minilm(_reference: Path, target: Path) -> None:
    """Fetch the quantized file that is published beside the float one."""
    shutil.copyfile(real_models.quantized("minilm", "published"), target)
