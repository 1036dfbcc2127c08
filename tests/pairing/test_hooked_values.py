"""A folder of a module's hooked values as the reference. None of this needs torch."""

import subprocess
import sys
import zipfile

import numpy as np
import pytest
from support import VENDOR_SAMPLES, naive_snr, needs_vendor_samples, plain_outputs, write_model

import tracediff

GRAPH = """net (float[4, 16] x) => (float[4, 1, 16] y) {
    ["/first/MatMul"] a = MatMul(x, w1)
    ["/act/Tanh"] b = Tanh(a)
    ["/norm/Div"] c = Div(b, peak)
    ["/head/MatMul"] d = MatMul(c, w2)
    ["/Unsqueeze"] y = Unsqueeze(d, axes)
}"""


@pytest.fixture
def case(tmp_path, random):
    """Gives the hooked values, by numpy, and an export that is wrong by a factor in `norm`."""

    def make(factor):
        x, w1, w2 = (random.normal(size=(rows, 16)).astype(np.float32) / 2 for rows in (4, 16, 16))
        act = np.tanh(x @ w1)
        hooked = {"x": x, "first": x @ w1, "act": act, "norm": act / act.max(), "head": act / act.max() @ w2}
        (tmp_path / "hooks").mkdir()
        for name, values in hooked.items():
            np.save(tmp_path / f"hooks/{name}.npy", values)
        return hooked, write_model(
            tmp_path / "net.onnx", GRAPH, w1=w1, w2=w2, axes=[1], peak=act.max() * factor
        )

    return make


def test_a_sound_export_is_ok(case, cli, tmp_path):
    result = cli("compare", tmp_path / "hooks", case(1)[1], "--fail-unless-ok")
    assert (result.status, result.err) == (0, "")


def test_the_module_with_the_wrong_number_is_named(case, tmp_path):
    hooked, model = case(4)
    report = tracediff.compare(tmp_path / "hooks", model)
    assert (report.verdict.status, report.verdict.culprits, report.rows[0].module) == (
        "localized",
        ["c"],
        "norm",
    )
    assert "0.25 times the module's" in report.rows[0].evidence
    assert report.verdict.answers["confidence"][0].startswith("Checked by a run")
    (got,) = plain_outputs(model, [{"x": hooked["x"]}])
    assert report.to_dict()["outputs"][0]["snr_db"] == pytest.approx(
        naive_snr(hooked["head"].ravel(), got), abs=0.01
    )


def test_a_proof_that_cannot_run_gives_its_reason(case, tmp_path):
    report = tracediff.compare(tmp_path / "hooks", case(np.float32(np.nan))[1])
    assert (report.verdict.status, report.verdict.culprits) == ("localized", ["c"])
    assert report.verdict.answers["confidence"][0].startswith("No run was possible. ")


def test_the_bundle_does_not_pass_off_the_export_as_the_float_layer(case, cli, tmp_path):
    assert cli("compare", tmp_path / "hooks", case(4)[1], "--bundle", tmp_path / "ticket.zip").status == 0
    with zipfile.ZipFile(tmp_path / "ticket.zip") as bundle:
        assert b"No reproducer" in bundle.read("README.md")


def test_another_input_is_not_blamed_on_the_first_module(case, tmp_path):
    hooked, model = case(1)
    (tmp_path / "hooks/x.npy").unlink()
    report = tracediff.compare(tmp_path / "hooks", model, {"x": hooked["x"] * 2})
    assert report.verdict.status in ("input", "inconclusive")


def test_torch_is_not_imported(case, tmp_path):
    code = "import sys, tracediff; tracediff.compare(*sys.argv[1:]); sys.exit('torch' in sys.modules)"
    assert not subprocess.run([sys.executable, "-c", code, tmp_path / "hooks", case(1)[1]]).returncode


@needs_vendor_samples
def test_real_hooks_name_the_module_whose_number_was_frozen():
    folder = VENDOR_SAMPLES / "toolchains/pytorch"
    report = tracediff.compare(folder / "hooks", folder / "bad.onnx")
    assert (report.verdict.culprits, report.rows[0].module) == (["/norm/Div_output_0"], "norm")
