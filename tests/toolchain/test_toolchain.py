"""`--toolchain` with the onnxruntime adapter, and with variants of it that fail as real toolchains do."""

import ast
import io
import json
import shlex
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from mock_toolchains import run_in_process, write_adapter
from support import CLASSIFIER, ROOT, feeds, naive_snr, plain_outputs, warning_codes, write_model

import tracediff
from scripts.benchmarks.helpers.toolchains import build_apart, widen_channel
from tracediff.cli.commands import ADAPTERS
from tracediff.diagnosis.toolchain.cuts import shrink_cut

GRAPH = """g (float[N,16] x) => (float[N,16] y) {
    a = MatMul(x, w0) b = Relu(a) c = MatMul(b, w1) wide = MatMul(c, w2) d = MatMul(wide, w3)
    [gate] e = Tanh(d) f = MatMul(e, w4) g = MatMul(f, w5) y = MatMul(g, w6)
}"""
RANDOM = np.random.default_rng(0)
SAMPLES = [{"x": RANDOM.uniform(-1, 1, (8, 16)).astype(np.float32)} for _ in range(16)]
IGNORES_LIST = 'keep["nodes"] = []'
WRONG_TANH = "for node in model.graph.node: node.op_type = node.op_type.replace('Tanh', 'Sigmoid')"
CRASHES = "if any(node.op_type == 'Tanh' for node in model.graph.node): sys.exit(134)"


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    weights = {f"w{n}": np.float32(np.linalg.qr(random.normal(size=(16, 16)))[0]) for n in range(7)}
    write_model("sound.onnx", GRAPH, 17, **weights)
    weights["w2"][:, 0] *= 100
    weights["w3"][0] /= 100
    write_model("wide.onnx", GRAPH, 17, **weights)
    np.save("x.npy", np.stack([feed["x"] for feed in SAMPLES]))


@pytest.fixture
def builds(monkeypatch):
    return run_in_process(monkeypatch)


def compare(model="wide.onnx", step="", **options):
    return tracediff.compare(
        model, inputs=SAMPLES, toolchain=write_adapter(step=step), judge="y=values", **options
    )


def test_the_figures_are_those_of_separate_builds(builds):
    report = compare(calibration=SAMPLES[:12])
    remedy, exact = report.remedies[0], plain_outputs("wide.onnx", SAMPLES)[0]
    assert (report.verdict.status, report.verdict.culprits) == ("localized", ["wide", "d"])
    assert (remedy.verified, remedy.nodes[:2]) == (True, ["wide/MatMul", "d/MatMul"])
    named = onnx.load("wide.onnx")
    for node in named.graph.node:
        node.name = f"{node.output[0]}/{node.op_type}"
    onnx.save(named, "named.onnx")
    for nodes, printed in ([], report.verdict.snr_db), (remedy.nodes, remedy.snr_db):
        built = build_apart(write_adapter(), "named.onnx", SAMPLES[:12], SAMPLES, nodes)["y"]
        worst_row = min(map(naive_snr, exact.reshape(-1, 16), built.reshape(-1, 16)))
        assert printed == pytest.approx(min(naive_snr(exact, built.ravel()), worst_row + 15), abs=0.01)
    assert report.run["candidate"]["runtime"]["builds"] == len(builds) < 15


@pytest.mark.parametrize("diagnose", [None, 3])
def test_the_verdicts_figure_is_never_the_exposed_builds(builds, diagnose):
    plain = compare("sound.onnx")
    report = compare("sound.onnx", f"if len(model.graph.output) > 1:\n    {WRONG_TANH}", diagnose=diagnose)
    assert (report.verdict.snr_db, report.run["traced_samples"]) == (plain.verdict.snr_db, diagnose or 16)
    assert "observer-effect" in warning_codes(report) - warning_codes(plain)


