"""What all readers share: faults stay findings, the map, and comparing dumps with each other."""

import csv
import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import CLASSIFIER, SEGMENTER, feeds, naive_snr, plain_outputs, write_model

import tracediff
from scripts.vendor_dumps import (
    channels_last,
    layers_of,
    underscored,
    write_anonymous,
    write_kneron,
    write_tidl,
)
from tracediff.pairing.dumps.map_csv import MAP_COLUMNS, read_map, write_map

FLOAT, FEED = CLASSIFIER / "float.onnx", feeds(CLASSIFIER, 1)
CLIPPED = "/block3/depthwise/act/Clip_output_0"


@pytest.fixture(scope="module")
def healthy():
    return layers_of(FLOAT, onnx.load(CLASSIFIER / "int8.onnx"), FEED[0])


@pytest.fixture(scope="module")
def broken():
    return layers_of(FLOAT, onnx.load(CLASSIFIER / "int8_broken.onnx"), FEED[0])


def write_raw(folder, layers, arrange=channels_last):
    folder.mkdir(parents=True)
    for layer in layers:
        arrange(layer.real).tofile(folder / f"{underscored(layer.name)}.bin")
    return folder


def codes_of(report):
    return {notice.code for notice in report.warnings}


@pytest.mark.parametrize(
    "write",
    [write_kneron, write_anonymous, lambda *given: write_tidl(*given, floats=False)],
    ids=["kneron", "anonymous", "codes"],
)
def test_the_fault_ranks_first_with_its_cause(write, broken, tmp_path):
    report = tracediff.compare(FLOAT, write(tmp_path / "dump", broken), FEED)
    top = report.layers.iloc[0]
    assert (top.tensor, top.cause, report.verdict.status) == (CLIPPED, "clipping", "localized")
    assert len(report.layers) == len(broken)
    assert "different-inputs" not in codes_of(report)


def test_a_segmenter_in_three_subgraphs_shows_how_many_pixels_changed_class(tmp_path):
    model, feed = SEGMENTER / "float.onnx", feeds(SEGMENTER, 1)
    layers = layers_of(model, onnx.load(SEGMENTER / "int8_broken.onnx"), feed[0])
    report = tracediff.compare(model, write_tidl(tmp_path / "dump", layers, ["a", "b", "c"]))
    assert report.layers.tensor[0] == "/stage1/Add_1_output_0"
    exact = plain_outputs(model, feed)[0].reshape(layers[-1].real.shape)
    same = (exact.argmax(1) == layers[-1].real.argmax(1)).mean()
    assert report.outputs[0].argmax_agreement == pytest.approx(same, abs=0.002)  # a few pixels tie


def test_garbage_from_one_layer_on_stays_paired_in_the_prevailing_layout(healthy, tmp_path):
    random = np.random.default_rng(0)
    layers = healthy[:4] + [
        replace(x, real=np.float32(random.normal(size=x.real.shape))) for x in healthy[4:]
    ]
    trace = tracediff.open_trace(write_raw(tmp_path / "dump", layers), FLOAT)
    for layer in layers:
        np.testing.assert_array_equal(trace.read(layer.name), layer.real)


def test_one_spoilt_file_does_not_spoil_the_scales_fitted_after_it(healthy, tmp_path):
    layers = [*healthy[:4], replace(healthy[4], codes=healthy[4].codes[:, ::-1]), *healthy[5:]]
    trace = tracediff.open_trace(write_tidl(tmp_path / "dump", layers, floats=False), FLOAT)
    for layer in healthy[5:]:
        np.testing.assert_allclose(trace.read(layer.name), layer.real, atol=0.05 * np.abs(layer.real).max())


def test_a_layer_that_really_wrote_the_wrong_layout_is_not_excused(tmp_path):
    weights = np.float32(np.random.default_rng(0).normal(size=(4, 4, 1, 1)))
    graph = "m (float[1,4,6,5] x) => (float[1,4,6,5] y) { a = Tanh(x)\n y = Conv(a, w) }"
    model = write_model(tmp_path / "m.onnx", graph, w=weights)
    x = np.float32(np.random.default_rng(1).normal(size=(1, 4, 6, 5)))
    a = channels_last(np.tanh(x)).reshape(x.shape)
    (tmp_path / "dump").mkdir()
    for name, values in {"x": x, "a": a, "y": np.einsum("oi,nihw->nohw", weights[..., 0, 0], a)}.items():
        np.ascontiguousarray(values).tofile(tmp_path / f"dump/{name}.bin")
    top = tracediff.compare(model, tmp_path / "dump").layers.iloc[0]
    assert (top.tensor, top.cause) == ("a", "layout")


