"""How often each ranking puts a planted fault first, and how often tracediff names its cause.

Seed 0 is for development. The documented figures use the default, which is not.
"""

import argparse
import logging
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

import tracediff
from scripts.benchmarks.helpers import real_models
from scripts.benchmarks.helpers.faults import KINDS, Fault, Feed, numbered, planted_faults
from scripts.benchmarks.helpers.peers import qdq_errors

SAMPLES = 4


def qdq_loss_debug_leaders(float_model: Path, candidate: Path, feeds: list[Feed]) -> set[str]:
    """The first entry of each of its three lists, as the name of a layer's result."""
    errors, weights = qdq_errors(feeds, str(float_model), str(candidate))
    leaders = {
        min(errors, key=lambda name: errors[name].get(key, np.inf)) for key in ("qdq_err", "xmodel_err")
    }
    worst = f"{min(weights, key=weights.get)}_DequantizeLinear_Output"
    users = (node.output[0] for node in onnx.load(candidate).graph.node if worst in node.input)
    return leaders | {name.removesuffix("_QuantizeLinear_Input") for name in users}


def score(float_model: Path, fault: Fault, feeds: list[Feed], with_peer: bool) -> tuple[dict[str, bool], str]:
    """Which rankings found the fault, and a line about it."""
    with tempfile.TemporaryDirectory() as scratch:
        candidate = Path(scratch) / "faulty.onnx"
        onnx.save(fault.model, candidate)
        report = tracediff.compare(float_model, candidate, feeds)
        peer = qdq_loss_debug_leaders(float_model, candidate, feeds) if with_peer else set()
    layers = report.layers
    row = layers[layers.tensor == fault.tensor].squeeze()
    rank, cause = (row["rank"], row["cause"]) if len(row) else (np.inf, None)
    order = {name: place for place, name in enumerate(report.to_dict()["run"]["graph_order"])}
    in_graph_order = layers.sort_values("tensor", key=lambda names: names.map(order)).set_index("tensor")
    hits = {
        "first": rank == 1,
        "top three": rank <= 3,
        "right cause": cause == fault.cause,
        "only culprit": report.verdict.culprits == [fault.tensor],
        "localized": report.verdict.status == "localized",
        "inconclusive": report.verdict.status == "inconclusive",
        "lowest SNR": in_graph_order.snr_db.idxmin() == fault.tensor,
        "lowest cosine": in_graph_order.cosine.idxmin() == fault.tensor,
        "qdq_loss_debug": fault.tensor in peer,
    }
    flag = "ok  " if hits["first"] and hits["right cause"] else "MISS"
    cost = f"{fault.healthy_snr_db:.0f} to {fault.snr_db:.0f} dB"
    verdict = f"{report.verdict.status}, {len(report.verdict.culprits)} blamed"
    return hits, f"{flag} {fault.kind} at {fault.tensor} ({cost}): rank {rank}, {cause}, {verdict}"


def jobs(
    names: list[str], seed: int, count: int, is_lossy: bool
) -> Iterator[tuple[str, Path, Fault, list[Feed]]]:
    for place, name in enumerate(names):
        if is_lossy and real_models.MODELS[name].slack is None:
            continue
        folder = real_models.prepare(name)
        feeds = real_models.load_feeds(folder / "inputs")[:SAMPLES]
        for bits, form in [(8, "qdq-lossy")] if is_lossy else [(8, "qdq"), (16, "qdq16")]:
            healthy = real_models.quantized(name, form)
            for fault in planted_faults(
                folder / "float.onnx", healthy, feeds, 100 * seed + 2 * place + bits, count
            ):
                yield f"{name}, {bits}-bit", folder / "float.onnx", fault, feeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(real_models.MODELS))
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--count", type=int, default=10, help="faults to try for each model and bit width")
    parser.add_argument("--no-peer", action="store_true", help="leave out qdq_loss_debug")
    parser.add_argument("--numbered", action="store_true", help="replace the candidate's names by numbers")
    parser.add_argument("--lossy", action="store_true", help="plant them in models of 15 to 20 dB")
    arguments = parser.parse_args()
    logging.disable(logging.ERROR)  # qdq_loss_debug logs every weight that it cannot pair
    statistics: dict[str, Counter[str]] = defaultdict(Counter, {kind: Counter() for kind in KINDS})
    for label, float_model, fault, feeds in jobs(
        arguments.models, arguments.seed, arguments.count, arguments.lossy
    ):
        if arguments.numbered:
            fault = replace(fault, model=numbered(fault.model, np.random.default_rng(arguments.seed)))
        hits, line = score(float_model, fault, feeds, not (arguments.no_peer or arguments.numbered))
        print(f"{label}: {line}", flush=True)
        for group in (fault.kind, label):
            statistics[group].update({"faults": 1} | {key: int(hit) for key, hit in hits.items()})
    statistics["all"] = sum((statistics[kind] for kind in KINDS), Counter())
    columns = ["faults", *hits]
    print(f"\n| | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for group, tally in statistics.items():
        print(f"| {group} | {' | '.join(str(tally[column]) for column in columns)} |")


if __name__ == "__main__":
    main()