@pytest.mark.parametrize("step", [IGNORES_LIST, "open('kept.json', 'w').write('{}')"])
def test_cuts_stand_in_for_a_list_that_has_no_effect(builds, step):
    report = compare(step=step)
    assert (report.verdict.culprits, "list-ignored" in warning_codes(report)) == (["wide", "d"], True)
    assert report.remedies[0].verified
    assert report.remedies[0].snr_db > report.verdict.snr_db + 10


@pytest.mark.parametrize("repeats", [1, 100])
def test_the_advice_gives_the_list_in_the_toolchains_own_names(builds, repeats):
    step = f"json.dump(keep | {{'setting': ' '.join(keep['tensors'] * {repeats}).upper()}}, open('kept.json', 'w'))"
    report = compare(step=step)
    setting, advice = (
        " ".join(report.remedies[0].tensors * repeats).upper(),
        report.verdict.answers["advice"][-1],
    )
    named = [path for path in Path("tracediff-builds").glob("*.json") if str(path) in advice]
    assert setting in advice or [json.loads(path.read_bytes())["setting"] for path in named] == [setting]


def test_one_list_without_effect_does_not_rule_out_the_others(builds):
    report = compare(step="if len(keep['nodes']) < 3: keep['nodes'] = []")
    assert (report.run["candidate"]["runtime"]["takes_lists"], report.remedies[0].verified) == (True, True)
    assert len(report.remedies[0].nodes) >= 3


def test_cuts_prove_a_fault_that_more_bits_do_not_mend(builds):
    report = compare("sound.onnx", WRONG_TANH)
    assert (report.verdict.status, report.verdict.culprits, report.remedies[0].nodes) == (
        "localized",
        ["e"],
        ["gate"],
    )
    assert (report.remedies[0].verified, report.remedies[0].snr_db > 25) == (True, True)


def test_cuts_find_the_layer_where_the_exposed_build_fails(builds):
    report = compare("sound.onnx", f"{WRONG_TANH}\nif len(model.graph.output) > 1: sys.exit(1)")
    assert "not-exposed" in warning_codes(report)
    assert [node.name for node in onnx.load_from_string(report.data.cut["model.onnx"]).graph.node] == ["gate"]


def test_a_toolchain_that_limits_its_outputs_gets_fewer(builds, monkeypatch):
    monkeypatch.setattr("tracediff.backends.toolchain.trace._FEW_OUTPUTS", 4)
    report = compare(step="if len(model.graph.output) > 5: sys.exit(1)")
    assert ("not-exposed" in warning_codes(report), report.remedies[0].verified) == (True, True)
    assert {"wide/MatMul", "d/MatMul"} <= set(report.remedies[0].nodes)


def test_calibration_samples_that_are_unlike_the_inputs_are_named(builds):
    report = compare("sound.onnx", calibration=[{"x": feed["x"] / 10} for feed in SAMPLES])
    (remedy,) = report.remedies
    assert (report.data.verdict_rule, remedy.nodes, len(builds)) == ("wrong_calibration", [], 4)
    assert remedy.snr_db == pytest.approx(compare("sound.onnx").verdict.snr_db)


def test_the_steps_of_a_norm_a_swish_and_an_attention_are_not_exposed(builds):
    graph = """g (float[8,16] x) => (float[8,16] y) {
        m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) p = Mul(d, d) v = ReduceMean<axes=[-1]>(p) s = Sqrt(v) n = Div(d, s)
        q0 = MatMul(n, w) q = Add(q0, b) t = Transpose(n) a = MatMul(q, t) e = Softmax(a) c = MatMul(e, n)
        o = MatMul(c, w) r = Add(o, x) f = MatMul(r, w) g = Sigmoid(f) h = Mul(f, g) y = MatMul(h, w)
    }"""
    model = write_model("block.onnx", graph, 17, w=np.eye(16, dtype="f"), b=np.ones(16, "f"))
    assert compare(model, fast=True).run["graph_order"] == [*"xnqcorhy"]


