"""Folders, lists, stacks and archives give every sample that they hold, and what is not read is named."""

import io
import json
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support import CLASSIFIER, feeds, warning_codes, write_model

import tracediff
from tracediff import TracediffError
from tracediff.base.errors import collect_warnings
from tracediff.data.inputs.finding import find_inputs
from tracediff.graph.model import InputSpec


def spec(name, *shape, dtype=np.float32):
    return InputSpec(name, np.dtype(dtype), shape)


X, Y = spec("x", 1, 2), spec("y", 1, 2)
STACK = np.float32([[0, 0], [1, 1], [2, 2]])


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(*names):
    """Sample n holds the number n."""
    for number, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        with Path(name).open("wb") as file:
            np.save(file, np.full((1, 2), number, np.float32))


def load(given, specs=(X,)):
    with collect_warnings() as warnings:
        inputs = find_inputs(given).adapt(specs)
        loaded = [inputs.feed(sample, specs) for sample in range(len(inputs))]
    return loaded, list(inputs.labels), " ".join(w.message for w in (*inputs.warnings, *warnings))


def warned(given, specs=(X,)):
    with collect_warnings() as warnings:
        find_inputs(given).adapt(specs).feed(0, specs)
    return {record.code for record in warnings}


def numbers(given, specs=(X,), name="x"):
    return [int(feed[name].flat[0]) for feed in load(given, specs)[0]]


def test_class_folders_are_read_in_natural_order_with_distinct_labels():
    names = ["a/preview.npy", "a/2/x/0.npy", "a/10/x/0.npy", "a/10/x/1.NPY"]
    save(*names, "a/.cache/0.npy", "a/__MACOSX/0.npy", "a/Thumbs.db")
    assert numbers("a") == [0, 1, 2, 3]
    assert load("a")[1:] == (["a/preview.npy", "2/x/0.npy", "10/x/0.npy", "10/x/1.NPY"], "")


def test_a_subfolder_beside_as_many_samples_is_named_but_not_read():
    save("a/0.npy", "a/1.npy", "a/masks/0.npy", "a/masks/1.npy")
    assert numbers("a") == [0, 1]
    assert "2 files in masks" in load("a")[2]


def test_other_files_traces_and_loops_of_links_are_named():
    save("a/cat/0.npy", "a/cat/1.gif", "a/t/manifest.json", "a/t/sample_0000/0.npy", "b/0.npy")
    Path("a/cat/up").symlink_to("..")
    Path("a/dog").symlink_to("../b")
    _, labels, said = load("a")
    assert labels == ["cat/0.npy", "dog/0.npy"]
    assert "cat/1.gif, cat/up, t." in said
    with pytest.raises(TracediffError, match="is a trace"):
        load("a/t")


LISTS = {
    "plain": "a b.npy\nsub/c,d.npy\n",
    "windows": '\ufeff"a b.npy"\r\n\r\n  sub\\c,d.npy  ',
    "comments": "# frames\n%logits\na b.npy\n./sub/c,d.npy",
    "labels": "a b.npy 3\nsub/c,d.npy\tcat",
    "csv": 'id,path,label\n7,a b.npy,3\n,,\n8,"sub/c,d.npy",4',
    "semicolons": "My frames\n\npath;score\na b.npy;0,5\nsub/c,d.npy;1,5\n;",
    "qualcomm": "x:=a b.npy\nx:=sub/c,d.npy",
    "from the current folder": "data/a b.npy\ndata/sub/c,d.npy",
}


@pytest.mark.parametrize("form", LISTS)
def test_a_list_is_read_as_people_write_it(form):
    save("data/a b.npy", "data/sub/c,d.npy")
    Path("data/list.TXT").write_bytes(LISTS[form].encode())
    assert (
        numbers("data/list.TXT")
        == numbers("x=data/list.TXT" if form != "qualcomm" else "data/list.TXT")
        == [0, 1]
    )
    assert bool(load("data/list.TXT")[2]) == (form in ("csv", "semicolons"))


@pytest.mark.parametrize("text", ["0.npy 1.npy\n2.npy 3.npy", "y:=1.npy x:=0.npy\nx:=2.npy y:=3.npy"])
def test_a_list_feeds_several_inputs(text):
    save("0.npy", "1.npy", "2.npy", "3.npy")
    Path("l.txt").write_text(text)
    assert [numbers("l.txt", (X, Y), name) for name in "xy"] == [[0, 2], [1, 3]]


