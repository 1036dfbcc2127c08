import json
import re
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantFormat, QuantType
from quantizing import quantized
from report_support import broken_sample, faulty_chain
from support import CLASSIFIER, SEGMENTER, VENDOR_SAMPLES, naive_snr, needs_vendor_samples, ort, write_model

import tracediff

REPORTS = {"README.md", "report.md", "report.html", "report.json", "report.csv"}
DENSE = """net (float[4, 16] x) => (float[4, 16] y) {
    a = MatMul(x, first)
    b = MatMul(a, second)
    y = MatMul(b, third)
}"""


@pytest.fixture
def bundled(cli, tmp_path):
    """Runs compare, and unpacks its bundle in another folder."""

    def run(*arguments):
        result = cli("compare", *arguments, "--bundle", tmp_path / "ticket.zip")
        assert result.status == 0, result.err
        with zipfile.ZipFile(tmp_path / "ticket.zip") as archive:
            archive.extractall(tmp_path / "vendor")
            assert all(name in result.out for name in archive.namelist())
        return result, tmp_path / "vendor"

    return run


def tensor(folder, name):
    return numpy_helper.to_array(onnx.load_tensor(folder / "reproducer/test_data_set_0" / name))


def run_plainly(folder, model):
    path = folder / "reproducer" / model
    onnx.checker.check_model(path)
    session = ort.InferenceSession(path.read_bytes())
    feed = {spec.name: tensor(folder, f"input_{n}.pb") for n, spec in enumerate(session.get_inputs())}
    return session.run(None, feed)[0]


def dense_pair(folder):
    """Two models of three layers, the second with crushed weights."""
    folder.mkdir()
    random = np.random.default_rng(0)
    weights = {name: np.float32(random.normal(size=(16, 16))) for name in ("first", "second", "third")}
    np.save(folder / "x.npy", np.float32(random.normal(size=(4, 16))))
    reference = write_model(folder / "float.onnx", DENSE, **weights)
    candidate = write_model(folder / "faulty.onnx", DENSE, **weights | {"second": weights["second"].round()})
    return [reference, candidate, "-i", folder / "x.npy"], weights


def holds_only_reports(folder):
    return {path.name for path in folder.iterdir()} == REPORTS


@pytest.mark.parametrize("sample", [CLASSIFIER, SEGMENTER], ids=lambda path: path.name)
def test_a_bundle_reproduces_its_layers_error_with_plain_onnxruntime(bundled, sample):
    _, folder = bundled(*broken_sample(sample))
    expected, observed = tensor(folder, "output_0.pb"), tensor(folder, "observed_0.pb")
    np.testing.assert_allclose(run_plainly(folder, "model.onnx"), expected, atol=1e-4)
    np.testing.assert_array_equal(run_plainly(folder, "candidate.onnx"), observed)
    culprit = json.loads((folder / "report.json").read_bytes())["layers"][0]
    assert naive_snr(expected, observed) == pytest.approx(culprit["own_snr_db"], abs=0.01)


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
def test_the_reproducers_declare_the_type_and_shape_of_every_tensor(bundled, tmp_path, form):
    graph = "g (float[4,16] x) => (float[4,16] y) { a = Gemm(x, w, bias) b = Relu(a) y = Neg(b) }"
    x, w = np.float32(np.random.default_rng(0).normal(size=(2, 16, 16)))
    np.save(tmp_path / "x.npy", x[:4])
    reference, other = (
        write_model(tmp_path / f"{name}.onnx", graph, w=weights, bias=w[0])
        for name, weights in {"float": w, "other": w.round()}.items()
    )
    options = {"quant_format": form, "activation_type": QuantType.QUInt8}
    candidate = quantized(other, tmp_path / "int8.onnx", [{"x": x[:4]}], **options)
    _, folder = bundled(reference, candidate, "-i", tmp_path / "x.npy")
    for name in ("model.onnx", "candidate.onnx"):
        model = onnx.load(folder / "reproducer" / name)
        onnx.checker.check_model(model, full_check=True)
        inner = {name for node in model.graph.node for name in node.output} - {model.graph.output[0].name}
        declared = {value.name: value.type.tensor_type for value in model.graph.value_info}
        assert declared.keys() == inner != set()
        assert all(kind.elem_type and kind.shape.dim[-1].dim_value == 16 for kind in declared.values())


