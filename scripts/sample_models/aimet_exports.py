"""Write tests/aimet/: a tiny model, its encodings in each version and setting, and what AIMET's simulator gives.

It needs aimet-onnx, in an environment of its own. Run it in the project's folder.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from aimet_onnx import QSpec, QuantizationSimModel, qtype
from aimet_onnx.quantsim import set_param_type
from onnx import numpy_helper

FOLDER = Path("tests/aimet")
GRAPH = """<ir_version: 8, opset_import: ["" : 17]>
tiny (float[1,4,2,2] x) => (float[1,4] y) {
    [conv] c = Conv(x, conv_w, conv_b)
    [relu] r = Relu(c)
    [up] u = ConvTranspose(r, up_w)
    [flatten] f = Flatten(u)
    [gemm] g = Gemm<transB = 1>(f, gemm_w, gemm_b)
    [matmul] y = MatMul(g, matmul_w)
}"""
SHAPES = {"conv_w": (4, 4, 1, 1), "conv_b": (4,), "up_w": (4, 2, 1, 1), "gemm_w": (4, 8), "gemm_b": (4,)}
SHAPES |= {"matmul_w": (4, 4)}
ALL = ("0.6.1", "1.0.0", "2.0.0")
# The types of weights and activations, the layers' own weights, and the versions that can say so.
SETTINGS = {
    "w8a8": ("int8", "int8", None, ALL),
    "w4a16": ("int4", "int16", None, ALL),
    "w6a6": (qtype.int(6), qtype.int(6), None, ALL[:2]),
    "w8a4": ("int8", "int4", None, ALL[1:]),
    "float16": ("float16", "float16", None, ALL[:2]),
    "float8": ("float8e4m3fn", "float8e4m3fn", None, ALL[2:]),
    "blocks": ("int8", "int16", QSpec.blockwise("int4", 2), ALL[1:]),
    "lpbq": ("int8", "int16", QSpec.lpbq("int4", 2), ALL[1:]),
    "shifted": ("int8", "int16", QSpec.per_channel("int2", symmetric=True, shift_zero_point=True), ALL[1:]),
}


def main() -> None:
    random, model = np.random.default_rng(0), onnx.parser.parse_model(GRAPH)
    for name, shape in SHAPES.items():
        model.graph.initializer.append(numpy_helper.from_array(np.float32(random.normal(size=shape)), name))
    FOLDER.mkdir(exist_ok=True)
    onnx.save(model, FOLDER / "tiny.onnx")
    feeds = [{"x": np.float32(random.normal(size=(1, 4, 2, 2)).round(2))} for _ in range(4)]
    lines = [{"inputs": [feed["x"].astype(float).round(2).tolist() for feed in feeds]}]
    for name, (weights, activations, spec, versions) in SETTINGS.items():
        sim = QuantizationSimModel(
            onnx.load(FOLDER / "tiny.onnx"), param_type=weights, activation_type=activations
        )
        if spec:
            set_param_type(sim, spec, op_types=("Conv", "ConvTranspose", "Gemm", "MatMul"))
        sim.compute_encodings(feeds)
        outputs = np.ravel([sim.session.run(None, feed)[0] for feed in feeds]).tolist()
        for version in versions:
            with tempfile.TemporaryDirectory() as scratch:
                sim.export(
                    scratch, "tiny", export_model=False, encoding_version=version, export_int32_bias=False
                )
                encodings = json.loads(Path(scratch, "tiny.encodings").read_bytes())
            lines.append({"name": f"{name}-{version}", "encodings": encodings, "outputs": outputs})
    with tempfile.TemporaryDirectory() as scratch:  # version 2 rounds the biases too, unless told not to
        sim = QuantizationSimModel(onnx.load(FOLDER / "tiny.onnx"))
        sim.compute_encodings(feeds)
        sim.export(scratch, "tiny", export_model=False, encoding_version="2.0.0")
        outputs = np.ravel([sim.session.run(None, feed)[0] for feed in feeds]).tolist()
        encodings = json.loads(Path(scratch, "tiny.encodings").read_bytes())
    lines.append({"name": "biases-2.0.0", "encodings": encodings, "outputs": outputs})
    (FOLDER / "exports.jsonl").write_text(
        "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    )


if __name__ == "__main__":
    main()