def test_a_fault_is_found_where_no_label_changes_yet(builds):
    model = widen_channel(CLASSIFIER / "float.onnx", Path("classifier.onnx"))
    report = tracediff.compare(model, inputs=feeds(CLASSIFIER, 32), toolchain=write_adapter(), max_builds=5)
    assert (report.verdict.status, report.remedies[0].snr_db > 35) == ("localized", True)


def test_a_rerun_builds_only_its_two_checks_until_the_adapter_or_the_data_change(builds):
    first, count = compare(), len(builds)
    assert (compare().remedies, len(builds)) == (first.remedies, count + 2)
    compare(step="# edited", max_builds=2)
    compare(calibration=SAMPLES[:3], max_builds=2)
    assert len(builds) == count + 6


@pytest.mark.parametrize(("change", "reused"), [("SETTINGS['per_channel'] = False", 0), (IGNORES_LIST, 1)])
def test_no_build_of_an_earlier_sdk_is_reused(builds, change, reused):
    """The second change spares the exposed build, which has no list."""
    step = f"exec(open({str(Path('sdk').absolute())!r}).read())"
    Path("sdk").write_text("")
    compare(step=step, max_builds=4)
    Path("sdk").write_text(change)
    compare(step=step, max_builds=4)
    assert len(builds) == 8 - reused


def test_builds_by_two_versions_of_an_adapter_are_not_compared(builds):
    step = f"if len(model.graph.output) > 1: print(file=open({str(Path('adapter.py').absolute())!r}, 'a'))"
    assert not any(remedy.verified for remedy in compare(step=step).remedies)
    assert len(builds) == 3


def test_the_budget_holds_and_a_prediction_is_called_one(builds):
    report = compare(max_builds=2)
    assert (len(builds), "max-builds" in warning_codes(report)) == (2, True)
    assert [remedy.verified for remedy in report.remedies if remedy.snr_db] == [False]


def test_no_prediction_is_advised_once_lists_were_built_in_vain(builds):
    report = compare(step="if keep['nodes']: keep['nodes'] = ['a/MatMul']", max_builds=4)
    assert (len(builds), [remedy.action for remedy in report.remedies if remedy.snr_db]) == (4, [])


def test_two_builds_that_differ_are_reported(builds):
    step = "if len(os.listdir('..')) > 3: SETTINGS['per_channel'] = False"
    assert "toolchain-noise" in warning_codes(compare("sound.onnx", step))


def test_a_failed_trial_is_no_result_and_is_tried_again(builds):
    Path("down").touch()
    step = f"if keep['nodes'] and os.path.exists({str(Path('down').absolute())!r}): sys.exit(255)"
    assert not any(remedy.verified for remedy in compare(step=step).remedies)
    Path("down").unlink()
    assert compare(step=step).remedies[0].verified


def test_a_metric_decides_on_a_toolchain_too(builds):
    def closeness(outputs, expected):
        return 1 - float(np.abs(outputs["y"] - expected["y"]).mean())

    assert compare(metric=closeness, max_drop=0.5).verdict.status == "ok"
    assert compare(metric=closeness, max_drop=0.01).verdict.status == "localized"


def test_two_toolchains_leave_the_smallest_cut_that_differs(cli, builds):
    old, new = shlex.join(write_adapter("old.py")), shlex.join(write_adapter("new.py", WRONG_TANH))
    flags = ["-i", "x.npy", "--json", "r.json", "--bundle", "b.zip", f"--reference-toolchain={old}"]
    assert cli("compare", "sound.onnx", "--toolchain", new, *flags).status == 0
    report = json.loads(Path("r.json").read_bytes())
    assert (report["verdict"]["status"], report["verdict"]["culprits"]) == ("localized", ["e"])
    assert "old.py" not in str(report) and "new.py" not in str(report)
    with zipfile.ZipFile("b.zip") as bundle:
        cut = onnx.load_from_string(bundle.read("reproducer/model.onnx"))
        fed, expected = (
            np.load(io.BytesIO(bundle.read(f"reproducer/{f}.npz"))) for f in ("inputs", "expected")
        )
    assert [node.name for node in cut.graph.node] == ["gate"]
    assert naive_snr(np.tanh(fed["d"]), expected["e"]) > 30
    # A fault that both have is no difference.
    assert compare(reference_toolchain=write_adapter("old.py")).verdict.status == "ok"


