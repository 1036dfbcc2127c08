"""Build with RKNN-Toolkit2 and run the result, for `tracediff compare --toolchain "python adapter.py"`.

The argument is the job's folder. Kept nodes get float16. Tested with the simulator of rknn-toolkit2 2.5.0.
"""

import json
import os
import re
import sys

import numpy as np
import onnx
from rknn.api import RKNN

# Make these the settings of your own build. The inputs come normalised, so leave out mean_values and std_values.
SETTINGS = {"target_platform": "rk3588", "quantized_algorithm": "normal", "optimization_level": 3}
BOARD = None  # the simulator; or a connected board, as "rk3588"

LINEAR = {"Conv", "ConvTranspose", "Gemm", "MatMul"}


def check(status):
    if status != 0:
        sys.exit(f"RKNN failed with status {status}.")


def read_feeds(file, names):
    stacks = np.load(file)
    return [list(map(np.asarray, sample)) for sample in zip(*(stacks[name] for name in names))]


def write_dataset(feeds):
    with open("dataset.txt", "w") as dataset:
        for sample, feed in enumerate(feeds):
            files = [f"calibration_{sample}_{place}.npy" for place in range(len(feed))]
            for file, values in zip(files, feed):
                np.save(file, values)
            print(*files, file=dataset)
    return "dataset.txt"


def map_nodes(source, rewritten):
    """Give for each node of the source the tensors that RKNN computes it into.

    RKNN renames most tensors of a transformer, and some get another tensor's name. But a new node's name starts with
    that of the node that it came from, as in "MatMul#2", or with that of its result.
    """
    origins = {name: node.name for node in source.node for name in (*node.output, node.name) if name}
    tensors = {}
    for node in rewritten.node:
        starts = (node.name[:end] for end in range(len(node.name), 0, -1))
        origin = next((origins[start] for start in starts if start in origins), None)
        if origin and node.op_type != "exDataConvert":
            tensors.setdefault(origin, []).extend(node.output)
    # A bias is fused into the layer before it, and the steps of a GELU or an attention into their last.
    writers = {name: node for node in source.node for name in node.output}
    for node in source.node:
        before = [writers[name] for name in node.input if name in writers and writers[name].op_type in LINEAR]
        if node.op_type in ("Add", "BatchNormalization") and before and before[0].name in tensors:
            tensors.setdefault(node.name, tensors[before[0].name])
    for node in reversed(source.node):
        for name in node.input:
            if name in writers and node.name in tensors:
                tensors.setdefault(writers[name].name, tensors[node.name])
    return tensors


def build_hybrid(rknn, dataset, source, nodes):
    """Build with these nodes in float16, and say which of them RKNN has."""
    check(rknn.hybrid_quantization_step1(dataset=dataset))
    with open("model.quantization.cfg", encoding="utf-8") as file:
        _, *parameters = file.read().partition("quantize_parameters:")
    # RKNN refuses a tensor that it has no range for, such as one of integers.
    known = set(re.findall(r"^    (?:\? )?'?(\S.*?)'?:?$", parameters[1], re.MULTILINE))
    tensors = map_nodes(source, onnx.load("model.model").graph)
    kept = [name for name in nodes if known.intersection(tensors.get(name, ()))]
    layers = {tensor: "float16" for name in kept for tensor in tensors[name] if tensor in known}
    line = f"custom_quantize_layers: {json.dumps(layers)}"
    with open("model.quantization.cfg", "w", encoding="utf-8") as file:
        file.writelines([line, "\n", *parameters])
    with open("kept.json", "w") as file:
        json.dump({"nodes": kept, "setting": f"{line}, in the .quantization.cfg"}, file)
    hybrid = RKNN()  # the second step takes only a new one
    check(hybrid.hybrid_quantization_step2("model.model", "model.data", "model.quantization.cfg"))
    return hybrid


os.chdir(sys.argv[-1])
with open("keep.json") as file:
    keep = json.load(file)
source = onnx.load("model.onnx").graph
inputs = [value.name for value in source.input]

rknn = RKNN()
rknn.config(**SETTINGS)
check(rknn.load_onnx("model.onnx"))
dataset = write_dataset(read_feeds("calibration.npz", inputs))
if keep["nodes"]:
    rknn = build_hybrid(rknn, dataset, source, keep["nodes"])
else:
    check(rknn.build(do_quantization=True, dataset=dataset))

check(rknn.init_runtime(target=BOARD))
runs = [rknn.inference(feed, data_format=["nchw"] * len(feed)) for feed in read_feeds("inputs.npz", inputs)]
np.savez("outputs.npz", **{value.name: np.stack(own) for value, own in zip(source.output, zip(*runs))})
