"""Odd but valid models, each through dump, compare and expose.

Every graph has the weight `k`, and the tensor `hit` is the first to depend on it. Changing `k` plants a fault.
"""

import json
import random
from dataclasses import dataclass, field, replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic
from support import plain_outputs, write_model

import tracediff
from scripts.benchmarks.onnx_node_tests import NO_NUMBERS, SAME, UNSUPPORTED, all_cases, outcome
from tracediff.backends.ort import OrtTrace
from tracediff.backends.session import ort
from tracediff.data.inputs.finding import find_inputs
from tracediff.graph.model import load_model

X = np.random.default_rng(0).uniform(0.5, 2, (2, 8)).astype(np.float32)
HEAD = "g (float[2,8] x) => (float[2,8] y)"
ODD_NAMES = [
    "../../up",
    "/a/b:0",
    "_a_b_0",
    "a*[b]?",
    "層/слой 🙂",
    "n" * 400,
    "n" * 401,
    "CON",
    "con",
    "nul.txt",
]
ODD_NAMES += ["..", ".", " ", "manifest.json", "C:\\a", "line\nbreak", "[red]<b>", "=1+1"]


@dataclass
class Case:
    graph: str
    expected: dict = field(default_factory=dict)  # tensors that the trace must hold
    feed: dict = field(default_factory=lambda: {"x": X})
    opset: int = 21
    edit: object = None  # changes the parsed model
    k_type: type = np.float32


def through(kind, expected, opset=21):
    """The middle tensor `t` has the type `kind`."""
    code = TensorProto.DataType.Value(kind)
    body = f"hit = Mul(x, k) t = Cast<to={code}>(hit) back = Cast<to=1>(t) y = Add(back, hit)"
    return Case(f"{HEAD} {{ {body} }}", {"t": expected}, opset=opset)


def with_odd_names(model):
    graph = model.graph
    last = graph.node.pop()
    for before, name in zip(["hit", *ODD_NAMES], ODD_NAMES, strict=False):
        graph.node.append(helper.make_node("Neg", [before], [name], name))
    graph.node.append(helper.make_node("Neg", ODD_NAMES[-1:], last.output))


def unsorted(model):
    model.graph.node.reverse()


def with_stale_shapes(model):
    model.graph.value_info.append(helper.make_tensor_value_info("hit", TensorProto.FLOAT, [7, 7]))
    model.graph.value_info.append(helper.make_tensor_value_info("gone", TensorProto.INT8, [1]))


def as_ir_version_3(model):
    model.ir_version = 3
    model.graph.input.append(helper.make_tensor_value_info("k", TensorProto.FLOAT, [8]))


def with_constant_nodes(model):
    model.graph.node.insert(0, helper.make_node("Constant", [], ["k"], value=model.graph.initializer.pop()))


def with_sparse_weights(model):
    values, places = model.graph.initializer.pop(), numpy_helper.from_array(np.arange(8))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [8]))


def newest_opset():
    for opset in range(onnx.defs.onnx_opset_version(), 20, -1):
        try:
            ort.InferenceSession(parsed(Case(PLAIN, opset=opset), 1).SerializeToString())
        except Exception:
            continue
        return opset
    raise AssertionError("onnxruntime runs no recent opset")


def parsed(case, k):
    opsets = f'["" : {case.opset}, "com.microsoft" : 1, "ai.onnx.ml" : 3, "local" : 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {opsets}>\n{case.graph}")
    model.graph.initializer.append(numpy_helper.from_array(np.full(8, k, case.k_type), "k"))
    if case.edit:
        case.edit(model)
    return model


