"""Reports and models for the tests of every output format."""

import io
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper
from rich.console import Console

import tracediff
from tracediff.diagnosis.result import Layer, Output, Report, Verdict
from tracediff.report.terminal import render

AWKWARD_NAMES = [
    "=1+1",
    "<script>alert(1)</script>",
    "[/red]",
    "a|b",
    "`tick` *star* _under_ [link](x) &amp;",
    "卷积层",
    'a,"b"',
    "191",
    "1e5",
]


def made_report(names, **fields):
    """A report of layers with these names, the first of them the culprit."""
    rows = [
        Layer(
            rank=rank,
            tensor=name,
            node=name,
            op="Conv",
            shape=[1, 8, 4, 4],
            cosine=1 - rank / 1e4,
            mae=rank / 7,
            snr_db=float(rank * 7 % 40),
            max_abs_error=rank / 3,
            non_finite=0,
            worst_channel=3,
            worst_channel_snr_db=-1.5,
            own_snr_db=float(rank),
            cause="clipping" if rank == 1 else None,
            evidence=f"Half of {name} is pinned." if rank == 1 else None,
            candidate_tensor=name,
            matched_by="name",
            role="culprit" if rank == 1 else None,
        )
        for rank, name in enumerate(names, 1)
    ]
    run = {"reference": {"name": "float.onnx"}, "candidate": {"name": "int8.onnx"}, "ranked_by": "blame"}
    run |= {"culprits": list(names[:1]), "graph_order": list(reversed(names))}
    defaults = {
        "verdict": Verdict("localized", f"Accuracy breaks at {names[0]}."),
        "outputs": [Output(names[-1], 0.5, 1.0, 3.0, None)],
        "unmatched": [],
        "warnings": [],
    }
    return Report(rows=rows, run=run, **defaults | fields)


def lost_epsilon():
    """A report in which the first culprit's own figures are flawless, and the second shows the harm."""
    report = made_report(["padded", "unit"])
    report.rows[0] = replace(report.rows[0], share=0.0, own_snr_db=200.0)
    report.rows[1] = replace(report.rows[1], share=1.0, role="culprit")
    report.run["graph_order"].reverse()
    return report


def printed(report, width=80, encoding="utf-8", **options):
    stream = io.TextIOWrapper(io.BytesIO(), encoding, "backslashreplace")
    Console(file=stream, width=width, color_system=None).print(render(report, width, **options))
    stream.seek(0)
    return stream.read()


def write_chain(path, names, factors, shape=(1, 4, 8, 8)):
    """A model in which each named tensor is the one before it, times a factor."""
    nodes = [
        helper.make_node("Mul", [source, f"factor{place}"], [name], name=name)
        for place, (source, name) in enumerate(zip(["x", *names], names, strict=False))
    ]
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)] for name in ("x", names[-1])]
    weights = [numpy_helper.from_array(np.float32(f), f"factor{place}") for place, f in enumerate(factors)]
    graph = helper.make_graph(nodes, "chain", *ends, weights)
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), path)
    return path


def faulty_chain(folder, names, culprit=1, fault=3.0, shape=(1, 4, 8, 8)):
    """The arguments of `compare` for two chains that differ in one factor."""
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "x.npy", np.random.default_rng(0).normal(size=shape).astype(np.float32))
    factors = [fault if place == culprit else 1.0 for place in range(len(names))]
    reference = write_chain(folder / "float.onnx", names, [1.0] * len(names), shape)
    return [reference, write_chain(folder / "faulty.onnx", names, factors, shape), "-i", folder / "x.npy"]


def compared(arguments, **options):
    reference, candidate, _, inputs = arguments
    return tracediff.compare(reference, candidate, inputs, **options)


def broken_sample(folder, candidate="int8_broken.onnx"):
    """The arguments of `compare` for a sample model, on one image."""
    image = min((folder / "images").iterdir())
    return [folder / "float.onnx", folder / candidate, "-i", image, "--preprocess", "imagenet"]
