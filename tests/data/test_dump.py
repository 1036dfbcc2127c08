import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import CLASSIFIER, SEGMENTER, feeds, write_model

import tracediff
from tracediff import RunOptions, TracediffError
from tracediff.backends.session import ort

CHAIN = "g (float[1,N] x) => (float[1,N] y) { a = Neg(x) b = Exp(a) y = Add(a, b) }"
X = np.float32([[1, -2, 3]])


@pytest.fixture
def chain(tmp_path):
    np.save(tmp_path / "x.npy", X)
    return write_model(tmp_path / "chain.onnx", CHAIN)


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("file_format", ["npy", "bin", "tidl-inspector"])
def test_every_tensor_of_every_sample_is_saved_whatever_its_shape(chain, tmp_path, file_format):
    samples = [X, np.float32([[0.5] * 7])]
    tracediff.dump(chain, [{"x": x} for x in samples], tmp_path / "t", format=file_format)
    trace = tracediff.open_trace(tmp_path / "t")
    assert trace.names == ["x", "a", "b", "y"]
    for index, x in enumerate(samples):
        for name, expected in {"x": x, "a": -x, "b": np.exp(-x), "y": np.exp(-x) - x}.items():
            np.testing.assert_allclose(trace.read(name, index), expected, rtol=1e-6, strict=True)
            entry = manifest_of(tmp_path / "t")["samples"][index]["tensors"][name]
            path = tmp_path / "t" / entry["file"]
            plain = (
                np.load(path) if file_format == "npy" else np.fromfile(path, "<f4").reshape(entry["shape"])
            )
            np.testing.assert_array_equal(plain, trace.read(name, index))


def test_a_real_models_tensors_equal_those_of_onnxs_reference_evaluator(tmp_path):
    from onnx.reference import ReferenceEvaluator

    (feed,) = feeds(SEGMENTER, 1)
    expected = ReferenceEvaluator(str(SEGMENTER / "float.onnx")).run(None, feed, intermediate=True)
    trace = tracediff.dump(SEGMENTER / "float.onnx", [feed], tmp_path / "t")
    made = {name for node in onnx.load(SEGMENTER / "float.onnx").graph.node for name in node.output}
    assert made <= {*trace.names, *trace.info.untraced}
    assert all("constant" in reason for reason in trace.info.untraced.values())
    for name in trace.names:
        np.testing.assert_allclose(trace.read(name), expected[name], atol=1e-3)


def test_the_inspector_gets_flat_float32_files_named_after_tensors(tmp_path):
    graph = (
        'g (int64[3] ids) => (int64[3] y) { "/a/Neg_output_0" = Neg(ids) y = Mul("/a/Neg_output_0", big) }'
    )
    model = write_model(tmp_path / "m.onnx", graph, big=2**40 + 1)
    trace = tracediff.dump(model, {"ids": np.arange(3)}, tmp_path / "t", format="tidl-inspector")
    assert np.fromfile(tmp_path / "t/_a_Neg_output_0.bin", "<f4").tolist() == [0, -1, -2]
    np.testing.assert_array_equal(trace.read("y"), -np.arange(3) * (2**40 + 1), strict=True)
    assert tracediff.compare(trace, model).verdict.status == "ok"


def test_include_and_exclude_choose_tensors_but_keep_the_models_ends(cli, chain, tmp_path):
    flags = ("-i", tmp_path / "x.npy", "--include", "[ab]", "--exclude", "b")
    assert cli("dump", chain, "-o", tmp_path / "t", *flags).status == 0
    trace = tracediff.open_trace(tmp_path / "t")
    assert trace.names == ["x", "a", "y"]
    with pytest.raises(TracediffError, match="left out by --include or --exclude"):
        trace.read("b")


def test_reading_what_a_trace_lacks_says_what_it_has(chain, tmp_path):
    trace = tracediff.dump(chain, {"x": X}, tmp_path / "t")
    with pytest.raises(TracediffError, match="nearest names are a"):
        trace.read("aa")
    with pytest.raises(TracediffError, match="holds 1 sample"):
        trace.read("a", 1)


