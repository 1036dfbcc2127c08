"""The `compare` command: open both sides, compare them, and hold the result against any baseline."""

from dataclasses import replace
from pathlib import Path

from tracediff.backends.stream import NO_STATE
from tracediff.backends.tflite.packing import TfliteModel
from tracediff.backends.toolchain.builder import Builder, ToolchainOptions
from tracediff.backends.toolchain.trace import BuiltTrace
from tracediff.base import thresholds
from tracediff.base.errors import collect_warnings
from tracediff.diagnosis.baseline import against_baseline
from tracediff.diagnosis.branches import compare_routes
from tracediff.diagnosis.generation import generate, head_with_generation
from tracediff.diagnosis.metric import head_with_metric
from tracediff.diagnosis.result import Report
from tracediff.diagnosis.roles import assign_roles
from tracediff.diagnosis.run import CompareOptions, compare_traces
from tracediff.diagnosis.toolchain.opening import build_sides, open_float
from tracediff.diagnosis.toolchain.verdict import add_builds
from tracediff.measure.setup import Sides
from tracediff.sources import OpenOptions, Source, load_traced_model, open_sides
from tracediff.streams import open_stream


def run_comparison(
    reference: Source,
    candidate: Source,
    baseline: Source | None,
    options: OpenOptions,
    wanted: CompareOptions,
) -> Report:
    with collect_warnings() as warnings:
        sources = [reference, candidate] if baseline is None else [reference, candidate, baseline]
        traced = wanted.diagnose or thresholds.TRACED_STEPS
        state = wanted.state if wanted.generate is None else [NO_STATE]  # generation feeds its own caches
        chosen, options, stream = open_stream(sources, options, state, traced)
        (opened, *candidates), float_model = open_sides(chosen, options)
        answers, generation = (
            ({}, None) if wanted.generate is None else generate([opened, *candidates], wanted.generate)
        )
        # An ONNX candidate's nodes cannot be held against TFLite's, nor spliced with them.
        models = [
            None if isinstance(float_model, TfliteModel) else load_traced_model(trace) for trace in candidates
        ]
        sides = [
            Sides(opened, trace, None if wanted.fast else float_model, model, options.run, answers=answers)
            for trace, model in zip(candidates, models, strict=True)
        ]
    if wanted.metric:
        files = (trace.info.model_path for trace in (opened, candidates[0]))
        wanted = replace(
            wanted, metric=wanted.metric.bind(stream.labels if stream else opened.samples, *files)
        )
    report = compare_routes(replace(sides[0], stream=stream), wanted, warnings)
    if baseline is not None:
        earlier = compare_routes(sides[1], replace(wanted, layers=(), tries_remedies=False, metric=None))
        report = against_baseline(report, earlier)
    report = head_with_generation(report, generation) if generation else report
    return assign_roles(head_with_metric(report))


def compare_with_toolchain(
    model: Path, toolchain: ToolchainOptions, options: OpenOptions, wanted: CompareOptions
) -> Report:
    with collect_warnings() as warnings:
        trace = open_float(model, options, wanted.metric, wanted.state, wanted.generate)
        wanted = replace(wanted, metric=wanted.metric and wanted.metric.bind(trace.samples, None, None))
        sides = build_sides(trace, Builder(toolchain), options, range(len(trace.samples)), wanted.diagnose)
    assert isinstance(sides.candidate, BuiltTrace)
    wanted = replace(wanted, tries_remedies=sides.candidate.is_exposed)  # or the whole model is one layer
    report = compare_traces(replace(sides, float_model=None) if wanted.fast else sides, wanted, warnings)
    return assign_roles(head_with_metric(add_builds(report, sides.candidate, seeks_cut=not wanted.fast)))