PLAIN = f"{HEAD} {{ a = Neg(x) hit = Mul(a, k) y = Exp(hit) }}"
WHOLE = {"x": np.rint(X * 3)}
CASES = {
    "odd names": Case(
        f"{HEAD} {{ hit = Mul(x, k) y = Neg(hit) }}",
        {name: X * (-1) ** (place + 1) for place, name in enumerate(ODD_NAMES)},
        edit=with_odd_names,
    ),
    "unsorted unnamed nodes": Case(PLAIN, {"a": -X}, edit=unsorted),
    "stale value_info": Case(PLAIN, {"hit": -X}, edit=with_stale_shapes),
    "IR version 3, opset 7": Case(PLAIN, {"hit": -X}, opset=7, edit=as_ir_version_3),
    "newest opset": Case(PLAIN, {"hit": -X}, opset=newest_opset()),
    "Constant nodes": Case(PLAIN, {"hit": -X}, edit=with_constant_nodes),
    "sparse weights": Case(PLAIN, {"hit": -X}, edit=with_sparse_weights),
    "If": Case(
        f"""{HEAD} {{ a = Neg(x) top = ReduceMax<keepdims=0>(x) low = ReduceMin<keepdims=0>(x) c = Less(low, top)
        hit = If(c) <then_branch = t () => (float[2,8] inner) {{ inner = Mul(a, k) }},
                     else_branch = e () => (float[2,8] other) {{ other = Abs(x) }}>
        y = Exp(hit) }}""",
        {"hit": -X, "c": np.array(True)},
    ),
    "Loop": Case(
        f"""{HEAD} {{ a = Neg(x) n = Constant<value_int=3>()
        hit = Loop(n, , x) <body = b (int64 i, bool go, float[2,8] sum) => (bool again, float[2,8] inner) {{
            again = Identity(go) step = Mul(a, k) inner = Add(sum, step) }}>
        y = Exp(hit) }}""",
        {"hit": -2 * X},
    ),
    "Scan": Case(
        f"""{HEAD} {{ top = ReduceMax<keepdims=0>(x)
        hit = Scan(x) <num_scan_inputs=1, body = b (float[8] row) => (float[8] inner) {{
            part = Div(row, top) inner = Mul(part, k) }}>
        y = Exp(hit) }}""",
        {"hit": X / X.max()},
    ),
    "local function": Case(
        f"""{HEAD} {{ hit = local.Scaled(x, k) y = Exp(hit) }}
        <domain: "local", opset_import: ["" : 21]> Scaled (p, q) => (r) {{ n = Neg(p) r = Mul(n, q) }}""",
        {"hit": -X},
    ),
    "contrib operator": Case(
        f"{HEAD} {{ hit = Mul(x, k) g = com.microsoft.QuickGelu<alpha=1.0>(hit) y = Neg(g) }}",
        {"g": X / (1 + np.exp(-X))},
    ),
    "empty optional output": Case(
        f'{HEAD} {{ hit, "", spread = LayerNormalization<epsilon=0.0>(x, k) y = Mul(hit, spread) }}',
        {"spread": 1 / X.std(1, keepdims=True)},
    ),
    "dead branch, unused input": Case(
        "g (float[2,8] x, int64[1] idle) => (float[2,8] y) { dead = Neg(x) hit = Mul(x, k) y = Exp(hit) }",
        {"dead": -X, "idle": np.array([5])},
        {"x": X, "idle": np.array([5])},
    ),
    "input as output": Case(PLAIN.replace("y)", "y, float[2,8] x)"), {"x": X}),
    "weight as output": Case(PLAIN.replace("y)", "y, float[8] k)"), {"k": np.ones(8, np.float32)}),
    "bool": through("BOOL", X > 0),
    "int64": through("INT64", X.astype(np.int64)),
    "uint16": through("UINT16", X.astype(np.uint16)),
    "float16": through("FLOAT16", X.astype(np.float16)),
    "float64": through("DOUBLE", X.astype(np.float64)),
    "bfloat16": Case(through("BFLOAT16", None).graph, {"t": WHOLE["x"]}, WHOLE),
    "float8": Case(through("FLOAT8E4M3FN", None).graph, {"t": WHOLE["x"]}, WHOLE),
    "int4": Case(through("INT4", None).graph, {"t": np.int8(X)}, {"x": np.floor(X)}),
    "float16 throughout": Case(
        PLAIN.replace("float", "float16"), {"a": -np.float16(X)}, {"x": np.float16(X)}, k_type=np.float16
    ),
    "float64 throughout": Case(
        PLAIN.replace("float", "double"), {"a": -np.float64(X)}, {"x": np.float64(X)}, k_type=np.float64
    ),
    "integers throughout": Case(
        PLAIN.replace("float", "int32").replace("Exp", "Abs"),
        {"a": -np.int32(X * 9)},
        {"x": np.int32(X * 9)},
        k_type=np.int32,
    ),
    "string": Case(
        """g (float[2,8] x, string[8] s) => (float[2,8] y, string[8] t) {
        t = StringConcat(s, s) n = Cast<to=1>(t) a = Div(x, n) hit = Mul(a, k) y = Exp(hit) }""",
        {"t": np.array(["11"] * 8)},
        {"x": X, "s": np.array(["1"] * 8, object)},
    ),
    "sequence": Case(
        f"""{HEAD} {{ hit = Mul(x, k) rows = SplitToSequence(hit) more = Identity(rows)
        joined = ConcatFromSequence<axis=0>(more) y = Exp(joined) }}""",
        {"rows": X[:, None], "joined": X},
    ),
    "map": Case(
        """g (float[2,8] x) => (float[2,8] y, seq(map(int64, float)) table) { hit = Mul(x, k) y = Exp(hit)
        table = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2,3,4,5,6,7]>(y) }"""
    ),
    "scalar": Case(
        "g (float x) => (float y) { a = Neg(x) s = ReduceSum<keepdims=0>(k) hit = Mul(a, s) y = Abs(hit) }",
        {"hit": np.array(-16, np.float32)},
        {"x": np.array(2, np.float32)},
    ),
    "empty": Case(
        """g (float[2,8] x, float[N,8] e) => (float[M,8] y, float[N,8] none) {
        none = Neg(e) both = Concat<axis=0>(x, none) hit = Mul(both, k) y = Exp(hit) }""",
        {"none": X[:0]},
        {"x": X, "e": X[:0]},
    ),
    "shape from data": Case(
        """g (float[2,8] x) => (float y, int64[2,N] where) { hit = Mul(x, k) cut = Constant<value_float=1.5>()
        over = Greater(hit, cut) where = NonZero(over) pairs = Transpose(where) kept = GatherND(hit, pairs)
        y = ReduceSum<keepdims=0>(kept) }""",
        {"kept": X[X > 1.5]},
    ),
}


