"""Compile with TI's TIDL and run it on the PC, for `tracediff compare --toolchain "python adapter.py"`.

NOT RUN: each call follows edgeai-tidl-tools (examples/osrt_python/ort/onnxrt_ep.py, and docs/tidl_fsg_quantization.md).
The argument is the job's folder. Kept layers get 16 bits. Set TIDL_TOOLS_PATH and LD_LIBRARY_PATH as TI's setup does.
"""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime

# Make these the settings of your own build.
SETTINGS = {
    "tensor_bits": 8,
    "accuracy_level": 1,
    "advanced_options:calibration_iterations": 5,
    "advanced_options:quantization_scale_type": 0,
    "advanced_options:add_data_convert_ops": 3,
}
# TI's example has ORT_DISABLE_ALL for a transformer.
OPTIMIZATION = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL


def read_feeds(file):
    stacks = dict(np.load(file))
    return [dict(zip(stacks, map(np.asarray, sample))) for sample in zip(*stacks.values())]


def open_session(provider):
    with open("keep.json") as file:
        kept = ",".join(json.load(file)["tensors"])  # TIDL ignores those that it has fused into a later one
    settings = {
        "tidl_tools_path": os.environ["TIDL_TOOLS_PATH"],
        "artifacts_folder": os.path.abspath("artifacts"),
        "advanced_options:calibration_frames": len(read_feeds("calibration.npz")),
        "advanced_options:output_feature_16bit_names_list": kept,
        **SETTINGS,
    }
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = OPTIMIZATION
    providers = [provider, "CPUExecutionProvider"]
    session = onnxruntime.InferenceSession("model.onnx", options, providers, provider_options=[settings, {}])
    if provider not in session.get_providers():  # the CPU's float results would pass for a perfect build
        sys.exit(f"This onnxruntime could not start {provider}. Use the one that TI's setup installs.")
    return session


script = os.path.abspath(__file__)
os.chdir(sys.argv[-1])
if sys.argv[1] == "--compile":
    session = open_session("TIDLCompilationProvider")
    for feed in read_feeds("calibration.npz"):  # the last frame starts the compiler
        session.run(None, feed)
else:
    os.mkdir("artifacts")
    onnx.shape_inference.infer_shapes_path("model.onnx", "model.onnx")
    subprocess.run(
        [sys.executable, script, "--compile", "."], check=True
    )  # TI compiles in a process of its own
    if not any(name.endswith(".bin") for name in os.listdir("artifacts")):
        sys.exit("TIDL wrote no artifacts: it failed, or it left every node to the CPU.")
    session = open_session("TIDLExecutionProvider")
    names = [output.name for output in session.get_outputs()]
    runs = [session.run(names, feed) for feed in read_feeds("inputs.npz")]
    np.savez("outputs.npz", **dict(zip(names, map(np.stack, zip(*runs)))))
