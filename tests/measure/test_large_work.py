"""Many samples, and tensors that do not fit in memory together."""

import numpy as np
import pytest
from graph_pairs import W, write_pair
from hypothesis import given
from hypothesis import strategies as st
from support import CLASSIFIER, feeds, leader, naive_snr, plain_outputs, write_model

import tracediff
from tracediff.backends.session import Session
from tracediff.base import thresholds
from tracediff.base.arrays import Spool
from tracediff.base.resources import split_into_chunks
from tracediff.cli import console
from tracediff.data.inputs import files
from tracediff.experiments.injection import Injection

SOUND = "a = MatMul(x, u) b = Relu(a) c = MatMul(b, v) y = MatMul(c, w)"
ROUNDED = SOUND.replace(
    "c = MatMul(b, v)", "q = QuantizeLinear(b, step) d = DequantizeLinear(q, step) c = MatMul(d, v)"
)
BROKEN_CLASSIFIER = CLASSIFIER / "float.onnx", CLASSIFIER / "int8_broken.onnx"


@pytest.fixture
def models(tmp_path):
    return write_pair(tmp_path, "float[64,16] y", SOUND, ROUNDED, step=np.float32(0.025))


def make_samples(count, random):
    return [{"x": np.float32(random.standard_normal((64, 16)))} for _ in range(count)]


def test_a_fault_that_shows_on_two_of_a_thousand_samples_is_found(models, random):
    samples = make_samples(1000, random)
    for rare in (417, 900):
        samples[rare]["x"][0] = 30 * W["u"][:, 0]
    report = tracediff.compare(*models, samples)
    assert leader(report) == ("localized", "b", "clipping")
    assert report.verdict.summary.startswith("2 of 1,000 samples fail")
    assert {entry["sample"] for entry in report.to_dict()["worst_samples"][:2]} == {"#417", "#900"}
    assert (report.run["samples"], report.run["traced_samples"]) == (1000, 64)
    oracle = naive_snr(*(plain_outputs(model, samples)[0] for model in models))
    assert report.verdict.snr_db < report.outputs[0].snr_db == pytest.approx(oracle, abs=0.01)


def test_a_sound_model_stays_sound_when_only_some_samples_are_traced(models, random, tmp_path, cli):
    np.save(tmp_path / "x.npy", [feed["x"] for feed in make_samples(40, random)])
    whole, part = (tracediff.compare(*models, tmp_path / "x.npy", diagnose=count) for count in (None, 5))
    assert (part.verdict.status, part.verdict.snr_db) == ("ok", pytest.approx(whole.verdict.snr_db))
    assert part.worst_samples[0] == whole.worst_samples[0]
    printed = cli("compare", *models, "-i", tmp_path / "x.npy", "--diagnose", "5").prose
    assert "All 40 samples were judged, and 5 of them traced" in printed


@pytest.mark.parametrize(("diagnose", "opening"), [(None, "Tried:"), (8, "Tried on 8 samples:")])
def test_a_remedy_says_if_it_was_tried_on_only_some_samples(diagnose, opening):
    report = tracediff.compare(
        *BROKEN_CLASSIFIER, CLASSIFIER / "images", preprocessing="imagenet", diagnose=diagnose
    )
    assert opening in report.verdict.summary
    assert opening in report.layers.advice.iloc[0]


@pytest.mark.parametrize("count", [0, -1, 2.5, "all"])
def test_a_wrong_number_to_diagnose_is_refused(models, random, count):
    with pytest.raises(tracediff.TracediffError, match="diagnose"):
        tracediff.compare(*models, make_samples(1, random), diagnose=count)


def test_each_image_is_decoded_once(monkeypatch):
    decoded, load = [], files.load_image
    monkeypatch.setattr(files, "load_image", lambda path, *rest: decoded.append(path) or load(path, *rest))
    images = sorted((CLASSIFIER / "images").iterdir())[:4]
    tracediff.compare(*BROKEN_CLASSIFIER, images, preprocessing="imagenet")
    assert sorted(decoded) == images


def test_pieces_run_each_node_once(monkeypatch, tmp_path):
    counts, start = [], Session.__init__

    def count_convolutions(self, model, *rest, **named):
        counts.append(sum(node.op == "Conv" for node in model.topology.nodes))
        start(self, model, *rest, **named)

    monkeypatch.setattr(Session, "__init__", count_convolutions)
    options = tracediff.RunOptions(max_memory="1MB")
    tracediff.dump(CLASSIFIER / "float.onnx", feeds(CLASSIFIER, 2), tmp_path / "t", options=options)
    pieces = [count for count in counts if count < max(counts)]  # the others are of the whole model
    assert len(pieces) > 3
    assert sum(pieces) == max(counts)


def test_one_sample_in_pieces_gives_the_same_report():
    whole, pieces = (
        tracediff.compare(
            *BROKEN_CLASSIFIER, feeds(CLASSIFIER, 1), options=tracediff.RunOptions(max_memory=limit)
        )
        for limit in (None, "4MB")
    )
    assert leader(pieces) == leader(whole)
    assert pieces.layers.to_csv(float_format="%.2f") == whole.layers.to_csv(float_format="%.2f")


