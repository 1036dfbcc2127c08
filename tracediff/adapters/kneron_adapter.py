"""Quantize with Kneron's toolchain and run its simulator, for `tracediff compare --toolchain "python adapter.py"`.

NOT RUN: each call follows Kneron's toolchain manual, chapters 3 and 4. Run it in their onnx1.13 environment.
The argument is the job's folder. Kept nodes get 16 bits on the KL730. Other chips take no list.
"""

import json
import os
import sys

import kneronnxopt
import ktc
import numpy as np
import onnx

# Make these the settings of your own build.
PLATFORM = 730
SETTINGS = {"threads": 4, "datapath_range_method": "percentage", "percentage": 0.999}

job = os.path.abspath(sys.argv[-1])
os.chdir(job)
with open("keep.json") as file:
    keep = json.load(file)
calibration, samples = dict(np.load("calibration.npz")), dict(np.load("inputs.npz"))

model = kneronnxopt.optimize(onnx.load("model.onnx"))
outputs = [value.name for value in model.graph.output]
listed = (
    node for node in model.graph.node if node.name in keep["nodes"] or set(node.output) & set(keep["tensors"])
)
nodes = [node.name for node in listed] if PLATFORM == 730 else []
with open("kept.json", "w") as file:
    json.dump({"nodes": nodes}, file)
if nodes:
    SETTINGS["quan_config"] = {name: {"bitwidth": {"all": 15}} for name in nodes}

config = ktc.ModelConfig(32769, "0001", str(PLATFORM), onnx_model=model)
mapping = {name: list(stack) for name, stack in calibration.items()}
bie = config.analysis(mapping, output_dir=os.path.join(job, "flow"), **SETTINGS)

runs = [
    ktc.kneron_inference(list(feed), bie_file=bie, input_names=list(samples), platform=PLATFORM)
    for feed in zip(*samples.values())
]
np.savez(os.path.join(job, "outputs.npz"), **dict(zip(outputs, map(np.stack, zip(*runs)))))