@pytest.mark.parametrize(
    "text",
    [
        "y,x\n1.npy,0.npy",
        '\ufeffPairs\r\n"Y";"label";"X"\r\n;;\r\n1.npy;cat;0.npy',
        "# y x\n1.npy 0.npy",
        ",y,x\n7,1.npy,0.npy",
        "y\tx\n7\t1.npy\t0.npy",
        "y,x\n# the first\n1.npy,0.npy,cat",
        "other,x\n1.npy,0.npy",
    ],
)
def test_a_lists_header_says_which_input_a_column_feeds(text):
    save("0.npy", "1.npy")
    Path("l.csv").write_bytes(text.encode())
    assert [numbers("l.csv", (X, Y), name) for name in "xy"] == [[0], [1]]
    assert bool(load("l.csv", (X, Y))[2]) == ("other" in text or "Pairs" in text)


def test_a_header_that_names_no_input_feeds_them_in_order_and_says_so():
    save("0.npy", "1.npy")
    Path("l.csv").write_text("b,a\n0.npy,1.npy")
    assert [numbers("l.csv", (X, Y), name) for name in "xy"] == [[0], [1]]
    assert "'b' names no input, so it went by its place to x" in load("l.csv", (X, Y))[2]


def test_a_lists_doubtful_readings_are_warned_of():
    save("data/0.npy", "0.npy", "data/mask.npy")
    Path("data/l.txt").write_text("0.npy mask.npy")
    assert numbers("data/l.txt") == [0]
    assert all(words in load("data/l.txt")[2] for words in ("column 2", "both beside it"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"gone.npy\n0.npy", "Line 1 of"),
        (b"0.npy\n\n0.gif", "Line 3 of"),
        (b"0.npy gone.npy", "Line 1 of"),
        (b"A fine film.\n", "--tokenizer"),
        ("0.npy".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_list_with_a_line_that_cannot_be_read_is_refused(content, words):
    save("0.npy")
    Path("l.txt").write_bytes(content)
    with pytest.raises(TracediffError, match=words):
        load("l.txt")


@given(st.lists(st.sampled_from(["0.npy", "x:=", *' ,;"\t\r\n\0#~\\/é', "a" * 300])))
def test_any_list_is_read_or_gets_a_message(tmp_path_factory, words):
    folder = tmp_path_factory.mktemp("list")
    save(folder / "0.npy")
    (folder / "l.txt").write_bytes("".join(words).encode())
    try:
        assert set(numbers(folder / "l.txt")) == {0}
    except TracediffError as error:
        assert str(error).endswith(".")


@pytest.mark.parametrize(
    "stack", [STACK, STACK[:, None], np.asfortranarray(STACK), STACK.astype(">f4"), np.float64(STACK)]
)
def test_a_stack_gives_a_sample_for_each_row(stack):
    np.save("s.npy", stack)
    np.savez_compressed("s.npz", images=stack, labels=[4, 5, 6])
    assert numbers(["s.npy", "s.npz"]) == [0, 1, 2] * 2
    assert load("s.npy")[1] == ["s.npy#0", "s.npy#1", "s.npy#2"]


def test_stacks_for_several_inputs_go_row_by_row():
    save("ys/0.npy", "ys/1.npy", "ys/2.npy")
    np.save("s.npy", STACK)
    np.save("short.npy", STACK[:2])
    np.savez("both.npz", x=STACK, y=STACK)
    for inputs in ("both.npz", ["x=s.npy", "y=s.npy"], ["x=s.npy", "y=ys"]):
        assert numbers(inputs, (X, Y)) == numbers(inputs, (X, Y), "y") == [0, 1, 2]
    assert numbers(["x=s.npy", "y=ys/1.npy"], (X, Y), "y") == [1, 1, 1]
    for other in ("y=ys", "y=s.npy"):
        with pytest.raises(TracediffError, match="different numbers of samples"):
            load(["x=short.npy", other], (X, Y))


def test_an_open_batch_takes_a_stack_whole_unless_the_other_side_needs_it_split():
    np.save("s.npy", STACK)
    write_model("open.onnx", "g (float[N,2] x) => (float[N,2] y) { y = Neg(x) }")
    write_model("one.onnx", "g (float[1,2] x) => (float[1,2] y) { y = Neg(x) }")
    assert tracediff.dump("open.onnx", "s.npy", "whole").read("y").shape == (3, 2)
    trace = tracediff.dump("one.onnx", "s.npy", "rows")
    for sides in (("open.onnx", "one.onnx"), ("one.onnx", "open.onnx"), ("open.onnx", trace)):
        report = tracediff.compare(*sides, "s.npy")
        assert (report.run["samples"], report.outputs[0].snr_db) == (3, 200)


@pytest.mark.parametrize(("rows", "samples", "last"), [(8, 8, "s.npy#7"), (641, 65, "s.npy#640")])
def test_a_batch_that_exceeds_the_memory_is_split_and_keeps_every_row(random, rows, samples, last):
    np.save("s.npy", x := random.standard_normal((rows, 2), np.float32))
    write_model("open.onnx", "g (float[N,2] x) => (float[N,2] y) { y = Neg(x) }")
    trace = tracediff.dump("open.onnx", "s.npy", "t", options=tracediff.RunOptions(max_memory=rows * 32))
    assert (len(trace.samples), trace.samples[-1]) == (samples, last)
    assert warning_codes(trace.info) == {"split-batch"}
    np.testing.assert_array_equal(np.concatenate([trace.read("y", n) for n in range(samples)]), -x)
    report = tracediff.compare(trace, "open.onnx", "s.npy")
    assert (report.run["samples"], report.outputs[0].snr_db) == (samples, 200)


@pytest.mark.parametrize(
    ("body", "samples", "code"),
    [
        ("Neg(x)", 3, "split-batch"),
        ("Softmax<axis=0>(x)", 1, "whole-batch"),
        ("ReduceMax<axes=[0]>(x)", 1, "whole-batch"),
    ],
)
def test_a_batch_is_split_only_if_its_rows_are_independent(body, samples, code):
    np.save("s.npy", STACK)
    write_model("m.onnx", f"g (float[N,2] x) => (float[M,2] y) {{ y = {body} }}", 13)
    report = tracediff.compare("m.onnx", "m.onnx", "s.npy", options=tracediff.RunOptions(max_memory=100))
    assert (report.run["samples"], code in warning_codes(report)) == (samples, True)


def test_fix_holds_out_rows_of_an_open_batch(cli, random):
    np.save("s.npy", random.standard_normal((32, 2), np.float32))
    head, w = "g (float[N,2] x) => (float[N,2] y)", np.float32([[1, 2], [3, 4]])
    write_model("f.onnx", f"{head} {{ y = MatMul(x, w) }}", w=w)
    body = "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) y = MatMul(d, w)"
    write_model("q.onnx", f"{head} {{ {body} }}", w=w, s=np.float32(0.005), z=np.uint8(128))
    cli("fix", "f.onnx", "q.onnx", "-i", "s.npy", "-o", "new.onnx", "--json", "fix.json")
    assert len(json.loads(Path("fix.json").read_text())["held_out_samples"]) == 16


def test_fix_holds_out_rows_of_a_stack(cli):
    np.save("s.npy", np.concatenate([feed["image"] for feed in feeds(CLASSIFIER, 2)]))
    models = CLASSIFIER / "float.onnx", CLASSIFIER / "int8.onnx"
    assert (
        cli("fix", *models, "-i", "s.npy", "--target-snr", 5, "-o", "q.onnx", "--json", "r.json").status == 0
    )
    assert "s.npy#1" in Path("r.json").read_text()


def test_an_archives_extra_arrays_are_named_and_never_loaded():
    np.savez("a.npz", x=STACK[1], label=np.array([{"pickled": True}]))
    np.savez("b.npz", data=STACK[2], label=3)
    np.savez("c.npz", left=STACK[0], right=STACK[1])
    assert numbers(["a.npz", "b.npz"]) == [1, 2]
    assert "takes data (as x), and not label" in load("b.npz")[2]
    with pytest.raises(TracediffError, match="gives left, right"):
        load("c.npz")


@pytest.mark.parametrize(
    ("shape", "wanted", "words"),
    [
        ((7, 2**25), X, "Wrong shape"),
        ((1, 2**30), spec("x", 1, None), "limit of 2.0 GB"),
        ((2**27, 2), X, "at most"),
    ],
)
def test_a_huge_array_is_refused_before_it_is_unpacked(shape, wanted, words):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with zipfile.ZipFile("a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.filelist[0].file_size += 4 * shape[0] * shape[1]
    tracemalloc.start()
    with pytest.raises(TracediffError, match=words):
        load("a.npz", (wanted,))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000


@pytest.mark.parametrize("suffix", [".raw", ".bin"])
@pytest.mark.parametrize("grey", [False, True])
def test_a_raw_picture_is_read_in_the_layout_that_it_has(suffix, grey):
    for image in sorted((CLASSIFIER / "images").iterdir())[:8]:
        last = np.float32(Image.open(image).convert("L" if grey else "RGB").convert("RGB"))[None, :48]
        first = last.transpose(0, 3, 1, 2)
        for stored, wanted in ((last, first), (first, first), (first, last), (last, last)):
            stored.tofile(f"a{suffix}")
            (feed,), _, said = load(f"a{suffix}", (spec("x", *wanted.shape),))
            np.testing.assert_array_equal(feed["x"], wanted)
            assert ("transposed" in said, bool(said)) == (stored is not wanted,) * 2


def test_a_raw_file_that_shows_no_layout_is_read_as_it_is_with_a_warning(random):
    noise = np.float32(random.normal(size=(1, 3, 8, 8)))
    noise.tofile("a.raw")
    (feed,), _, said = load("a.raw", (spec("x", 1, 3, 8, 8),))
    np.testing.assert_array_equal(feed["x"], noise)
    assert "If it is NHWC" in said


@pytest.mark.filterwarnings("error")
def test_an_images_further_frames_are_named_and_pillow_stays_quiet():
    picture = Image.new("P", (2, 2))
    picture.putpalette(bytes(6))
    picture.save("a.png", transparency=b"\x80\x40")
    picture.save("b.tif", save_all=True, append_images=[picture])
    said = load(["a.png", "b.tif"], (spec("x", 1, 2, 2, 3, dtype=np.uint8),))[2]
    assert said.endswith("were put on white. Only the first frame of b.tif was read.")


def test_values_that_overflow_the_inputs_type_are_warned_of():
    assert "input-overflow" in warned({"x": np.float32([[1e6, 0]])}, (spec("x", 1, 2, dtype=np.float16),))


@pytest.fixture
def dumped(random):
    """A model, its input, and a dump that lacks the tensor whose values are returned."""
    write_model("m.onnx", "g (float[1,2,600] x) => (float[1,2,600] y) { mid = Tanh(x) y = Neg(mid) }")
    np.save("x.npy", x := np.float32(random.normal(size=(1, 2, 600))))
    Path("d").mkdir()
    np.save("d/y.npy", -np.tanh(x))
    return np.tanh(x)


def test_unread_inputs_are_named_when_both_sides_are_dumps(dumped):
    Path("in").mkdir()
    Path("x.npy").rename("in/x.npy")
    Path("in/z.gif").touch()
    assert "unread-files" in warning_codes(tracediff.compare("d", "d", "in", "m.onnx"))


def lines_of(values):
    return "\n".join(map(str, values.ravel()))


TEXTS = {
    "comment": lambda v: f"# 1x2x600\n{lines_of(v)}\n# end",
    "title": lambda v: f"Layer mid, 1200 values\nshape=(1, 2, 600)\n\n{lines_of(v)}".replace("\n", "\r\n"),
    "list": lambda v: str(v.tolist()),
    "list of scalars": lambda v: str(list(v.ravel())),
    "print": lambda v: np.array2string(v, threshold=v.size),
    "repr": lambda v: f"array({np.array2string(v, threshold=v.size, separator=', ')},\n dtype=float32)",
    "torch": lambda v: f"tensor({v.tolist()}, device='cuda:0', grad_fn=<TanhBackward0>)",
}


@pytest.mark.parametrize("form", TEXTS)
def test_a_text_tensor_may_have_a_header_or_brackets(dumped, form):
    Path("d/mid.txt").write_bytes(TEXTS[form](dumped).encode())
    np.testing.assert_allclose(tracediff.open_trace("d", "m.onnx").read("mid"), dumped, atol=1e-6)
    report = tracediff.compare("m.onnx", "d", "x.npy")
    assert (report.warnings, [item.reason for item in report.unmatched if "fused" in item.reason]) == ([], [])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("mid.txt", lambda v: str(v).encode()),  # with "..." for most of it
        ("output_0.txt", lambda v: lines_of(v).encode("utf-16")),
        ("mid.txt", lambda v: b""),
        ("mid.dat", lambda v: v.tobytes()),
    ],
)
def test_a_tensor_file_that_cannot_be_read_is_named(dumped, name, content):
    Path("d", name).write_bytes(content(dumped))
    report = tracediff.compare("m.onnx", "d", "x.npy")
    assert (warning_codes(report), name in report.warnings[0].message) == ({"unread-files"}, True)


def test_an_npz_whose_offsets_point_before_its_start_is_refused_by_name():
    np.savez("a.npz", x=np.zeros((1, 2), np.float32))
    content = bytearray(Path("a.npz").read_bytes())
    content[-3] = 1  # the highest byte of the directory's offset
    Path("a.npz").write_bytes(content)
    with pytest.raises(TracediffError, match=r"a\.npz is not a whole"):
        load("a.npz")
