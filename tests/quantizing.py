"""Quantized forms of a model, made by onnxruntime's own tools."""

from types import SimpleNamespace

import onnx
from onnxruntime.quantization import quantize_static


def quantized(model, path, samples, **options):
    remaining = iter(samples)
    reader = SimpleNamespace(get_next=lambda: next(remaining, None))
    # The quantizer leaves scratch files beside a model that it is given by path.
    quantize_static(onnx.load(model), path, reader, **{"per_channel": True, "reduce_range": True} | options)
    return path
