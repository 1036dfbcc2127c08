"""Write a QDQ model's tensors as each toolchain would dump them, going by its source or documents.

Run it to try tracediff on a vendor's files without the vendor's tools. The tests and benchmarks import it, so it
uses onnx and onnxruntime alone, and does not lean on the code that they judge.
"""

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnxruntime


@dataclass(frozen=True)
class Layer:
    name: str  # in the float model
    real: np.ndarray  # what the next layer reads
    codes: np.ndarray | None = None


def layers_of(float_model: Path, quantized: onnx.ModelProto, feed: dict[str, np.ndarray]) -> list[Layer]:
    """The inputs as given, then every activation that has a name in the float model, in graph order."""
    known = {name for node in onnx.load(float_model).graph.node for name in node.output} | set(feed)
    first_reader = {name: node for node in reversed(quantized.graph.node) for name in node.input}
    varying, taps = set(feed), {}
    for node in quantized.graph.node:
        if varying.isdisjoint(node.input):
            continue
        varying.update(node.output)
        if node.op_type == "QuantizeLinear":
            name = node.input[0].removesuffix("_QuantizeLinear_Input")
            taps[name] = [first_reader[node.output[0]].output[0], node.output[0]]
        else:
            taps.setdefault(node.output[0], [node.output[0]])
    taps = {name: tensors for name, tensors in taps.items() if name in known}
    model = onnx.ModelProto()
    model.CopyFrom(quantized)
    wanted = [tensor for tensors in taps.values() for tensor in tensors]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    values = dict(zip(wanted, session.run(wanted, feed), strict=True))
    layers = [Layer(name, *(values[tensor] for tensor in tensors)) for name, tensors in taps.items()]
    return [layer for layer in layers if layer.real.dtype == np.float32]


def channels_last(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(values.transpose(0, 2, 3, 1)) if values.ndim == 4 else values


def underscored(name: str) -> str:
    return re.sub(r"\W", "_", name)


def write_text(path: Path, values: np.ndarray, header: str = "") -> None:
    form = "{:.8f}" if values.dtype.kind == "f" else "{}"
    path.write_text(header + "\n".join(map(form.format, values.ravel().tolist())) + "\n")


def tidl_name(prefix: str, data_id: int, shape: Sequence[int], axes: int = 6) -> str:
    """With 6 axes as since release 9.1, with 4 as before it, or with 3 as in 2019."""
    *outer, height, width = ((1,) * 6 + tuple(shape))[-axes:]
    digits = {6: (4, 4, 5, 5), 4: (5, 5), 3: (5,)}[axes]
    sizes = "_".join(f"{size:0{count}d}" for size, count in zip(outer, digits, strict=True))
    return f"{prefix}{data_id:04d}_{sizes}_{width:05d}x{height:05d}"


def write_tidl(
    folder: Path,
    layers: Sequence[Layer],
    subgraphs: Sequence[str] = ("subgraph_0",),
    floats: bool = True,
    prefix: str = "tidl_trace_{}_",
    axes: int = 6,
) -> Path:
    """Each subgraph converts its input and its output, as with add_data_convert_ops 3."""
    (folder / "tempDir").mkdir(parents=True)
    ends = np.linspace(0, len(layers) - 1, len(subgraphs) + 1).astype(int)
    for subgraph, start, stop in zip(subgraphs, ends, ends[1:], strict=False):
        first, *inner, last = layers[start : stop + 1]
        converted = [replace(layer, name=f"{layer.name}_netFormat") for layer in (first, last)]
        rows = [replace(first, codes=None), converted[0], *inner, converted[1], replace(last, codes=None)]
        for data_id, layer in enumerate(rows):
            stem = tidl_name(prefix.format(subgraph), data_id, layer.real.shape, axes)
            if layer.codes is not None:
                layer.codes.tofile(folder / f"{stem}.y")
            if floats or layer.codes is None:
                layer.real.tofile(folder / f"{stem}_float.bin")
        lines = [f"{n} {n} {layer.name} \n" for n, layer in enumerate(rows)] + [
            f"{len(rows)} 0 {first.name} \n"
        ]
        (folder / f"tempDir/{subgraph}_tidl_net.bin.layer_info.txt").write_text("".join(lines))
    return folder


def write_kneron(folder: Path, layers: Sequence[Layer], floats: bool = True) -> Path:
    folder.mkdir(parents=True)
    for layer in layers:
        stem = f"layer_output_{layer.name.replace('/', '_')}"
        if floats or layer.codes is None:
            write_text(folder / f"{stem}_fl.txt", layer.real)
        if layer.codes is not None:
            write_text(folder / f"{stem}_fx.txt", layer.codes)
    return folder


def write_anonymous(folder: Path, layers: Sequence[Layer]) -> Path:
    """Channels-last codes under shuffled numbers: no names, shapes or scales."""
    folder.mkdir(parents=True)
    for number, layer in zip(np.random.default_rng(0).permutation(len(layers)), layers, strict=True):
        channels_last(layer.real if layer.codes is None else layer.codes).tofile(folder / f"blob{number}.bin")
    return folder


FORMS: dict[str, Callable[..., Path]] = {
    "tidl": partial(write_tidl, subgraphs=[f"subgraph_{number}" for number in range(3)]),
    "kneron": write_kneron,
    "tidl-codes": partial(write_tidl, floats=False),
    "anonymous": write_anonymous,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("float_model", "qdq_model", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--feed", required=True, help="one sample, as an .npz keyed by input name")
    parser.add_argument("--form", choices=FORMS, default="tidl")
    given = parser.parse_args()
    layers = layers_of(given.float_model, onnx.load(given.qdq_model), dict(np.load(given.feed)))
    print(FORMS[given.form](given.folder, layers))


if __name__ == "__main__":
    main()