def test_infinities_are_not_reread_as_integers(healthy, tmp_path):
    wild = healthy[5].real.copy()
    wild[wild > np.median(wild)] = np.inf
    layers = [*healthy[:5], replace(healthy[5], real=wild, codes=None), *healthy[6:]]
    np.testing.assert_array_equal(
        tracediff.open_trace(write_tidl(tmp_path / "d", layers), FLOAT).read(healthy[5].name), wild
    )


@pytest.mark.parametrize("kept", [0.25, 0.5, 0.9, 0])
def test_a_truncated_file_is_never_scored(kept, healthy, tmp_path):
    path = write_raw(tmp_path / "dump", healthy) / f"{underscored(CLIPPED)}.bin"
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    report = tracediff.compare(FLOAT, path.parent, FEED, fast=True)
    assert CLIPPED not in set(report.layers.tensor)
    assert "size-mismatch" in codes_of(report)


@pytest.mark.parametrize(("second", "paired"), [("Sin(x)", {"a": "out1", "b": "out0"}), ("Tanh(x)", {})])
def test_unnamed_outputs_are_paired_by_value_only_if_one_match_is_clearly_best(second, paired, tmp_path):
    body = f"a = Tanh(x)\n b = {second}\n c = MatMul(x, w)"
    graph = f"m (float[1,99] x) => (float[1,99] a, float[1,99] b, float[1,9] c) {{ {body} }}"
    random = np.random.default_rng(0)
    model = write_model(tmp_path / "m.onnx", graph, w=np.float32(random.normal(size=(99, 9))))
    feed = [{"x": np.float32(random.normal(0, 3, (1, 99)))}]
    a, b, c = plain_outputs(model, feed)
    np.savez(
        tmp_path / "dump.npz", out0=b.round(2), out1=a.round(2), c=c, junk=np.float32(random.normal(size=99))
    )
    rows = tracediff.compare(model, tmp_path / "dump.npz", feed).layers
    assert {
        row.tensor: row.candidate_tensor for row in rows.itertuples() if row.matched_by == "value"
    } == paired


def test_names_that_collide_when_mangled_are_told_apart_by_value(tmp_path):
    graph = 'm (float[1,50] x) => (float[1,50] "a/b", float[1,50] "a.b") { "a/b" = Sin(x)\n "a.b" = Cos(x) }'
    model, x = write_model(tmp_path / "m.onnx", graph), np.float32(np.arange(50))[None]
    np.savez(tmp_path / "dump.npz", a_b=np.cos(x))
    assert tracediff.compare(model, tmp_path / "dump.npz", [{"x": x}]).layers.tensor.tolist() == ["a.b"]


def test_shapes_may_vary_from_sample_to_sample(tmp_path):
    model = write_model(tmp_path / "m.onnx", "m (float[1,3,h,w] x) => (float[1,3,h,w] y) { y = Sin(x) }")
    random = np.random.default_rng(0)
    samples = [{"x": np.float32(random.normal(size=(1, 3, *size)))} for size in ((4, 6), (6, 4), (5, 5))]
    for number, feed in enumerate(samples):
        (tmp_path / f"dump/Result_{number}").mkdir(parents=True)
        channels_last(np.sin(feed["x"])).tofile(tmp_path / f"dump/Result_{number}/y.raw")
    assert tracediff.compare(model, tmp_path / "dump", samples).outputs[0].snr_db > 100


def test_another_input_than_the_dumps_stays_paired_and_is_warned_of(healthy, tmp_path):
    bgr = [{"image": np.ascontiguousarray(FEED[0]["image"][:, ::-1])}]
    report = tracediff.compare(FLOAT, write_tidl(tmp_path / "dump", healthy), bgr)
    assert "different-inputs" in codes_of(report)
    assert (report.verdict.status, report.layers.tensor[0]) == ("input", "image")


def test_missing_inputs_and_other_sample_counts_are_explained(healthy, tmp_path):
    dump = write_raw(tmp_path / "dump", healthy[1:])
    with pytest.raises(tracediff.TracediffError, match="holds none that can be used"):
        tracediff.compare(FLOAT, dump)
    with pytest.raises(tracediff.TracediffError, match=r"holds 1 sample .* 3 samples"):
        tracediff.compare(FLOAT, dump, feeds(CLASSIFIER, 3))