def test_session_options_reach_the_runtime_and_the_manifest(cli, chain, tmp_path, monkeypatch):
    seen, plain = [], ort.InferenceSession

    def spy(model, settings, providers, **others):
        seen.append((settings.graph_optimization_level.name, providers))
        return plain(model, settings, providers, **others)

    monkeypatch.setattr(ort, "InferenceSession", spy)
    flags = ("--opt-level", "Basic", "--provider", "cpu", "--provider-option", "use_arena=0")
    assert cli("dump", chain, "-i", tmp_path / "x.npy", "-o", tmp_path / "t", *flags).status == 0
    assert seen[:2] == [("ORT_ENABLE_BASIC", [("CPUExecutionProvider", {"use_arena": "0"})])] * 2
    runtime = manifest_of(tmp_path / "t")["runtime"]
    assert (runtime["version"], runtime["opt_level"]) == (ort.__version__, "basic")
    assert runtime["provider_options"] == {"use_arena": "0"}


def test_a_run_that_tracing_changes_is_flagged_and_its_untouched_outputs_are_reported(tmp_path):
    """The runtime folds the Mul into the Conv. Exposing `a` keeps them apart, and then it overflows."""
    graph = "g (float[1,1,2] x) => (float[1,1,2] y) {{ a = {}(x, {}) y = {}(a, {}) }}"
    weights = {"big": np.float32([[[2.0**100]]]), "tiny": np.float32(2.0**-100)}
    exact = write_model(tmp_path / "exact.onnx", graph.format("Mul", "tiny", "Conv", "big"), **weights)
    fragile = write_model(tmp_path / "fragile.onnx", graph.format("Conv", "big", "Mul", "tiny"), **weights)
    samples = [{"x": np.float32([[[2.0**40, step]]])} for step in range(5)]
    trace = tracediff.dump(fragile, samples, tmp_path / "t")
    assert np.isinf(trace.read("y", 4)).any()
    assert [notice.code for notice in trace.info.warnings] == ["observer-effect"]
    assert all(sample["untouched_outputs"] for sample in manifest_of(tmp_path / "t")["samples"])
    for candidate in (fragile, trace):
        report = tracediff.compare(exact, candidate, samples)
        assert report.outputs[0].snr_db == 200
        assert "observer-effect" in [notice.code for notice in report.warnings]


def test_agreement_with_the_untouched_model_is_recorded(chain, tmp_path):
    tracediff.dump(chain, {"x": X}, tmp_path / "t")
    manifest = manifest_of(tmp_path / "t")
    assert (manifest["observer_snr_db"], manifest["warnings"]) == (200, [])


