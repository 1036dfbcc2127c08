"""Ruin any one part of a sound candidate's outputs, and `ok` must go. Make a harmless change, and it must stay."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pytest

from tracediff.graph.topology import Node, Topology
from tracediff.judging.judge import make_judge
from tracediff.judging.padding import Padding
from tracediff.judging.score import pool

SAMPLES = 32
FEED = {"x": np.ones((1, 3, 64, 64), np.float32)}


@dataclass
class Job:
    ops: dict[str, str]  # for each output, the operators that lead to it
    kind: str  # of the first output
    draw: Callable  # from a random generator to one sample's outputs
    axis: int | None = -1  # of the columns, if each is read
    harmless: list[Callable] = field(default_factory=list)  # each changes one array


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def softmax(values):
    return np.exp(values) / np.exp(values).sum(-1, keepdims=True)


def draw_logits(random, shape=(1, 10)):
    return random.normal(size=shape) + 8 * np.eye(shape[-1])[random.integers(shape[-1], size=shape[:-1])]


def draw_regions(random):
    """A background, a large region, and a speck of six pixels."""
    labels, (top, left) = np.zeros((1, 32, 32), int), random.integers(0, 12, 2)
    labels[0, top : top + 14, left : left + 14], labels[0, 29:31, left : left + 3] = 1, 2
    return labels


def draw_mask_logits(random):
    return np.moveaxis(8 * np.eye(3)[draw_regions(random)] + random.normal(size=(1, 32, 32, 3)) / 2, -1, 1)


def draw_objects(random, count=5):
    """Small boxes far from the corner, as two corners; their scores; and their classes."""
    corners = 100 * random.permutation(36)[:count, None] // [6, 1] % 600 + random.uniform(0, 40, (count, 2))
    boxes = np.hstack([corners, corners + random.uniform(15, 40, (count, 2))])
    return boxes, random.uniform(0.6, 0.95, count), random.integers(3, size=count)


def draw_anchors(random):
    boxes, scores, classes = draw_objects(random)
    corners, table = random.uniform(0, 600, (300, 2)), random.uniform(0, 0.02, (300, 3))
    anchors, rows = np.hstack([corners, corners + 30]), random.permutation(300)[:5]
    anchors[rows], table[rows, classes] = boxes, scores
    return anchors, table


def draw_raw_head(random, points=0):
    anchors, table = draw_anchors(random)
    centres, sizes = (anchors[:, :2] + anchors[:, 2:]) / 2, anchors[:, 2:] - anchors[:, :2]
    keypoints = [centres + sizes * random.uniform(-0.5, 0.5, (300, 2)) for _ in range(points)]
    return np.hstack([centres, sizes, table, *keypoints]).T[None]


def draw_final_outputs(random):
    boxes, scores, classes = draw_objects(random)
    return [boxes, scores, classes, random.uniform(0.1, 0.9, (5, 1))]


def draw_heat(random, channels):
    grid, peaks = np.indices((16, 16)), random.integers(2, 14, (channels, 2, 1, 1))
    return 0.9 * np.exp(-((grid - peaks) ** 2).sum(axis=1) / 4)[None]


def draw_face(random):
    shape = np.random.default_rng(0).uniform(-1, 1, (1, 20, 2))
    return random.uniform(100, 1000, 2) + 20 * shape + random.normal(size=shape.shape)


def draw_sound(random):
    times = np.arange(4096)
    return sum(np.sin(random.uniform(0.1, 1) * times + random.uniform(0, 6)) for _ in range(3))[None] / 4


def reverse_rows(values):
    return values[::-1]


JOBS = {
    "logits": Job({"logits": "Gemm"}, "classes", lambda r: [draw_logits(r)], harmless=[lambda v: v + 0.05]),
    "probabilities": Job({"y": "Gemm Softmax"}, "classes", lambda r: [softmax(draw_logits(r))]),
    "unnamed classes": Job({"y": "GlobalAveragePool Gemm"}, "classes", lambda r: [draw_logits(r) + 100]),
    "tokens": Job({"logits": "MatMul"}, "classes", lambda r: [draw_logits(r, (1, 8, 40)) - 100]),
    "labels": Job({"y": "ArgMax"}, "classes", lambda r: [r.integers(1, 20, size=(1, 8))], axis=None),
    "several labels": Job({"y": "Gemm Sigmoid"}, "values", lambda r: [sigmoid(2 * draw_logits(r) - 8)]),
    "mask": Job({"logits": "Conv"}, "mask", lambda r: [draw_mask_logits(r)], axis=1),
    "mask of labels": Job({"y": "Conv ArgMax"}, "mask", lambda r: [draw_regions(r)], axis=None),
    "regression": Job({"y": "Relu Gemm"}, "values", lambda r: [r.normal([1e5, 0, 0], [40, 1, 0.01], (1, 3))]),
    "picture": Job({"y": "Conv"}, "values", lambda r: [r.uniform(size=(1, 3, 16, 16))], axis=1),
    "integer picture": Job(
        {"y": "Conv Mul Cast"},
        "values",
        lambda r: [r.integers(1, 255, size=(1, 3, 16, 16), dtype=np.uint8)],
        axis=1,
        harmless=[lambda v: v + 1],
    ),
    "embedding": Job({"embedding": "Gemm"}, "embedding", lambda r: [r.normal(3, 1, (1, 64))], axis=None),
    "landmarks": Job({"landmarks": "Gemm"}, "landmarks", lambda r: [draw_face(r)]),
    "sound": Job(
        {"y": "ConvTranspose Tanh"},
        "sound",
        lambda r: [draw_sound(r)],
        axis=None,
        harmless=[np.negative, lambda v: np.roll(v, 1)],
    ),
    "heat maps": Job({"heatmaps": "Conv"}, "heatmap", lambda r: [draw_heat(r, 5)], axis=1),
    "centres and sizes": Job(
        {"a": "Conv Sigmoid", "b": "Conv"},
        "heatmap",
        lambda r: [draw_heat(r, 2), r.normal(2, 0.5, (1, 2, 16, 16))],
        axis=1,
    ),
    "raw head": Job({"y": "Conv Sigmoid Concat"}, "detections", lambda r: [draw_raw_head(r)], axis=1),
    "pose head": Job(
        {"y": "Conv Sigmoid Concat"}, "detections", lambda r: [draw_raw_head(r, points=4)], axis=1
    ),
    "boxes and scores": Job(
        {"a": "Conv Concat", "b": "Conv Sigmoid"}, "detections", lambda r: [v[None] for v in draw_anchors(r)]
    ),
    "after NMS": Job(
        dict.fromkeys(["boxes", "scores", "labels", "distance"], "Conv NonMaxSuppression Gather"),
        "detections",
        draw_final_outputs,
        harmless=[reverse_rows],
    ),
    "after TopK": Job(
        {"y": "Conv TopK Concat"},
        "detections",
        lambda r: [np.column_stack(draw_objects(r))[None]],
        harmless=[lambda v: v[:, ::-1]],
    ),
    "state": Job(
        {"y": "Gemm Tanh", "present": "Gemm"}, "values", lambda r: list(r.normal(size=(2, 1, 8))), axis=None
    ),
}


class Mutations:
    """A job's reference, and a candidate that is sound until it is changed."""

    def __init__(self, job):
        self.random = np.random.default_rng(0)
        drawn = [dict(zip(job.ops, job.draw(self.random), strict=True)) for _ in range(SAMPLES)]
        self.reference = {name: np.array([own[name] for own in drawn]) for name in job.ops}
        self.reference = {n: np.float32(v) if v.dtype.kind == "f" else v for n, v in self.reference.items()}
        nodes = []
        for name, ops in job.ops.items():
            tensors = ["x", *(f"{name}{n}" for n in range(ops.count(" "))), name]
            nodes += [Node("", op, (tensors[n],), (tensors[n + 1],)) for n, op in enumerate(ops.split())]
        self.topology = Topology(tuple(nodes), ("x",), tuple(job.ops))
        self.judge = self.make_judge(first=0)

    def make_judge(self, first):
        return make_judge(self.topology, (), {n: v[first] for n, v in self.reference.items()}, FEED)

    def score(self, **changed):
        """Each array holds all samples."""
        sides = self.reference, self.reference | changed
        return pool(
            self.judge.score(*({name: v[n] for name, v in side.items()} for side in sides), Padding())
            for n in range(SAMPLES)
        )