@pytest.mark.parametrize(("model", "fast"), [(FLOAT, False), (FLOAT, True), (None, False), (None, True)])
def test_two_dumps_compare_directly(model, fast, healthy, broken, tmp_path):
    old, new = write_tidl(tmp_path / "old", healthy), write_tidl(tmp_path / "new", broken)
    report = tracediff.compare(old, new, model=model, fast=fast)
    expected = naive_snr(healthy[-1].real, broken[-1].real)
    assert report.layers.set_index("tensor").snr_db["logits"] == pytest.approx(expected, abs=0.01)
    assert fast or report.layers.tensor[0] == CLIPPED
    assert [output.tensor for output in report.outputs] == ["logits"] * bool(model)


def test_dumps_of_two_toolchains_compare_with_no_model(healthy, tmp_path):
    report = tracediff.compare(write_tidl(tmp_path / "old", healthy), write_raw(tmp_path / "new", healthy))
    assert (len(report.layers), report.layers.snr_db.min()) == (len(healthy), 200)


def test_a_dump_without_its_input_can_be_the_reference(healthy, broken, tmp_path):
    old, new = write_raw(tmp_path / "old", healthy[1:]), write_raw(tmp_path / "new", broken[1:])
    assert tracediff.compare(old, new, FEED, FLOAT).layers.cause[0] == "clipping"
    assert "no-replay" in codes_of(tracediff.compare(old, new, model=FLOAT))
    assert tracediff.compare(old, CLASSIFIER / "int8.onnx", FEED).layers.snr_db.min() > 20


@pytest.mark.parametrize("fast", [False, True])
def test_a_baseline_puts_the_regression_ahead_of_an_older_and_larger_fault(fast, tmp_path):
    graph = "m (float[1,500] x) => (float[1,500] c) { a = Neg(x)\n b = Neg(a)\n c = Neg(b) }"
    model, random = write_model(tmp_path / "m.onnx", graph), np.random.default_rng(0)
    x, first, second = np.float32(random.normal(size=(3, 1, 500)))
    for name, noise in (("old", 0.001), ("new", 0.35)):
        a = -x + 0.4 * first
        b = -a + noise * second
        np.savez(tmp_path / f"{name}.npz", x=x, a=a, b=b, c=-b)
    report = tracediff.compare(model, tmp_path / "new.npz", baseline=tmp_path / "old.npz", fast=fast)
    top = report.layers.iloc[0]
    assert (top.tensor, report.run["ranked_by"]) == ("b", "baseline")
    assert top.baseline_snr_db == pytest.approx(naive_snr(x, x - 0.4 * first), abs=0.05)
    assert report.run["baseline"]["name"] == "old.npz"
    same = tracediff.compare(model, tmp_path / "old.npz", baseline=tmp_path / "old.npz", fast=fast)
    assert "No one layer is clearly worse" in same.verdict.summary


def test_a_written_map_reads_back_to_the_same_report(healthy, tmp_path, cli):
    dump, found = write_anonymous(tmp_path / "dump", healthy[:6]), tmp_path / "map.csv"
    np.savez(tmp_path / "in.npz", **FEED[0])
    rows = {}
    for flag in ("--write-map", "--map"):
        assert (
            cli(
                "compare", FLOAT, dump, "-i", tmp_path / "in.npz", flag, found, "--json", tmp_path / "r.json"
            ).status
            == 0
        )
        rows[flag] = json.loads((tmp_path / "r.json").read_text())["layers"]
    assert {row["matched_by"] for row in rows["--map"]} == {"map"}
    assert [row["snr_db"] for row in rows["--map"]] == [row["snr_db"] for row in rows["--write-map"]]
    assert {row["layout"] for row in csv.DictReader(found.read_text().splitlines())} == {"NHWC"}


@pytest.fixture
def mapped(tmp_path, cli):
    """Compares a dump of one file, which holds 8 * (y + 16) as channels-last bytes, under a given map."""
    model = write_model(tmp_path / "m.onnx", "m (float[1,2,3,4] x) => (float[1,2,3,4] y) { y = Neg(x) }")
    x = np.float32(np.arange(24).reshape(1, 2, 3, 4) / 8)
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "dump").mkdir()
    np.uint8(channels_last(8 * (16 - x))).tofile(tmp_path / "dump/out.dat")

    def run(text):
        (tmp_path / "map.csv").write_bytes(text.encode())
        return cli(
            "compare", model, tmp_path / "dump", "-i", tmp_path / "x.npy", "--map", tmp_path / "map.csv"
        )

    return run