def test_a_trace_is_replaced_only_on_request(cli, chain, tmp_path):
    command = ("dump", chain, "-o", tmp_path / "t")
    assert cli(*command, "--random", 3).status == 0
    before = contents(tmp_path)
    result = cli(*command, "--random", 1)
    assert (result.status, "--force" in result.prose, contents(tmp_path)) == (2, True, before)
    assert cli(*command, "--random", 1, "--force").status == 0
    assert sorted(path.name for path in (tmp_path / "t").iterdir()) == ["manifest.json", "sample_0000"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["chain.onnx", "t", "x.npy"]


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_a_folder_that_is_no_trace_is_never_replaced(cli, chain, tmp_path, name):
    (tmp_path / "t").mkdir()
    (tmp_path / "t" / name).write_text('{"name": "a web app"}')
    for target in (tmp_path / "t", tmp_path / "t" / name):
        result = cli("dump", chain, "--random", 1, "-o", target, "--force")
        assert (result.status, "is not a trace" in result.prose) == (2, True)
    assert (tmp_path / "t" / name).read_text() == '{"name": "a web app"}'


def test_a_trace_that_holds_the_model_is_never_replaced(chain, tmp_path):
    tracediff.dump(chain, {"x": X}, tmp_path / "t")
    inner = Path(shutil.copy(chain, tmp_path / "t"))
    with pytest.raises(TracediffError, match="holds the model itself"):
        tracediff.dump(inner, {"x": X}, tmp_path / "t", force=True)
    assert inner.exists()


def test_a_bad_later_sample_leaves_the_earlier_trace_as_it_was(chain, tmp_path):
    tracediff.dump(chain, {"x": X}, tmp_path / "t")
    before = contents(tmp_path)
    with pytest.raises(TracediffError, match="Wrong shape"):
        tracediff.dump(chain, [{"x": X}, {"x": np.ones((2, 2), np.float32)}], tmp_path / "t", force=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("gone.onnx -i x.npy", ["gone.onnx", "does not exist"]),
        (". -i x.npy", ["is a folder"]),
        ("cut.onnx -i x.npy", ["not an ONNX model, or is truncated", "bytes"]),
        ("x.npy -i x.npy", ["not an ONNX model", "NUMPY"]),
        ("latin.onnx -i x.npy", ["is damaged", "not UTF-8"]),
        ("empty.onnx -i x.npy", ["0 bytes"]),
        ("odd.onnx -i x.npy", ["could not load", "Frobnicate"]),
        ("chain.onnx", ["-i", "--random"]),
        ("chain.onnx -i gone.npy", ["gone.npy does not exist"]),
        ("chain.onnx -i cut.npy", ["cut.npy", "claims 12 bytes"]),
        ("chain.onnx -i cut.onnx", ["Expected a .npy"]),
        ("chain.onnx -i image=x.npy", ["'x' (float32, 1x?)", "gives image"]),
        ("chain.onnx -i tall.npy", ["Wrong shape", "1x?", "3x1"]),
        ("chain.onnx -i whole.npy", ["Wrong dtype", "float32", "int64"]),
        ("chain.onnx -i x.npy --provider Abacus", ["Abacus", "CPUExecutionProvider"]),
        ("chain.onnx -i x.npy --opt-level most", ["most", "extended"]),
        ("chain.onnx -i x.npy --custom-ops gone.so", ["gone.so"]),
        ("chain.onnx -i x.npy --max-memory lots", ["lots", "2GB"]),
        ("chain.onnx -i x.npy --format hdf5", ["hdf5", "npy, bin"]),
        ("chain.onnx -i x.npy --include z*", ["z*", "x, a, b"]),
        ("chain.onnx -i x.npy -o x.npy/t", ["Cannot write", "x.npy"]),
    ],
)
def test_bad_input_says_what_was_expected_and_found(cli, chain, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    Path("cut.onnx").write_bytes(chain.read_bytes()[:50])
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-2])
    Path("latin.onnx").write_bytes(chain.read_bytes().replace(b"Neg", b"N\xe9g"))
    Path("empty.onnx").touch()
    write_model("odd.onnx", CHAIN.replace("Neg", "Frobnicate"))
    np.save("tall.npy", X.T)
    np.save("whole.npy", X.astype(np.int64))
    result = cli("dump", "-o", "t", *arguments.split())
    assert result.status == 2
    assert [word for word in words if word not in result.prose] == [], result.prose
    assert not Path("t").exists()


@pytest.mark.parametrize("name", ["float.onnx", "int8_broken.onnx"])
def test_a_dump_in_pieces_holds_the_same_bits(tmp_path, name):
    samples = feeds(CLASSIFIER, 2)
    for folder, limit in (("whole", None), ("pieces", 150_000)):
        tracediff.dump(CLASSIFIER / name, samples, tmp_path / folder, options=RunOptions(max_memory=limit))
    assert manifest_of(tmp_path / "pieces")["samples"] == manifest_of(tmp_path / "whole")["samples"]


def test_a_comparison_in_pieces_gives_the_same_report():
    sides = (CLASSIFIER / "float.onnx", CLASSIFIER / "int8_broken.onnx", feeds(CLASSIFIER, 2))
    whole, chunks = (tracediff.compare(*sides, options=RunOptions(max_memory=m)) for m in (None, 1_500_000))
    assert chunks.verdict == whole.verdict
    assert chunks.layers.to_csv(float_format="%.3f") == whole.layers.to_csv(float_format="%.3f")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_dump_in_pieces_never_holds_all_the_tensors(tmp_path):
    steps = " ".join(f"t{place + 1} = Neg(t{place})" for place in range(40))
    model = write_model(tmp_path / "m.onnx", f"g (float[N] t0) => (float[N] t40) {{ {steps} }}")
    code = """if True:
        import re, sys, numpy as np, tracediff
        def peak(): return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
        options = tracediff.RunOptions(max_memory=30_000_000)
        before = peak()
        tracediff.dump(sys.argv[1], {"t0": np.ones(1_000_000, np.float32)}, sys.argv[2], options=options)
        print(peak() - before)"""
    result = subprocess.run(
        [sys.executable, "-c", code, model, tmp_path / "t"], capture_output=True, check=True
    )
    shutil.rmtree(tmp_path / "t")
    assert int(result.stdout) < 41 * 4_000_000 * 0.75
