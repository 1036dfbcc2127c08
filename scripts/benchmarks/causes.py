"""How often a planted change is named rightly, in a model and in a dump, and how long the search for it takes.

Attributes and their values are drawn from ONNX's operator schemas, without regard to what tracediff tries.
Seed 0 is for development. The documented figures use the default, which is not.
"""

import argparse
import itertools
import logging
import re
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType, quantize_static

import tracediff
from scripts.benchmarks.dump_localization import prepared
from scripts.benchmarks.helpers.real_models import Feed, FeedReader
from scripts.vendor_dumps import layers_of
from tracediff.diagnosis.causes import table

ACTIVATIONS = [
    "Identity",
    "Relu",
    "LeakyRelu",
    "Elu",
    "Selu",
    "Softplus",
    "Softsign",
    "Sigmoid",
    "HardSigmoid",
    "HardSwish",
    "Tanh",
]
LAYOUTS = ("row stride", "plane stride", "packed", "channels last", "flipped", "channel order")
# An invalid value of these can crash the runtime, and a valid one gives another shape.
SIZES = {
    "group",
    "strides",
    "kernel_shape",
    "output_shape",
    "output_padding",
    "stash_type",
    "to",
    "axes",
    "perm",
}
HARMFUL_DB = 20


class Planted(NamedTuple):
    kind: str
    model: onnx.ModelProto
    words: str  # a pattern that a right reason matches


Plant = Callable[[onnx.ModelProto, onnx.NodeProto, tuple[int, ...], np.random.Generator], str]


def set_attribute(node: onnx.NodeProto, key: str, value: Any) -> None:
    kept = [item for item in node.attribute if item.name != key]
    del node.attribute[:]
    node.attribute.extend([*kept, helper.make_attribute(key, value)])


def plant_attribute(schema: Any) -> Plant:
    def plant(_model, node, shape, random):
        key, given = schema.name, {item.name: helper.get_attribute_value(item) for item in node.attribute}
        default = helper.get_attribute_value(schema.default_value) if schema.default_value.type else None
        if key in ("pads", "dilations"):
            pads = np.reshape(given.get("pads", [0] * 4), (2, -1))
            start = random.integers(pads.sum(0) + 1)
            if key == "dilations":
                gaps, wanted = np.array(given.get(key, [1, 1])), int(random.integers(1, 4))
                set_attribute(node, key, [wanted] * 2)
                pads = pads + (np.array(given["kernel_shape"]) - 1) * (wanted - gaps) // 2
                start = pads[0]
            set_attribute(node, "pads", np.concatenate([start, pads.sum(0) - start]).tolist())
            return f"{key} are"
        if schema.type.name == "FLOAT":
            factors = [1e3, 1e4, 1e5] if key == "epsilon" else [0.3, 0.5, 2, 3]
            value = float(given.get(key, default or 1) * random.choice(factors))
        elif schema.type.name == "INT":
            value = int(random.integers(len(shape) if key == "axis" else 2))
        else:
            value = str(random.choice(re.findall(r'"(\w+)"', schema.description) or ["NOTSET"]))
        set_attribute(node, key, value)
        # Gemm's factors are a gain and an offset.
        return f"{key} is" + {"alpha": "|times float", "beta": "|bias"}.get(key, "") * (
            node.op_type == "Gemm"
        )

    return plant


def plant_activation(_model, node, _shape, random) -> str:
    node.op_type = str(random.choice([op for op in ACTIVATIONS if op != node.op_type]))
    del node.attribute[:], node.input[1:]
    if node.op_type == "LeakyRelu":
        set_attribute(node, "alpha", float(random.choice([0.1, 0.2, 0.3])))
    return "is missing" if node.op_type == "Identity" else rf"computes [\w, ]*\b{node.op_type}\b"