def saved(case, k, path):
    onnx.save(parsed(case, k), path)
    return path


@pytest.mark.parametrize("name", CASES)
def test_an_odd_model_is_dumped_compared_and_exposed(cli, tmp_path, name):
    case = CASES[name]
    model, faulty = saved(case, 1, tmp_path / "m.onnx"), saved(case, 2, tmp_path / "faulty.onnx")
    ort.InferenceSession(model).run(None, case.feed)
    for file_format in ("tidl-inspector", "bin", "npy"):
        trace = tracediff.dump(model, [case.feed], tmp_path / "t", format=file_format, force=True)
        for tensor, expected in case.expected.items():
            held = np.asarray(trace.read(tensor))
            assert (held.dtype, held.shape) == (expected.dtype, expected.shape)
            assert np.array_equal(held, expected) or np.allclose(held, expected, rtol=1e-5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["faulty.onnx", "m.onnx", "t"]
    assert trace.info.warnings == ()

    same = tracediff.compare(trace, model)
    assert (same.layers.snr_db.min(), same.warnings) == (200, [])
    assert same.verdict.status == ("inconclusive" if name == "map" else "ok")  # that output is not measured

    assert cli("compare", tmp_path / "t", faulty, "--json", tmp_path / "r.json").status == 0
    report = json.loads((tmp_path / "r.json").read_text())
    first = report["layers"][0]
    assert {notice["code"] for notice in report["warnings"]} <= {"shape-mismatch", "not-run"}
    assert (first["tensor"], first["own_snr_db"] < 10) == ("inner" if name == "If" else "hit", True)
    assert case.k_type is np.int32 or first["impact_snr_db"] < 20

    assert cli("expose", model, "-o", tmp_path / "exposed.onnx").status == 0
    exposed = ort.InferenceSession(tmp_path / "exposed.onnx")
    assert exposed.run(["y"], case.feed)[0] == pytest.approx(trace.read("y"), rel=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, case in CASES.items()
        if "Exp(hit)" in case.graph and case.k_type is np.float32 and case.opset == 21
    ],
)
def test_an_odd_model_is_traced_through_the_runtimes_fused_graph_once_quantized(tmp_path, name):
    case, codes = CASES[name], "half = Constant<value_float=0.5>() z = Constant<value=int8{0}>()"
    quantizer = f"{codes} q = QuantizeLinear(hit, half, z) d = DequantizeLinear(q, half, z) y = Exp(d)"
    quantized = saved(
        replace(case, graph=case.graph.replace("y = Exp(hit)", quantizer)), 1, tmp_path / "q.onnx"
    )
    trace = tracediff.dump(quantized, [case.feed], tmp_path / "t")
    np.testing.assert_allclose(np.exp(trace.read("q") * 0.5), trace.read("y"), rtol=1e-5)
    report = tracediff.compare(saved(case, 1, tmp_path / "m.onnx"), trace)
    assert (report.layers.tensor[0], report.layers.candidate_tensor[0], report.warnings) == ("hit", "q", [])