def test_a_crash_is_cut_down_and_bundled(cli, builds):
    command = shlex.join(write_adapter(step=CRASHES))
    result = cli("compare", "sound.onnx", "--toolchain", command, "-i", "x.npy", "--bundle", "b.zip")
    assert (result.status, "gate (Tanh)" in result.prose) == (2, True)
    with zipfile.ZipFile("b.zip") as bundle:
        onnx.checker.check_model(cut := onnx.load_from_string(bundle.read("reproducer/model.onnx")))
        log = bundle.read("reproducer/log.txt").decode()
    assert [node.name for node in cut.graph.node] == ["gate"]
    assert ("compiler.cpp" in log, str(Path.home()) in log) == (True, False)


def test_nodes_that_only_lie_between_the_causes_of_a_crash_are_bypassed(builds):
    step = (
        "if {'Relu', 'Tanh'} <= {node.op_type for node in model.graph.node} and len(model.graph.input) == 1:"
    )
    with pytest.raises(tracediff.TracediffError) as crash:
        compare(step=f"{step} sys.exit(134)")
    onnx.checker.check_model(cut := onnx.load_from_string(crash.value.cut.files["model.onnx"]))
    assert [(node.op_type, *node.input) for node in cut.graph.node] == [("Relu", "a"), ("Tanh", "b")]


@pytest.mark.parametrize("needed", [{0}, {19}, {7, 8}, {3, 9}, {0, 19}])
def test_a_cut_keeps_only_what_the_failure_needs(needed):
    cut = shrink_cut(tuple(range(20)), needed.issubset)
    assert set(cut) == (needed if max(needed) - min(needed) < 8 else set(range(20)))


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("sys.exit(1)", "check the command"),
        ("sys.exit(0)", "outputs.npz is missing"),
        ("np.savez('outputs.npz', z=np.ones(1)); sys.exit(0)", "lacks y"),
        ("np.savez('outputs.npz', y=np.ones((16, 16, 8))); sys.exit(0)", "16x8x16 is due"),
        ("np.savez('outputs.npz', y=np.ones((16, 8, 16), 'int8')); sys.exit(0)", "real values"),
        ("np.savez('outputs.npz', y=np.full((16, 8, 16), None)); sys.exit(0)", "gave no result"),
        ("open('kept.json', 'w').write('[]')", "kept.json is not"),
    ],
)
def test_a_command_that_gives_no_result_is_an_error(builds, ending, words):
    with pytest.raises(tracediff.TracediffError, match=words):
        compare(step=ending)
    assert len(builds) <= 4


@pytest.mark.parametrize(
    "arguments",
    [
        "compare wide.onnx",
        "compare wide.onnx sound.onnx --toolchain python",
        "compare wide.onnx sound.onnx --max-builds 3",
        "compare wide.onnx --toolchain python --max-builds 1",
        "compare wide.onnx --toolchain python --build-timeout 0",
        "compare wide.onnx --toolchain python --runtime openvino",
        "compare wide.onnx --toolchain python --evaluate 'python {model}'",
        "compare wide.onnx --toolchain 'python a.py | tee log'",
        "compare wide.onnx --toolchain python --state y=x",
        "compare absent.onnx --toolchain python",
        "compare x.npy --toolchain python",
        "fix wide.onnx --toolchain python -o fixed.onnx",
        "fix wide.onnx -o keep.json",
    ],
)
def test_bad_options_are_refused_before_a_build(cli, builds, arguments):
    assert (cli(*shlex.split(arguments), "-i", "x.npy").status, builds) == (2, [])


def test_samples_of_two_shapes_are_refused(builds):
    with pytest.raises(tracediff.TracediffError, match="one shape"):
        compare(calibration=[{"x": SAMPLES[0]["x"][:3]}])