@pytest.mark.parametrize(
    "text",
    [
        "file,tensor,dtype,shape,layout,scale,zero_point,note\nout.dat,y,uint8,1x3x4x2,NHWC,0.125,128,mine\n",
        "\ufeffMy map\r\n\r\nFile;Tensor;Layout;Scale;Zero Point;DType\r\n"
        ".\\out.dat; y ;nhwc;0,125;128;UINT8\r\n;;;;;\r\n",
        'tensor\tfile\tshape\tscale\tzero_point\ny\tout.dat\t"[1, 3, 4, 2]"\t1.25e-1\t128.0',
    ],
)
def test_a_map_describes_a_file_that_no_reader_knows(mapped, text):
    assert "identical" in mapped(text).prose


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ("../x.npy,y,,", "points outside"),
        ("other.dat,y,,", "which is not in"),
        ("out.dat,z,,", "does not have"),
        ("out.dat,y,int16,", "size mismatch"),
        ("out.dat,y,byte,", "dtype should be"),
        ("out.dat,y,uint8,0", "positive number"),
        ("out.dat,y,uint8,0,125", "do not fit the header"),
    ],
)
def test_a_wrong_map_is_refused_with_its_cause(mapped, row, complaint):
    result = mapped(f"file,tensor,dtype,scale\n{row}\n")
    assert result.status == 2
    assert complaint in result.prose


@given(
    st.text(st.characters(exclude_categories=["Cs", "Cc", "Z"]), min_size=1)
    | st.text("='-+,;\"a", min_size=1)
)
def test_any_tensor_name_survives_a_map(tmp_path_factory, name):
    path = tmp_path_factory.mktemp("map") / "map.csv"
    write_map(path, [{"file": "a.bin", "tensor": name}])
    assert read_map(path) == [{"file": "a.bin", "tensor": name}]


@given(st.text('ab01x.,;"\n\r -\0', max_size=40))
def test_any_map_is_read_or_refused_with_a_message(tmp_path_factory, text):
    path = tmp_path_factory.mktemp("map") / "map.csv"
    path.write_text(",".join(MAP_COLUMNS) + "\n" + text)
    try:
        assert all("file" in row for row in read_map(path))
    except tracediff.TracediffError as error:
        assert str(path) in str(error)


def test_a_suspect_is_called_the_culprit_only_if_no_guess_could_have_made_it(healthy, tmp_path):
    *sound, last = healthy
    spoiled = [*sound, replace(last, real=np.roll(last.real, 1), codes=np.roll(last.codes, 1))]
    guessed = tracediff.compare(FLOAT, write_anonymous(tmp_path / "codes", spoiled), FEED)
    assert (guessed.verdict.status, guessed.data.verdict_rule) == ("inconclusive", "guessed_pairs")
    known = tracediff.compare(FLOAT, write_tidl(tmp_path / "real", spoiled, floats=False), FEED).verdict
    assert (known.status, known.culprits) == ("localized", ["logits"])


@pytest.fixture
def two_frames(tmp_path):
    """A model that keeps its positive values, and a dump with one too few in some tensors of frame 1."""
    graph = """g (float[1,32] x) => (float[n] kept) {
        a = Tanh (x)
        flat = Squeeze (a)
        chosen = Greater (flat, zero)
        kept = Compress (flat, chosen)
    }"""
    model = write_model(tmp_path / "float.onnx", graph, zero=np.float32(0))
    first = np.float32(np.random.default_rng(0).normal(size=(1, 32)))

    def compare(shortened, shift):
        frames = [first, first[:, ::-1] + np.float32(shift)]
        for number, x in enumerate(frames):
            (folder := tmp_path / f"dump/frame{number}").mkdir(parents=True)
            for name, values in {"a": np.tanh(x).ravel(), "kept": np.tanh(x[x > 0])}.items():
                values[: -1 if number and name == shortened else None].tofile(folder / f"{name}.bin")
        return tracediff.compare(model, tmp_path / "dump", [{"x": x} for x in frames])

    return compare


@pytest.mark.parametrize("shift", [0, 1], ids=["float's count stays", "float's count varies"])
def test_another_count_of_detections_in_a_later_frame_is_a_finding(two_frames, shift):
    report = two_frames("kept", shift)
    assert report.verdict.status != "ok"
    assert "kept" in report.verdict.summary
    assert report.outputs[0].snr_db is None


def test_a_later_frame_with_a_truncated_file_of_a_fixed_size_is_refused(two_frames):
    with pytest.raises(tracediff.TracediffError, match=r"a\.bin .* Copy it again"):
        two_frames("a", 0)
