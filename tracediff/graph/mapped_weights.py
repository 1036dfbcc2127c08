"""Leave a model's weights in its file, so that each session maps them instead of receiving a copy."""

from dataclasses import replace
from pathlib import Path

import onnx

from tracediff.graph.model import Model, load_model

_SMALLEST_MAPPED = 1 << 16  # bytes; shape inference has to read the small ones
_PROBE = 256


def load_mapped(path: Path) -> Model:
    """For running only: the large weights are marked as external data, held in the model's own file."""
    model, file = load_model(path), path.resolve()
    if model.weight_files or not file.name.isascii():
        return model
    content, position = file.read_bytes(), 0
    for tensor in model.proto.graph.initializer:
        values = tensor.raw_data
        # The file holds them in this order, and any run of the same bytes would serve.
        start = content.find(values[:_PROBE], position) if len(values) >= _SMALLEST_MAPPED else -1
        if start >= 0 and content.startswith(values, start):
            position = start + len(values)
            tensor.ClearField("raw_data")
            tensor.data_location = tensor.EXTERNAL
            for key, value in (("location", file.name), ("offset", start), ("length", len(values))):
                tensor.external_data.add(key=key, value=str(value))
    # Protobuf frees cleared fields only with the whole message.
    return replace(model, proto=onnx.load_model_from_string(model.proto.SerializeToString()))
