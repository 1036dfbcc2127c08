"""Quantize with esp-ppq and run its executor, for `tracediff compare --toolchain "python adapter.py"`.

The argument is the job's folder. Kept nodes get 16 bits. Tested with esp-ppq 1.3.12.
"""

import json
import os
import sys

import numpy as np
import onnx
import torch  # in which esp-ppq takes its data
from esp_ppq import QuantizationSettingFactory, TorchExecutor
from esp_ppq.api import espdl_quantize_onnx, get_target_platform

# Make these the settings of your own build.
TARGET = "esp32p4"
CALIBRATION = "kl"  # esp-ppq's default. "minmax" builds faster, and is often better.


def read_feeds(file, names):
    stacks = np.load(file)
    return [[torch.tensor(values) for values in sample] for sample in zip(*(stacks[name] for name in names))]


os.chdir(sys.argv[-1])
with open("keep.json") as file:
    keep = json.load(file)
model = onnx.load("model.onnx").graph
inputs, outputs = ([value.name for value in values] for values in (model.input, model.output))

setting = QuantizationSettingFactory.espdl_setting()
setting.quantize_activation_setting.calib_algorithm = CALIBRATION
for name in keep["nodes"]:
    setting.dispatching_table.append(name, get_target_platform(TARGET, 16))
calibration = read_feeds("calibration.npz", inputs)
graph = espdl_quantize_onnx(
    "model.onnx",
    "model.espdl",
    calibration,
    calib_steps=max(2, len(calibration)),
    input_shape=None,
    inputs=calibration[0],
    target=TARGET,
    collate_fn=lambda sample: sample,
    setting=setting,
    error_report=False,
    skip_export=True,
)

executor = TorchExecutor(graph, device="cpu")
runs = [executor.forward(feed, outputs) for feed in read_feeds("inputs.npz", inputs)]
np.savez("outputs.npz", **{name: torch.stack(values).numpy() for name, values in zip(outputs, zip(*runs))})