def plant_constant(model, node, _shape, random) -> str:
    stored = {t.name: t for t in model.graph.initializer}
    stored |= {n.output[0]: n.attribute[0].t for n in model.graph.node if n.op_type == "Constant"}
    value = numpy_helper.to_array(stored[node.input[-1]])
    if value.size != 1 or value.dtype != np.float32:
        raise ValueError("not one number")
    changed = np.asarray(value * random.choice([0.25, 0.5, 2, 4]), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(changed, "planted_constant"))
    node.input[-1] = "planted_constant"
    return "constant is|times float" + "|pinned at the ends" * (node.op_type == "Clip")


def plant_layout(kind: str) -> Plant:
    def plant(model, node, shape, random):
        _, channels, height, width = shape
        size = int(np.prod(shape))
        places, words = np.arange(size).reshape(shape[1:]), "axes are stored|channels are packed"
        if kind.endswith("stride"):
            rows = places.reshape(-1, width if kind == "row stride" else height * width)
            alignment = int(random.choice([8, 16, 32, 64]))
            extra = -rows.shape[1] % alignment or alignment
            places = np.pad(rows, [(0, 0), (0, extra)], constant_values=size)
            words = f"stored {rows.shape[1] + extra} apart"
        elif kind == "packed":
            pack = int(random.choice([4, 8, 16]))
            places = np.pad(places, [(0, -channels % pack), (0, 0), (0, 0)], constant_values=size)
            places = places.reshape(-1, pack, height, width).transpose(0, 2, 3, 1)
            words = f"groups of {pack} " + "|axes are stored" * (pack == channels)
        elif kind == "channels last":
            places = places.transpose(1, 2, 0)
        elif kind == "flipped":
            axis = int(random.integers(3))
            places, words = np.flip(places, axis), f"axis {axis + 1} is reversed"
        else:
            places, words = random.permutation(places), "channels in another order|axis 1 is reversed"
        result, node.output[0] = node.output[0], "planted_0"
        stored = {
            "flat": np.int64([-1]),
            "fill": np.float32([0]),
            "places": places.ravel()[:size].reshape(shape),
        }
        model.graph.initializer.extend(numpy_helper.from_array(v, f"planted_{n}") for n, v in stored.items())
        added = [
            helper.make_node("Reshape", ["planted_0", "planted_flat"], ["planted_1"]),
            helper.make_node("Concat", ["planted_1", "planted_fill"], ["planted_2"], axis=0),
            helper.make_node("Gather", ["planted_2", "planted_places"], [result]),
        ]
        place = list(model.graph.node).index(node) + 1
        for offset, new in enumerate(added):
            model.graph.node.insert(place + offset, new)
        return words

    return plant


def list_plants(model: onnx.ModelProto) -> dict[str, tuple[Plant, list[int]]]:
    """For each kind of change: how to make it, and the nodes that it may suit."""
    plants: dict[str, tuple[Plant, list[int]]] = {}
    opset = next(item.version for item in model.opset_import if not item.domain)
    for place, node in enumerate(model.graph.node):
        schemas = onnx.defs.get_schema(node.op_type, opset).attributes
        found = {
            f"{node.op_type} {key}": plant_attribute(schemas[key]) for key in sorted(schemas.keys() - SIZES)
        }
        if node.op_type in (*ACTIVATIONS[1:], "Clip"):
            found[f"{node.op_type} exchanged"] = plant_activation
        if node.op_type in ("Clip", "Mul", "Div", "Add", "Pow"):
            found[f"{node.op_type} constant"] = plant_constant
        if node.op_type in ("Relu", "Clip", "Resize", "HardSwish"):
            found |= {kind: plant_layout(kind) for kind in LAYOUTS}
        for kind, plant in found.items() if node.op_type != "Constant" else ():
            plants.setdefault(kind, (plant, []))[1].append(place)
    return plants


def run(model: onnx.ModelProto, feed: Feed, tensors: list[str]) -> list[np.ndarray]:
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensors)
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(exposed.SerializeToString(), options).run(tensors, feed)