def test_file_names_are_short_and_safe_on_any_system(tmp_path):
    tracediff.dump(saved(CASES["odd names"], 1, tmp_path / "m.onnx"), {"x": X}, tmp_path / "t")
    files = [path.name for path in (tmp_path / "t/sample_0000").iterdir()]
    assert len({name.lower() for name in files}) == len(ODD_NAMES) + 3
    assert all(len(name) < 60 and name[:4].isdigit() and name.isascii() for name in files)


@pytest.mark.slow
def test_a_chain_of_5000_nodes(tmp_path):
    steps = [f"t{place + 1} = Neg(t{place})" for place in range(5000)]
    steps[2500] = "t2501 = Mul(t2500, k)"
    case = Case(f"g (float[2,8] t0) => (float[2,8] t5000) {{ {' '.join(steps)} }}")
    trace = tracediff.dump(saved(case, 1, tmp_path / "m.onnx"), {"t0": X}, tmp_path / "t")
    np.testing.assert_array_equal(trace.read("t4999"), X)
    report = tracediff.compare(trace, saved(case, 2, tmp_path / "faulty.onnx"))
    assert (len(report.layers), report.layers.tensor[0]) == (5001, "t2501")


def test_a_sample_of_onnxs_own_operator_tests(tmp_path):
    from importlib import import_module

    from onnx.backend.test.case import node

    # Importing a module registers its cases; all of them would take half a minute.
    for module in ("topk", "split", "lstm", "nonzero", "sequenceinsert", "unique", "affinegrid"):
        import_module(f"{node.__name__}.{module}")
    hard = ("test_affine_grid_2d_expanded", "test_lstm_defaults", "test_sequence_insert_at_back")
    cases = {case.name: case for case in node._NodeTestCases}
    assert [outcome(cases[name], tmp_path) for name in hard] == [SAME] * 3
    results = [outcome(case, tmp_path) for case in random.Random(0).sample(list(cases.values()), 30)]
    assert set(results) <= {SAME, NO_NUMBERS, UNSUPPORTED}
    assert results.count(SAME) > 20


