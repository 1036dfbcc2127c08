"""Time the HTML page of a model with 5,000 layers in Chromium: loading it, and each thing that a reader does."""

import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from playwright.sync_api import sync_playwright

import tracediff
from tracediff.report.html import to_html

BLOCKS, DEPTH, REPEATS = 200, 25, 5
ACTIONS = {
    "open a layer": "open(layers[(turn * 997 + 500) % layers.length])",
    "open or close a block": "toggle(root.parts[turn + 1])",
    "close the layer": "closeLayer(); chosen = layers[0]",
    "filter": "filter.value = ['layer.1', '', 'part7', 'add', ''][turn]; filterRows()",
    "sort": "headers[turn + 1].click()",
}
# Waits until the next frame has been drawn.
TIMED = """async turn => {{
    const start = performance.now();
    {};
    await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - start;
}}"""


def write_model(path: Path, fault: float) -> Path:
    """Write a chain of residual blocks, with a wrong factor in the middle one."""
    nodes, last = [], "x"
    for block in range(BLOCKS):
        skipped = last
        for part in range(DEPTH):
            op = "Add" if part == DEPTH - 1 else "Mul"
            other = skipped if op == "Add" else "fault" if (block, part) == (BLOCKS // 2, 3) else "factor"
            nodes.append(
                helper.make_node(op, [last, other], [f"/encoder/layer.{block}/part{part}/{op}_output_0"])
            )
            last = nodes[-1].output[0]
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 64])] for name in ("x", last)]
    weights = [
        numpy_helper.from_array(np.float32(v), name) for name, v in (("factor", 0.8), ("fault", fault))
    ]
    graph = helper.make_graph(nodes, "chain", *ends, weights)
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)]), path)
    return path


def main() -> None:
    with tempfile.TemporaryDirectory() as name, sync_playwright() as playwright:
        folder, feed = Path(name), {"x": np.float32(np.random.default_rng(0).normal(size=(1, 64)))}
        models = write_model(folder / "float.onnx", 0.8), write_model(folder / "faulty.onnx", 800)
        report, path = tracediff.compare(*models, feed), folder / "report.html"
        start = time.perf_counter()
        path.write_text(to_html(report), encoding="utf-8")
        seconds, size = time.perf_counter() - start, path.stat().st_size
        print(f"{len(report.rows)} layers, {size / 1e6:.1f} MB, written in {seconds:.1f} s")
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-gpu"]
        ).new_page()
        page.goto(path.as_uri())
        print(f"load: {page.evaluate(TIMED.format('').replace('- start', ''), 0):.0f} ms")
        for action, script in ACTIONS.items():
            times = [page.evaluate(TIMED.format(script), turn) for turn in range(REPEATS)]
            print(f"{action}: median {statistics.median(times):.0f} ms, at most {max(times):.0f} ms")


if __name__ == "__main__":
    main()