def list_ruins(job, values):
    """Give each ruin of one output a name. `values` holds all samples."""

    def change(where, new):
        changed = values.copy()
        changed[where] = new
        return changed

    yield "all zeros", np.zeros_like(values)
    yield "the input ignored", change(..., values[0])
    if values.dtype.kind == "f":
        yield "one NaN", change((0,) * values.ndim, np.nan)
    if job.axis is not None and values.ndim > 2:
        for column in range(values.shape[axis := job.axis % (values.ndim - 1) + 1]):
            where = (*[slice(None)] * axis, column)
            yield f"column {column} at its lowest", change(where, values.min(initial=0))
            yield f"column {column} of another sample", change(where, np.roll(values[where], 1, axis=0))
    if values.dtype.kind == "i":
        for label in np.unique(values)[1:]:
            yield f"class {label} lost", change(values == label, values.min())


@pytest.mark.parametrize("name", JOBS)
def test_the_kind_is_the_same_whichever_sample_comes_first(name):
    mutations = Mutations(JOBS[name])
    first, score = next(iter(JOBS[name].ops)), mutations.score()
    assert {mutations.make_judge(n).find_kind(first, score) for n in range(SAMPLES)} == {JOBS[name].kind}


@pytest.mark.parametrize("name", JOBS)
def test_no_ruin_of_an_output_a_column_or_a_class_is_sound(name):
    mutations = Mutations(job := JOBS[name])
    passed = [
        f"{output}: {ruin}"
        for output, values in mutations.reference.items()
        for ruin, changed in list_ruins(job, values)
        if mutations.score(**{output: changed}).is_sound
    ]
    assert passed == []