def test_a_cause_is_named_in_a_tensor_too_large_to_examine_whole(tmp_path, random):
    clipped = SOUND.replace("b = Relu(a)", "q = QuantizeLinear(a, step) b = DequantizeLinear(q, step)")
    wide = {
        "u": np.float32(random.normal(0, 0.25, (16, 32))),
        "v": np.float32(random.normal(0, 0.2, (32, 16))),
    }
    x = np.float32(random.standard_normal((40_000, 16)))
    x[12_345] *= 300
    paths = [
        write_model(
            tmp_path / name,
            f"g (float[n,16] x) => (float[n,16] y) {{ {body} }}",
            step=np.float32(0.03),
            **W | wide,
        )
        for name, body in (("f.onnx", SOUND), ("q.onnx", clipped))
    ]
    assert leader(tracediff.compare(*paths, {"x": x})) == ("localized", "b", "clipping")


def test_few_outputs_are_tried_on_many_samples_whatever_the_work(monkeypatch, tmp_path, random):
    monkeypatch.setattr(thresholds, "TRIED_WORK", 1)
    ends = [body.replace("y =", "z =") + " y = ReduceMean(z)" for body in (SOUND, ROUNDED)]
    models = write_pair(tmp_path, "float[1,1] y", *ends, step=np.float32(0.002))
    verdict = tracediff.compare(*models, make_samples(20, random)).verdict
    assert (verdict.culprits, "Checked by a run:" in verdict.summary) == (["b"], True)


def test_a_figure_from_few_values_is_called_rough(tmp_path, random):
    ends = [body.replace("y =", "z =") + " m = ReduceMean(z) y = Mul(m, gain)" for body in (SOUND, ROUNDED)]
    ends[1] = ends[1].replace("gain", "off")
    numbers = {"step": np.float32(0.002), "gain": np.float32(1), "off": np.float32(1.04)}
    report = tracediff.compare(
        *write_pair(tmp_path, "float[1,1] y", *ends, **numbers), make_samples(20, random)
    )
    assert "On only 20 values, luck" in report.verdict.summary


def test_the_shares_of_slight_errors_follow_from_half_of_the_spans(monkeypatch, tmp_path, random):
    body = " ".join(f"t{n + 1} = Add(t{n}, k{n})" for n in range(40)).replace("t0", "x")
    graph, shape = f"g (float[128,64] x) => (float[128,64] y) {{ {body} y = Mul(t40, gains) }}", (128, 64)
    gains = np.float32(random.uniform(0.1, 2, 64))
    errors = {
        f"k{n}": np.float32(random.standard_normal(shape) * (np.arange(64) == n) / 30) for n in range(40)
    }
    sides = {name: 0 * error for name, error in errors.items()}, errors
    models = [write_model(tmp_path / f"{n}.onnx", graph, gains=gains, **k) for n, k in enumerate(sides)]
    runs, score = [], Injection.score
    monkeypatch.setattr(Injection, "score", lambda self, layers: runs.append(layers) or score(self, layers))
    shares = tracediff.compare(*models, [{"x": np.float32(random.standard_normal(shape))}]).layers
    energies = {f"t{n + 1}": np.sum(np.float64(errors[f"k{n}"] * gains) ** 2) for n in range(40)}
    expected = {name: energy / sum(energies.values()) for name, energy in energies.items()}
    assert shares.set_index("tensor").share[list(expected)].to_dict() == pytest.approx(expected, abs=0.01)
    assert sum(len(layers) > 1 for layers in runs) < 20


def test_rationed_experiments_keep_the_culprit_and_the_remedy(monkeypatch):
    whole = tracediff.compare(*BROKEN_CLASSIFIER, feeds(CLASSIFIER, 8))
    for ration in ("INJECTED_WORK", "SPLITTING_WORK", "SECOND_LOOK_WORK"):
        monkeypatch.setattr(thresholds, ration, 1)
    rationed = tracediff.compare(*BROKEN_CLASSIFIER, feeds(CLASSIFIER, 8))
    assert (leader(rationed), rationed.remedies) == (leader(whole), whole.remedies)


@given(
    st.lists(st.integers(0, 50), min_size=1, max_size=30),
    st.integers(1, 100),
    st.randoms(use_true_random=False),
)
def test_chunks_keep_the_order_and_the_limit(counts, most, random):
    sizes = {f"t{place}": count for place, count in enumerate(counts)}
    sources = {f"t{place}": [f"t{random.randrange(place)}"] for place in range(1, len(counts))}
    chunks = split_into_chunks(sizes, most, sources)
    assert [name for chunk in chunks for name in chunk] == list(sizes)
    assert all(len(chunk) == 1 or 0 <= sum(map(sizes.get, chunk)) <= most for chunk in chunks)


def test_a_chunk_ends_where_little_is_handed_on():
    sizes = {"a": 40, "narrow": 1, "b": 40, "c": 40}
    sources = {"narrow": ["a"], "b": ["narrow"], "c": ["b"]}
    assert split_into_chunks(sizes, 100, sources) == [["a", "narrow"], ["b", "c"]]


def test_a_spool_gives_back_what_it_had_no_room_for(random):
    arrays = [random.normal(size=(90, 70)).astype(kind).T for kind in ("f4", "f8", "i4", "f4")]
    spool = Spool(30_000)
    for kept, array in zip([spool.keep(array) for array in arrays], arrays, strict=True):
        np.testing.assert_array_equal(kept(), array, strict=True)


def test_long_work_logs_its_progress_without_a_terminal(models, cli, monkeypatch):
    assert "progress" not in cli("compare", *models, "--random", "2").err
    monkeypatch.setattr(console, "_LOGGED_EVERY_S", 0)
    assert "progress: Comparing, 1 of 2" in cli("compare", *models, "--random", "2").err
