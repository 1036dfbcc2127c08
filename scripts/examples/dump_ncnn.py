"""Save every blob of model.ncnn.param in graph order, for the preprocessed frame.npy, as ncnn.npz."""

from pathlib import Path

import ncnn
import numpy as np

net = ncnn.Net()
net.load_param("model.ncnn.param")
net.load_model("model.ncnn.bin")
extractor = net.create_extractor()
extractor.set_light_mode(False)  # or each blob is freed once it has been read
frame = np.load("frame.npy")[0]  # ncnn has no batch axis
extractor.input(net.input_names()[0], ncnn.Mat(frame).clone())

values = {}
for line in Path("model.ncnn.param").read_text().splitlines()[2:]:
    kind, _, inputs, _, *names = line.split()
    if kind != "Split":  # which only copies
        name = names[int(inputs)]
        values[name] = np.array(extractor.extract(name)[1])
np.savez("ncnn.npz", **values)