def test_the_script_needs_neither_onnx_nor_tracediff(bundled, tmp_path):
    _, folder = bundled(*dense_pair(tmp_path / "models")[0])
    for blocked in ("onnx", "tracediff"):
        (folder / f"reproducer/{blocked}.py").write_text("raise SystemExit('not installed')")
    out = subprocess.check_output([sys.executable, folder / "reproducer/reproduce.py"], text=True)
    snr = naive_snr(tensor(folder, "output_0.pb"), tensor(folder, "observed_0.pb"))
    assert re.search(rf"candidate.onnx, run here +{snr:.1f} dB +identical", out)


@needs_vendor_samples
def test_the_candidates_layer_runs_the_same_integer_kernels_as_the_whole_model(bundled):
    models = VENDOR_SAMPLES / "mobilenet"
    _, folder = bundled(models / "float.onnx", models / "ort_u8s8.onnx", "-i", models / "inputs/00.npy")
    np.testing.assert_array_equal(run_plainly(folder, "candidate.onnx"), tensor(folder, "observed_0.pb"))


def test_it_holds_the_layers_external_weights_and_no_other_weights_notes_or_paths(bundled, tmp_path):
    arguments, weights = dense_pair(tmp_path / "jane doe")
    for path in arguments[:2]:
        model = onnx.load(path)
        graph = model.graph
        for part in (model, graph, *graph.node, *graph.initializer, *graph.input, *graph.output):
            part.doc_string = "exported by jane doe"
            part.metadata_props.add(key="stack_trace", value="/home/jane doe/net.py")
        graph.name = "jane doe's net"
        constant = helper.make_node("Constant", [], ["c"], value_string="jane doe's other layer")
        model.functions.append(
            helper.make_function("own", "Unused", [], ["c"], [constant], model.opset_import)
        )
        onnx.save(model, path, save_as_external_data=True, location=f"{path.stem}.data", size_threshold=0)
    result, folder = bundled(*arguments)
    everything = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert [name for name, values in weights.items() if values.tobytes() in everything] == ["second"]
    assert b"jane doe" not in everything
    assert str(tmp_path).encode() not in everything
    assert "256 of the model's 768 weights" in result.prose
    expected = tensor(folder, "input_0.pb") @ weights["second"]
    np.testing.assert_allclose(run_plainly(folder, "model.onnx"), expected, atol=1e-4)


def test_a_layer_that_spans_the_model_is_withheld(bundled, tmp_path):
    (reference, candidate, _, x), _ = dense_pair(tmp_path / "models")
    tracediff.dump(candidate, x, tmp_path / "trace", include=["y"])
    result, folder = bundled(reference, tmp_path / "trace", "-i", x)
    assert holds_only_reports(folder)
    assert "would give away 100% of the model's weights" in result.prose


def test_without_the_candidates_model_the_float_layer_still_goes_in(bundled, tmp_path):
    (reference, candidate, _, x), _ = dense_pair(tmp_path / "models")
    tracediff.dump(candidate, x, tmp_path / "trace")
    candidate.unlink()
    result, folder = bundled(reference, tmp_path / "trace")
    assert [path.name for path in folder.rglob("*.onnx")] == ["model.onnx"]
    assert "No candidate.onnx: the candidate is not an ONNX model" in result.prose


def test_a_fault_in_the_input_has_no_layer_to_cut_out(bundled, tmp_path):
    (reference, _, _, x), _ = dense_pair(tmp_path / "models")
    for name, factor in (("right", 1), ("wrong", 255)):
        tracediff.dump(reference, [{"x": np.load(x) * factor}], tmp_path / name)
    result, folder = bundled(tmp_path / "right", tmp_path / "wrong")
    assert holds_only_reports(folder)
    assert "already in the model's input x" in result.prose


@pytest.mark.parametrize(
    ("fault", "flags", "words"), [(3, ["--fast"], "Leave out --fast"), (1, [], "no fault")]
)
def test_the_command_and_the_readme_say_why_there_is_no_reproducer(bundled, tmp_path, fault, flags, words):
    result, folder = bundled(*faulty_chain(tmp_path, ["a", "b", "c"], fault=fault), *flags)
    assert holds_only_reports(folder)
    assert words in result.prose
    assert words in (folder / "README.md").read_text()
