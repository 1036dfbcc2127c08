"""Make a reproducer that shows a device's fault. A compiler may go wrong only where a layer meets its neighbours."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import replace

from tracediff.backends.float_model import FloatModel
from tracediff.backends.session import Session
from tracediff.base import thresholds
from tracediff.base.arrays import Array, Tensors
from tracediff.base.errors import TracediffError
from tracediff.base.metrics import snr_between
from tracediff.diagnosis.result import DeviceRun, Report, ReportData
from tracediff.graph.model import Model
from tracediff.graph.rewrite import expose_tensors
from tracediff.graph.topology import Topology
from tracediff.measure.sample_chunk import LayerValues
from tracediff.report.bundle.reproducer import (
    SAME_DB,
    NotIncluded,
    Reproducer,
    cut_candidate,
    cut_layers,
    run_candidate,
)

_MOST_BEFORE, _MOST_AFTER = 6, 2  # layers around the culprit; each choice is compiled for the device


def widen_until_repeated(report: Report, found: Reproducer) -> Reproducer:
    """Add the fewest neighbours with which the device repeats its fault; none if it never does."""
    data = report.data
    if not (data and (run := data.device_run) and data.float_model and data.candidate_model):
        return found
    if _repeats(report, found, run):
        return found
    names = data.candidate_tensors
    with suppress(TracediffError):
        traced = [name for name in names.values() if name not in run.feed]
        stored = run.feed | Session(expose_tensors(data.candidate_model, traced), run.options).run(run.feed)
        for end, inner in _list_windows(data.float_model.topology, names, found.tensor):
            with suppress(NotIncluded, TracediffError):
                view = _read_window(data, data.float_model, names, stored, end, inner)
                wider = replace(cut_layers(data.float_model, end, view), inner=inner)
                if _repeats(report, wider, run):
                    return wider
    return found


def describe_on_device(candidate: Model, found: Reproducer, device: str, run: DeviceRun | None) -> str:
    """Set the observed output against the CPU's, and say whether the device repeats it for these nodes alone."""
    on_cpu = snr_between(found.observed, run_candidate(candidate, found, "none"))
    if on_cpu >= SAME_DB:
        return f"Run on this CPU, candidate.onnx gives the output that was observed on {device}."
    text = f"On the CPU, candidate.onnx matches the observed output to {on_cpu:.1f} dB."
    if run is None:
        return f"{text} It was not tried by itself on {device}, whose compiler may treat it otherwise then."
    try:
        alone = snr_between(found.observed, _run_on_device(candidate, found, run))
    except TracediffError as error:
        return f"{text} By itself it does not run on {device}: {error}"
    if alone >= SAME_DB:
        return f"{text} On {device} it gives the observed output."
    if alone >= on_cpu + thresholds.CLEAR_DB:
        return f"{text} On {device} it matches it to {alone:.1f} dB."
    return f"{text} On {device} it comes no closer ({alone:.1f} dB), so what differs shows only in the whole model."


def _run_on_device(candidate: Model, found: Reproducer, run: DeviceRun) -> Array:
    return Session(candidate, run.options).run(found.inputs)[found.tensor]


def _repeats(report: Report, found: Reproducer, run: DeviceRun) -> bool:
    """Whether the device, given only these nodes, comes clearly closer to what was observed than the CPU does."""
    try:
        candidate = cut_candidate(report, found)
        on_cpu, alone = run_candidate(candidate, found, "none"), _run_on_device(candidate, found, run)
    except (NotIncluded, TracediffError):
        return False
    return snr_between(found.observed, alone) >= snr_between(found.observed, on_cpu) + thresholds.CLEAR_DB


def _list_windows(topology: Topology, cuts: Container[str], culprit: str) -> list[tuple[str, frozenset[str]]]:
    """List stretches of layers around the culprit, the shortest first: the last layer of each, and the others.

    They follow the graph's order, as do the pieces that a provider compiles.
    """
    layers = [name for name in topology.activations if name in cuts and name in topology.producers]
    after = topology.downstream([culprit])
    windows = []
    for end in [name for name in layers if name in after][: _MOST_AFTER + 1]:
        needed = {name for node in topology.upstream([end], ())[0] for name in node.outputs}
        earlier = [name for name in layers if name in needed and name != end]
        place = earlier.index(culprit) if culprit in earlier else len(earlier)
        windows += [
            (end, frozenset(earlier[start:])) for start in range(max(0, place - _MOST_BEFORE), place + 1)
        ]
    return sorted((window for window in windows if window[1]), key=lambda window: len(window[1]))


def _read_window(
    data: ReportData, model: Model, names: dict[str, str], stored: Tensors, end: str, inner: frozenset[str]
) -> LayerValues:
    """What these layers read and gave in the whole model, with the float layers' result for the same inputs."""
    sources = model.topology.upstream([end], names.keys() - inner)[1]
    if not names.keys() >= set(sources):
        raise NotIncluded("an input of the model was not paired")
    real = {}
    for name in [*sources, end]:
        params, values = data.candidate.quantizations.get(names[name]), stored[names[name]]
        real[name] = params.dequantize(values) if params else values
        real[name] = real[name].astype("float32") if real[name].dtype == "float16" else real[name]
    observed = real.pop(end)
    expected = FloatModel(model).run_part([end], real)[end]
    return LayerValues(expected, observed, expected, observed, real, stored)
