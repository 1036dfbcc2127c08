"""Quantize with onnxruntime and run the result, for `tracediff compare --toolchain "python adapter.py"`.

The argument is the job's folder. Kept nodes stay in float.
"""

import json
import os
import sys

import numpy as np
import onnxruntime
from onnxruntime.quantization import CalibrationDataReader, CalibrationMethod, QuantType, quantize_static

# Make these the settings of your own build.
SETTINGS = {
    "activation_type": QuantType.QUInt8,
    "weight_type": QuantType.QInt8,
    "per_channel": True,
    "calibrate_method": CalibrationMethod.MinMax,
}
PROVIDERS = ["CPUExecutionProvider"]
# Unfused, the arithmetic is exact, as on an NPU. ORT_ENABLE_ALL runs this CPU's integer kernels.
OPTIMIZATION = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL


def read_feeds(file):
    stacks = dict(np.load(file))
    return [dict(zip(stacks, map(np.asarray, sample))) for sample in zip(*stacks.values())]


class Reader(CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


os.chdir(sys.argv[-1])
with open("keep.json") as file:
    keep = json.load(file)

calibration = Reader(read_feeds("calibration.npz"))
quantize_static("model.onnx", "quantized.onnx", calibration, nodes_to_exclude=keep["nodes"], **SETTINGS)

options = onnxruntime.SessionOptions()
options.graph_optimization_level = OPTIMIZATION
session = onnxruntime.InferenceSession("quantized.onnx", options, providers=PROVIDERS)
names = [output.name for output in session.get_outputs()]
runs = [session.run(names, feed) for feed in read_feeds("inputs.npz")]
np.savez("outputs.npz", **dict(zip(names, map(np.stack, zip(*runs)))))
