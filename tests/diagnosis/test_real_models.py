"""Models that nobody here made."""

import numpy as np
import onnx
import pytest
from support import VENDOR_SAMPLES, naive_snr, needs_vendor_samples, plain_outputs

import tracediff
from scripts.benchmarks.helpers import real_models
from scripts.benchmarks.helpers.jobs import prepare_job
from tracediff.backends.session import ort


def deployed_signals(model, scratch):
    """How many values the runtime's fused graph computes, not counting conversions and constants."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(scratch / "fused.onnx")
    ort.InferenceSession(model, options)
    graph = onnx.load(scratch / "fused.onnx").graph
    varying, count = {value.name for value in graph.input}, 0
    for node in graph.node:
        if varying.intersection(node.input):
            varying.update(node.output)
            count += node.op_type not in ("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
    return count


def assert_faithful(reference, candidate, samples, scratch):
    report = tracediff.compare(reference, candidate, samples)
    oracle = naive_snr(plain_outputs(reference, samples)[0], plain_outputs(candidate, samples)[0])
    paired, deployed = sum(row.op != "Input" for row in report.rows), deployed_signals(candidate, scratch)
    print(
        f"{candidate.name}: {report.outputs[0].snr_db:.3f} against {oracle:.3f} dB; {paired} of {deployed} paired"
    )
    assert report.outputs[0].snr_db == pytest.approx(oracle, abs=0.1)
    assert paired >= 0.95 * deployed
    assert not report.warnings
    return report


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("name", "form"), [("minilm", "published"), ("resnet50", "qdq"), ("resnet50", "qoperator")]
)
def test_pretrained_models_pair_and_report_the_untouched_outputs(name, form, tmp_path):
    folder = real_models.prepare(name)
    samples = real_models.load_feeds(folder / "inputs")[:4]
    report = assert_faithful(folder / "float.onnx", real_models.quantized(name, form), samples, tmp_path)
    assert name != "resnet50" or report.verdict.status in ("ok", "diffuse")


@pytest.mark.slow
@needs_vendor_samples
@pytest.mark.parametrize("name", ["ort_u8s8.onnx", "nncf_qdq.onnx"])
def test_a_real_mobilenet_pairs_and_reports_the_untouched_outputs(name, tmp_path):
    folder = VENDOR_SAMPLES / "mobilenet"
    samples = [{"x": np.load(folder / f"inputs/0{number}.npy")} for number in range(4)]
    assert_faithful(folder / "float.onnx", folder / name, samples, tmp_path)


@pytest.mark.downloads
def test_a_language_model_that_reads_over_30_db_is_judged_by_its_tokens():
    job = prepare_job("gpt2-4bit")
    report = tracediff.compare(job.reference, job.candidate, job.inputs)
    logits, kept = report.outputs[0], job.score(job.candidate, job.inputs).value
    assert (logits.snr_db > 30, report.verdict.snr_db < 10, report.verdict.culprits) == (
        True,
        True,
        ["logits"],
    )
    assert (logits.argmax_agreement, logits.agreement) == (pytest.approx(kept), pytest.approx(kept, abs=0.06))


@pytest.mark.downloads
def test_padded_embeddings_are_judged_by_their_real_tokens():
    job = prepare_job("minilm-published")
    verdict = tracediff.compare(job.reference, job.candidate, job.inputs, fast=True).verdict
    assert verdict.snr_db == pytest.approx(job.score(job.candidate, job.inputs).value, abs=0.5)