@pytest.mark.parametrize("name", JOBS)
def test_no_ruin_of_one_sample_is_sound(name):
    mutations = Mutations(JOBS[name])
    for sample in mutations.random.permutation(SAMPLES)[:3]:
        changed = {output: values.copy() for output, values in mutations.reference.items()}
        for values in changed.values():
            values[sample] = 0
        assert not mutations.score(**changed).is_sound


@pytest.mark.parametrize("name", ["picture", "embedding", "sound"])
def test_loud_samples_do_not_hide_a_quiet_one(name):
    mutations = Mutations(JOBS[name])
    ((output, values),) = mutations.reference.items()
    values[7] /= 300
    assert not mutations.score(**{output: np.round(values * 32) / 32}).is_sound


@pytest.mark.parametrize("name", ["raw head", "pose head", "boxes and scores", "after TopK", "landmarks"])
def test_a_step_that_is_fine_for_the_picture_is_coarse_for_small_objects(name):
    mutations = Mutations(JOBS[name])
    output, values = next(iter(mutations.reference.items()))
    rounded = np.where(values > 3, np.round(values / 6) * 6, values)
    assert np.sum(values**2) > 10**3.5 * np.sum((rounded - values) ** 2)
    assert not mutations.score(**{output: rounded}).is_sound


@pytest.mark.parametrize("name", JOBS)
def test_no_harmless_change_raises_an_alarm(name):
    mutations = Mutations(job := JOBS[name])

    def add_noise(values):
        """1% of each column's spread, or a third of a pixel. Whole numbers stay."""
        axis = (job.axis or -1) % (values.ndim - 1) + 1
        spread = values.std(tuple(np.delete(range(values.ndim), axis)), keepdims=True)
        noise = np.minimum(spread / 100, 0.3) * mutations.random.normal(size=values.shape)
        return np.where(values == np.rint(values), values, values + noise).astype(values.dtype)

    changes = [add_noise, *(lambda values, f=f: np.array(list(map(f, values))) for f in job.harmless)]
    for change in changes:
        score = mutations.score(**{output: change(values) for output, values in mutations.reference.items()})
        assert score.is_sound, score.figures[score.worst]


@pytest.mark.parametrize("name", ["logits", "regression", "raw head", "after NMS", "heat maps", "sound"])
def test_the_figure_falls_steadily_as_the_error_grows(name):
    mutations = Mutations(JOBS[name])
    output, values = next(iter(mutations.reference.items()))
    noise = np.float32(mutations.random.normal(size=values.shape) / 2000)
    figures = [mutations.score(**{output: values + noise * 2**step}).snr_db for step in range(5)]
    assert np.diff(figures) == pytest.approx(-6, abs=1)