@pytest.mark.slow
def test_all_of_onnxs_own_operator_tests(tmp_path):
    results = {case.name: outcome(case, tmp_path) for case in all_cases()}
    assert {name: said for name, said in results.items() if said not in (SAME, NO_NUMBERS, UNSUPPORTED)} == {}
    assert list(results.values()).count(SAME) > 1500


def test_a_model_without_numbers_is_refused_for_that_reason(tmp_path):
    model = write_model(tmp_path / "m.onnx", "g (string[1] s) => (string[1] t) { t = StringConcat(s, s) }")
    with pytest.raises(tracediff.TracediffError, match="No paired tensor holds numbers"):
        tracediff.compare(model, model, {"s": np.array(["a"], object)})


def test_a_first_layer_whose_shape_depends_on_the_data_is_blamed_like_any_other(tmp_path, random):
    graph = """g (float[1,32,4] boxes, float[1,1,32] scores, float[32,8] rows) => (float[N,3] y) {
        kept = NonMaxSuppression(boxes, scores, most, half, half) places = Gather<axis=1>(kept, two)
        chosen = Gather(rows, places) y = MatMul(chosen, w) }"""
    stored = {"most": [20], "half": np.float32([0.5]), "two": 2}
    w = random.standard_normal((8, 3), np.float32)
    models = [write_model(tmp_path / f"{n}.onnx", graph, w=w * n, **stored) for n in (1, 3)]
    corners = random.random((1, 32, 2), np.float32) * 500
    feed = {
        "boxes": np.concatenate([corners, corners + 40], -1),
        "scores": random.random((1, 1, 32), np.float32),
        "rows": random.standard_normal((32, 8), np.float32),
    }
    assert list(tracediff.compare(*models, feed).verdict.culprits) == ["y"]


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 4), ("GRU", 3)])
def test_a_node_that_leaves_out_its_first_output_goes_through_every_command(
    cli, tmp_path, monkeypatch, random, op, gates
):
    monkeypatch.chdir(tmp_path)
    graph = f"""g (float[5,1,8] x) => (float[1,1,8] y) {{
        [first] a = MatMul(x, m) [cell] "", h = {op}<hidden_size=8>(a, w, r) [last] y = MatMul(h, m2) }}"""
    shapes = {"m": (8, 8), "m2": (8, 8), "w": (1, 8 * gates, 8), "r": (1, 8 * gates, 8)}
    stored = {name: random.standard_normal(shape, np.float32) / 3 for name, shape in shapes.items()}
    write_model("f.onnx", graph, **stored)
    write_model("wrong.onnx", graph, **stored | {"r": -stored["r"]})
    quantize_dynamic("f.onnx", "q.onnx")
    np.save("x.npy", samples := random.standard_normal((16, 5, 1, 8), np.float32))

    trace = tracediff.dump("f.onnx", "x.npy", "t")
    np.testing.assert_allclose(trace.read("y").ravel(), plain_outputs("f.onnx", [{"x": samples[0]}])[0], 1e-5)
    assert list(tracediff.compare(trace, "wrong.onnx").verdict.culprits) == ["h"]
    for command in (
        "compare f.onnx wrong.onnx -i x.npy --html r.html --bundle b.zip",
        "compare t q.onnx",
        "check q.onnx",
        "inspect q.onnx -i x.npy",
        "expose q.onnx -o exposed.onnx",
        "fix f.onnx q.onnx -i x.npy --target-snr 44 --max-float 100 -o fixed.onnx",
    ):
        result = cli(*command.split())
        assert result.status == 0, f"{command}: {result.prose}"


def test_memory_is_planned_for_the_largest_sample(tmp_path):
    graph = "g (float[N,4] x) => (float[N,N] y) { t = Transpose(x) y = MatMul(x, t) }"
    samples = find_inputs([{"x": np.ones((length, 4), "f")} for length in (2, 50, 3)])
    trace = OrtTrace(load_model(write_model(tmp_path / "m.onnx", graph)), samples, tracediff.RunOptions())
    assert trace.sizes()["y"] == 50 * 50
