"""Every kind of candidate meets one contract."""

import numpy as np
import onnx
import pytest
from graph_pairs import W, X
from mock_toolchains import run_in_process, write_adapter
from onnxruntime.quantization import QuantFormat, QuantType, quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16
from quantizing import quantized
from support import write_model
from tflite_models import calibrate, make_weights, write_onnx, write_tflite

import tracediff
from scripts.benchmarks.helpers.jobs.converting import quantize_4bit
from tracediff.backends.toolchain.builder import Builder, ToolchainOptions
from tracediff.data.inputs.finding import find_inputs
from tracediff.diagnosis.toolchain.opening import build_sides, open_float
from tracediff.experiments.candidates import open_candidate, open_experiment
from tracediff.experiments.experiment import Experiment
from tracediff.experiments.exported import ExportCandidate, read_results
from tracediff.experiments.injection import Injection, PredictedCandidate
from tracediff.experiments.plan import Gain, Plan
from tracediff.measure.prepare import prepare
from tracediff.measure.setup import Sides
from tracediff.measure.stats import measure_samples
from tracediff.sources import OpenOptions, load_traced_model, open_sides

GRAPH = """g (float[64,16] x) => (float[64,16] y) {
    q = MatMul(x, u) t = Transpose(x) s = MatMul(q, t) p = Softmax(s) a = MatMul(p, x) h = Add(x, a)
    r = Relu(h) y = MatMul(r, v)
}"""

PICTURES = [{"x": feed["x"].ravel()[:360].reshape(1, 3, 12, 10)} for feed in X]
UNFUSED = tracediff.RunOptions(opt_level="none")


def write_dump(source, target):
    trace = tracediff.dump(quantized(source, target, X), X[:1], target.with_suffix(""), options=UNFUSED)
    held = {name.removesuffix("_DequantizeLinear_Output"): name for name in trace.names}
    np.savez(dump := target.with_suffix(".npz"), **{name: trace.read(held[name]) for name in "qspary"})
    return dump


def write_float16(source, target):
    onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), target)


def write_converted(source, target):
    write_onnx(source, weights := make_weights())
    pictures = [feed["x"].transpose(0, 2, 3, 1) for feed in PICTURES]
    ranges = calibrate(write_tflite(target.with_suffix(".float.tflite"), weights), pictures)
    return write_tflite(target.with_suffix(".tflite"), weights, ranges)


FORMS = {
    "qdq": lambda source, target: quantized(source, target, X),
    "16 bits": lambda source, target: quantized(source, target, X, activation_type=QuantType.QUInt16),
    "qoperator": lambda source, target: quantized(
        source, target, X, quant_format=QuantFormat.QOperator, activation_type=QuantType.QUInt8
    ),
    "dynamic": lambda source, target: quantize_dynamic(onnx.load(source), target, reduce_range=True),
    "4 bits": lambda source, target: quantize_4bit(source, target, block_size=16),
    "float16": write_float16,
    "dump": write_dump,
    "tflite": write_converted,
    "toolchain": lambda source, target: write_adapter(),
    "toolchain without lists": lambda source, target: write_adapter(step='keep["nodes"] = []'),
}


def open_export(folder):
    """A module's hooked values, by numpy, against an export with other weights in its first and last layer."""
    (x,), hooked = X[0].values(), {}
    hooked["q"] = x @ W["u"] / 4
    hooked["r"] = np.maximum(hooked["q"], 0)
    np.savez(folder / "hooks.npz", x=x, **hooked, y=hooked["r"] @ W["v"])
    graph = "g (float[64,16] x) => (float[64,16] y) { q = MatMul(x, u) r = Relu(q) y = MatMul(r, v) }"
    export = write_model(folder / "export.onnx", graph, u=W["u"] / 4.1, v=W["v"] / 1.1)
    (reference, trace), model = open_sides([folder / "hooks.npz", export], OpenOptions())
    paired, layers = prepare(Sides(reference, trace, model, load_traced_model(trace))), list("qry")
    candidate = ExportCandidate(paired, paired.float_model, read_results(paired, layers, [0]), [0])
    experiment = Experiment(candidate, candidate.expect, paired.setup.judge, [0])
    return experiment, layers, measure_samples(paired, [0]).score


@pytest.fixture(params=[*FORMS, "export"])
def opened(request, tmp_path, monkeypatch):
    """An experiment on a candidate of each kind, its layers, and the score that the comparison observed."""
    if request.param == "export":
        return open_export(tmp_path)
    source, target = write_model(tmp_path / "f.onnx", GRAPH, 17, u=W["u"] / 4, v=W["v"]), tmp_path / "q.onnx"
    samples = {"dump": X[:1], "tflite": PICTURES}.get(request.param, X)
    monkeypatch.chdir(tmp_path)
    form, options = FORMS[request.param](source, target) or target, OpenOptions(find_inputs(samples))
    if request.param.startswith("toolchain"):
        run_in_process(monkeypatch)
        builder = Builder(ToolchainOptions(tuple(form)))
        paired = prepare(
            build_sides(open_float(source, options, None), builder, options, range(len(samples)))
        )
    else:
        (reference, trace), model = open_sides([source, form], options)
        paired = prepare(Sides(reference, trace, model, load_traced_model(trace)))
    stats, layers = measure_samples(paired, numbers := list(range(len(samples)))), list(paired.setup.pairs)
    if candidate := open_candidate(paired, paired.float_model, numbers)[1]:
        return open_experiment(paired, candidate, numbers), layers, stats.score
    injection = Injection(paired, paired.float_model, stats, numbers)
    predicted = PredictedCandidate(injection, dict.fromkeys(injection.layers, 1.0))
    return Experiment(predicted, injection.expect, paired.setup.judge, numbers), layers, stats.score


def test_an_empty_plan_gives_the_observed_score(opened):
    experiment, _, observed = opened
    tolerance = 1 if experiment.candidate.is_prediction else 0.1
    assert experiment.run(Plan()).snr_db == pytest.approx(observed.snr_db, abs=tolerance)


def test_all_layers_in_float_give_the_reference_and_some_do_no_harm(opened, random):
    experiment, layers, observed = opened
    assert experiment.run(Plan.in_float(layers)).snr_db > 100
    for count in range(1, len(layers), 2):
        trial = experiment.run(Plan.in_float(random.choice(layers, count, replace=False).tolist()))
        assert (trial.not_run, trial.snr_db > observed.snr_db - 3) == (None, True)


def test_a_refusal_has_a_reason(opened):
    trial = opened[0].run(Plan([Gain("no such tensor", (2.0,), ())]))
    assert (trial.records, trial.not_run.endswith(".")) == ({}, True)