def test_fix_writes_the_shortest_list_that_meets_the_target(cli, builds):
    flags = [
        "--toolchain",
        shlex.join(write_adapter()),
        "-i",
        "x.npy",
        "--calibration",
        "x.npy",
        "-o",
        "keep.json",
    ]
    assert cli("fix", "wide.onnx", *flags, "--target-snr", "25", "--json", "r.json").status == 0
    result, kept = (json.loads(Path(name).read_bytes()) for name in ("r.json", "keep.json"))
    assert (kept["tensors"], result["is_confirmed"]) == (["wide", "d"], True)
    built = build_apart(write_adapter(), "keep.prepared.onnx", SAMPLES, SAMPLES[1::2], kept["nodes"])["y"]
    exact = plain_outputs("wide.onnx", SAMPLES[1::2])[0]
    assert result["after"]["snr_db"] == pytest.approx(naive_snr(exact, built.ravel()), abs=0.01)
    assert cli("fix", "wide.onnx", *flags, "--target-snr", "60", "--max-float", "30").status == 1
    assert len(json.loads(Path("keep.json").read_bytes())["nodes"]) == 2
    met = tracediff.fix(
        "sound.onnx", inputs=SAMPLES, output="keep.json", toolchain=write_adapter(), target_snr=20
    )
    assert (met.keep, met.missed_target) == ({"tensors": [], "nodes": []}, False)


def wait_until(is_done):
    for _ in range(1200):
        if is_done():
            return
        time.sleep(0.05)
    pytest.fail("It never happened.")


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.skipif(sys.platform == "win32", reason="it has no process groups")
def test_a_hang_ends_with_all_that_the_command_started():
    Path("hang; $(x).sh").write_text(
        'echo "$1" >> jobs\n(sleep 600 & echo $! >> pids)\necho waiting\nsleep 600\n'
    )
    with pytest.raises(tracediff.TracediffError, match="stopped after") as hang:
        command = ["sh", "hang; $(x).sh", "--job={job}"]
        tracediff.compare("sound.onnx", inputs=SAMPLES, toolchain=command, build_timeout=0.5, max_builds=2)
    assert hang.value.__notes__ == ["waiting"]
    assert Path("jobs").read_text().startswith(f"--job={Path.cwd()}")
    wait_until(lambda: all(has_ended(int(pid)) for pid in Path("pids").read_text().split()))


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signals")
@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_a_run_that_is_killed_resumes(cli, monkeypatch, stop):
    mark = Path("pid").absolute()
    step = f"if keep['nodes'] and not os.path.exists('{mark}'):\n"
    step += f"    import time; print(os.getpid(), file=open('{mark}', 'w'), flush=True); time.sleep(600)"
    arguments = ["compare", "wide.onnx", "-i", "x.npy", "--toolchain", shlex.join(write_adapter(step=step))]
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with subprocess.Popen([sys.executable, "-m", "tracediff", *arguments, "--max-builds", "3"]) as first:
        wait_until(lambda: mark.exists() and mark.read_text())
        getattr(first, stop)()
    if stop == "kill":  # which gives tracediff no chance to end the build
        psutil.Process(int(mark.read_text())).kill()
    wait_until(lambda: has_ended(int(mark.read_text())))
    builds = run_in_process(monkeypatch)
    assert (cli(*arguments, "--max-builds", "3").status, len(builds)) == (0, 2)
    assert not any(path.is_dir() for path in Path("tracediff-builds").iterdir())


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_is_a_script_for_an_old_python(cli, name):
    text = cli("adapter", name).out
    nodes = list(ast.walk(ast.parse(text, feature_version=(3, 8))))
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    vendors = {"onnxruntime", "rknn", "esp_ppq", "torch", "quark", "ktc", "kneronnxopt"}
    assert {module.split(".")[0] for module in imported} <= {
        *sys.stdlib_module_names,
        "numpy",
        "onnx",
        *vendors,
    }
    assert ("NOT RUN" in text) == (name in ("tidl", "kneron"))