def plant_changes(original: onnx.ModelProto, feed: Feed, random: np.random.Generator) -> Iterator[Planted]:
    """Take the kinds in turn. Keep a change that runs, keeps every shape, and harms the output."""
    names, output = [node.output[0] for node in original.graph.node], original.graph.output[0].name
    exact, plants = dict(zip(names, run(original, feed, names), strict=True)), list_plants(original)
    while plants:
        for kind in random.permutation(list(plants)).tolist():
            plant, places = plants[kind]
            for place in random.choice(places, 8):
                model, name = onnx.ModelProto.FromString(original.SerializeToString()), names[place]
                try:
                    words = plant(model, model.graph.node[place], exact[name].shape, random)
                    changed, result = run(model, feed, [name, output])
                    error = np.sum((result - exact[output]) ** 2) / np.sum(exact[output] ** 2)
                except (
                    Exception
                ):  # the node does not take this change; onnxruntime's errors have no common base
                    continue
                if changed.shape == exact[name].shape and error > 10 ** (-HARMFUL_DB / 10):
                    yield Planted(f"{kind} at {name}", model, words)
                    break
            else:
                del plants[kind]


def write_candidates(
    reference: Path, model: onnx.ModelProto, feed: Feed, is_int8: bool, folder: Path
) -> dict[str, Path]:
    paths = {"model": folder / "candidate.onnx", "dump": folder / "dump.npz"}
    onnx.save(model, paths["model"])
    if is_int8:
        options = {"activation_type": QuantType.QUInt8, "per_channel": True, "reduce_range": True}
        quantize_static(paths["model"], paths["model"], FeedReader([feed]), **options)
    layers = layers_of(reference, onnx.load(paths["model"]), feed)
    np.savez(paths["dump"], **{layer.name: layer.real for layer in layers})
    return paths


def judge(report: tracediff.Report, planted: Planted) -> str:
    """A reason is wrong if the verdict gives one, and it is not the planted change."""
    first = report.rows[0]
    if report.verdict.status in ("ok", "inconclusive") or first.cause in (None, "unexplained"):
        return "unnamed"
    said = (first.evidence or "").partition("It matches as well")[0]
    return "right" if re.search(planted.words, said) else "wrong"


def time_search(seconds: Counter[str]) -> None:
    """Add the CPU time of the tests that search to `seconds`."""

    def timed(test):
        def call(layer):
            start, found = time.process_time(), test(layer)
            seconds["search"] += time.process_time() - start
            return found

        return call if getattr(test, "__module__", "").endswith(("search", "layouts")) else test

    table.TESTS = tuple((timed(test), cause) for test, cause in table.TESTS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["classifier", "segmenter", "resnet18"])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--count", type=int, default=24, help="changes for each model; every other one in int8"
    )
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(3)
    tallies, seconds = defaultdict[tuple[str, str], Counter[str]](Counter), Counter[str]()
    time_search(seconds)
    for place, name in enumerate(arguments.models):
        reference, _, feed = prepared(name)
        changes = plant_changes(onnx.load(reference), feed, np.random.default_rng([arguments.seed, place]))
        for number, planted in enumerate(itertools.islice(changes, arguments.count)):
            with tempfile.TemporaryDirectory() as scratch:
                for form, path in write_candidates(
                    reference, planted.model, feed, number % 2 == 1, Path(scratch)
                ).items():
                    seconds.clear()
                    start, report = time.process_time(), tracediff.compare(reference, path, [feed])
                    seconds["all"], mark = time.process_time() - start, judge(report, planted)
                    for key in ((name, form), ("all", "both")):
                        tallies[key].update({mark: 1, **seconds})
                    said = f"{report.verdict.status}, {report.rows[0].tensor}: {report.rows[0].evidence}"
                    print(
                        f"{mark:7} {name}, {('float', 'int8')[number % 2]} {form}: {planted.kind}: {said}",
                        flush=True,
                    )
    print("\n| Model | As | Right | Wrong | Unnamed | Time that the search adds |\n|---|---|---|---|---|---|")
    for (name, form), tally in sorted(tallies.items()):
        added = tally["search"] / (tally["all"] - tally["search"])
        print(f"| {name} | {form} | {tally['right']} | {tally['wrong']} | {tally['unnamed']} | {added:.0%} |")


if __name__ == "__main__":
    main()
