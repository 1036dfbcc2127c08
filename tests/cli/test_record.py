"""`record` saves what a user's own program feeds to onnxruntime."""

import ast
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import CLASSIFIER, ROOT, write_model

from tracediff.data.recording import hook

START = """
import os, sys, numpy as np, onnxruntime as ort
def step(number): return np.full((1, 2), number, np.float32)
session = ort.InferenceSession("m.onnx")
"""
RECORD = [sys.executable, "-m", "tracediff", "record", "-o", "out"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    write_model("m.onnx", "g (float[1,N] file) => (float[1,N] y) { y = Neg(file) }")


def record(program, *flags):
    Path("app.py").write_text(START + program)
    command = [*RECORD, *flags, "--", sys.executable, "app.py", "-o", "own"]
    return subprocess.run(command, input="typed", capture_output=True, text=True)


def saved(stem="m"):
    return [np.load(path)["file"][0, 0] for path in sorted(Path("out", stem).iterdir())]


def test_every_way_to_run_is_saved_in_order_and_the_program_stays_itself(cli, monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MARK = 'mine'")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(["site", str(ROOT)]))
    result = record("""
import sitecustomize
value = lambda number: ort.OrtValue.ortvalue_from_numpy(step(number))
session.run(None, {"file": step(0)})
session.run(output_names=None, input_feed={"file": [[1, 1]]})
session.run_with_ort_values(["y"], input_dict_ort_values={"file": value(2)})
try:
    session.run(None, {"file": np.zeros(3, np.float32)})
except Exception:
    pass
binding, buffer = session.io_binding(), step(3)
binding.bind_output("y")
binding.bind_cpu_input("file", buffer)
session.run_with_iobinding(binding)
buffer += 1
session.run_with_iobinding(iobinding=binding)
binding.bind_ortvalue_input(name="file", ortvalue=value(5))
session.run_with_iobinding(binding)
buffer += 2
binding.bind_input("file", "cpu", 0, np.float32, shape=[1, 2], buffer_ptr=buffer.ctypes.data)
session.run_with_iobinding(binding)
for number in range(7, 12):
    last = session.run(None, {"file": step(number)})
print(sitecustomize.MARK, input(), sys.argv[1:], last[0][0, 0])
print("complaint", file=sys.stderr)
sys.exit(7)
""")
    assert (result.returncode, result.stdout) == (7, "mine typed ['-o', 'own'] -11.0\n")
    assert (saved(), os.listdir("out")) == (list(range(12)), ["m"])  # noqa: PTH208
    first, _, advice = result.stderr.splitlines()
    assert first == "complaint"
    words = shlex.split(advice.replace("QUANTIZED", "m").replace("\\", "/"))[2:]
    assert cli(*words, "--fast", "--fail-unless-ok").status == 0


def test_models_from_bytes_or_with_one_stem_are_kept_apart():
    Path("other").mkdir()
    write_model("other/M.onnx", "g (float[1,N] file) => (float[1,N] y) { y = Abs(file) }")
    result = record(f"""
import pathlib
content = open("m.onnx", "rb").read()
models = ["m.onnx", pathlib.Path("other/M.onnx"), content, "other/../m.onnx", content]
sessions = [ort.InferenceSession(model) for model in models]
os.chdir("other")
for number, own in enumerate(sessions):
    own.run(None, {{"file": step(number)}})
quantized = ort.InferenceSession({str(CLASSIFIER / "int8.onnx")!r})
quantized.run(None, {{"image": np.zeros([1, *quantized.get_inputs()[0].shape[1:]], np.float32)}})
""")
    assert [saved(stem) for stem in ("m", "M-2", "from-bytes")] == [[0, 3], [1], [2, 4]]
    assert Path("out/from-bytes.onnx").read_bytes() == Path("m.onnx").read_bytes()
    assert "compare FLOAT.onnx" in result.stderr.splitlines()[-1]


def test_threads_and_child_processes_lose_no_step():
    record("""
import multiprocessing, threading
def work(start):
    for number in range(start, start + 20):
        session.run(None, {"file": step(number)})
if __name__ == "__main__":
    workers = [multiprocessing.get_context("spawn").Process(target=work, args=[0])]
    workers += [threading.Thread(target=work, args=[start]) for start in (20, 40)]
    [worker.start() for worker in workers], [worker.join() for worker in workers]
""")
    assert sorted(saved(), key=lambda number: number // 20) == list(range(60))


def test_saving_stops_at_the_limit_and_leaves_no_gap():
    program = """
for number, size in enumerate([10_000, 10_000, 10_000, 2]):
    session.run(None, {"file": np.full((1, size), number, np.float32)})
print("done")
"""
    result = record(program, "--limit", "100KB")
    assert (saved(), result.stdout, result.returncode) == ([0, 1], "done\n", 0)
    assert "(record-limit)" in result.stderr


def test_what_cannot_be_saved_is_named_and_the_program_goes_on():
    write_model("m.onnx", "g (seq(float[1,2]) parts) => (int64 y) { y = SequenceLength(parts) }")
    result = record("print(session.run(None, {'parts': [step(0)]})[0])")
    assert (result.stdout, result.returncode) == ("1\n", 0)
    assert "(not-recorded)" in result.stderr and "parts" in result.stderr


@pytest.mark.skipif(os.name == "nt", reason="needs process groups")
@pytest.mark.parametrize(("send", "number", "status"), [("killpg", "SIGINT", 5), ("kill", "SIGTERM", 143)])
def test_a_signal_is_the_programs_to_handle_and_the_steps_are_kept(send, number, status):
    program = """
session.run(None, {"file": step(1)})
try:
    print(flush=True)
    input()
except KeyboardInterrupt:
    session.run(None, {"file": step(2)})
    sys.exit(5)
"""
    with subprocess.Popen(
        [*RECORD, sys.executable, "-c", START + program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        getattr(os, send)(process.pid, getattr(signal, number))
        assert process.wait() == status
    assert saved() == ([1, 2] if number == "SIGINT" else [1])


def test_bad_arguments_are_refused_before_the_program_runs(cli):
    assert cli("record", "-o", "out", "--", "no-such-program").status == 2
    silent = cli("record", "-o", "out", "--", sys.executable, "-c", "pass")
    assert (silent.status, "(not-recorded)" in silent.err) == (0, True)
    Path("out/mine.txt").touch()
    assert cli("record", "-o", "out", "--", sys.executable, "-c", "open('ran', 'w')").status == 2
    assert (Path("ran").exists(), Path("out/mine.txt").exists()) == (False, True)


def test_the_hook_needs_neither_tracediff_nor_a_new_python():
    tree = ast.parse(Path(hook.__file__).read_bytes(), feature_version=(3, 6))
    imports = [ast.unparse(node) for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports and not any("tracediff" in line for line in imports)
