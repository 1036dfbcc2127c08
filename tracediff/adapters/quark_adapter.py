"""Quantize with AMD Quark and run its model, for `tracediff compare --toolchain "python adapter.py"`.

The argument is the job's folder. Kept nodes stay in float. The DPU's compiler is not run. Tested with amd-quark 0.13.
"""

import json
import os
import sys

# Quark's first import compiles its operators, with the ninja of this environment.
os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)

import numpy as np
import onnxruntime
import onnxruntime.quantization
from quark.onnx import ModelQuantizer, QConfig, QLayerConfig, XInt8Spec

# Make these the settings of your own build. They are XINT8, the DPU's powers of two.
SETTINGS = {
    "global_config": QLayerConfig(activation=XInt8Spec(), weight=XInt8Spec()),
    "extra_options": {"ForceQuantizeNoInputCheck": True},
}


def read_feeds(file):
    stacks = dict(np.load(file))
    return [dict(zip(stacks, map(np.asarray, sample))) for sample in zip(*stacks.values())]


class Reader(onnxruntime.quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


os.chdir(sys.argv[-1])
with open("keep.json") as file:
    keep = json.load(file)

quantizer = ModelQuantizer(QConfig(exclude=keep["nodes"], **SETTINGS))
quantizer.quantize_model("model.onnx", "quantized.onnx", Reader(read_feeds("calibration.npz")))

options = onnxruntime.SessionOptions()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # exact, as on the DPU
session = onnxruntime.InferenceSession("quantized.onnx", options, providers=["CPUExecutionProvider"])
names = [output.name for output in session.get_outputs()]
runs = [session.run(names, feed) for feed in read_feeds("inputs.npz")]
np.savez("outputs.npz", **dict(zip(names, map(np.stack, zip(*runs)))))
