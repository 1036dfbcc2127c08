"""Compile for the K230 with nncase, and simulate the result. It takes no list."""

import os
import sys

import nncase
import numpy as np
import onnx

os.environ["PATH"] += os.pathsep + os.path.dirname(os.path.dirname(nncase.__file__))  # for its simulator
os.chdir(sys.argv[-1])
graph = onnx.load("model.onnx").graph
calibration, samples = ([np.load(f)[v.name] for v in graph.input] for f in ("calibration.npz", "inputs.npz"))

options, quantizing = nncase.CompileOptions(), nncase.PTQTensorOptions()
options.target = "k230"
compiler = nncase.Compiler(options)
with open("model.onnx", "rb") as file:
    compiler.import_onnx(file.read(), nncase.ImportOptions())
quantizing.samples_count = len(calibration[0])
quantizing.set_tensor_data([list(stack) for stack in calibration])
compiler.use_ptq(quantizing)
compiler.compile()

simulator, runs = nncase.Simulator(), []
simulator.load_model(compiler.gencode_tobytes())
for feed in zip(*samples):
    for place, values in enumerate(feed):
        simulator.set_input_tensor(place, nncase.RuntimeTensor.from_numpy(values))
    simulator.run()
    runs.append([simulator.get_output_tensor(place).to_numpy() for place in range(len(graph.output))])
np.savez("outputs.npz", **{value.name: np.stack(own) for value, own in zip(graph.output, zip(*runs))})
