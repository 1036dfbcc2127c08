"""Paths, small models and plain-onnxruntime oracles that the tests share."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper
from PIL import Image

from tracediff.backends.session import can_saturate, describe_cpu, ort

ROOT = Path(__file__).parent.parent
CLASSIFIER, SEGMENTER = ROOT / "sample_models/classifier", ROOT / "sample_models/segmenter"
VENDOR_SAMPLES = ROOT.parent / "shared/samples"

needs_saturating_cpu = pytest.mark.skipif(
    not can_saturate({"provider": "CPU", "cpu": describe_cpu()}),
    reason="this CPU's integer kernels do not saturate",
)
needs_vendor_samples = pytest.mark.skipif(
    not VENDOR_SAMPLES.is_dir(), reason="real toolchain output is not beside this checkout"
)


def write_model(path, graph, opset=21, **weights):
    """Saves a graph written in ONNX's text syntax."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]>\n{graph}')
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(v), name) for name, v in weights.items()
    )
    onnx.save(model, path)
    return path


def feeds(folder, count=4):
    """A sample model's first images, normalised without tracediff."""
    images = [np.asarray(Image.open(path)) for path in sorted((folder / "images").iterdir())[:count]]
    normalised = (np.float32(images) - np.float32([123.675, 116.28, 103.53])) / np.float32(
        [58.395, 57.12, 57.375]
    )
    return [{"image": np.ascontiguousarray(image.transpose(2, 0, 1)[None])} for image in normalised]


def plain_outputs(model, samples):
    """Each output of an untouched session, with all samples joined into one flat array."""
    session = ort.InferenceSession(str(model))
    runs = [session.run(None, feed) for feed in samples]
    return [np.concatenate([run[place].ravel() for run in runs]) for place in range(len(runs[0]))]


def naive_snr(reference, candidate):
    reference, candidate = np.float64(reference), np.float64(candidate)
    return 10 * np.log10(np.sum(reference**2) / np.sum((reference - candidate) ** 2))


def leader(report):
    return report.verdict.status, report.rows[0].tensor, report.rows[0].cause


def leading_case(report):
    """The first layer's cause, with the code of its narrower case."""
    return report.rows[0].cause, report.data.cause_details[report.rows[0].tensor]


def warning_codes(report):
    return {record.code for record in report.warnings}
