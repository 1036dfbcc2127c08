"""Recognise what each output is, from the graph, its name and its values, unless the user says."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from tracediff.base.arrays import Array, Tensors, is_numeric
from tracediff.base.errors import TracediffError, first_few
from tracediff.base.metrics import channel_rows
from tracediff.graph.ops import CONVERSIONS, LINEAR_OPS, MOVES, float_op
from tracediff.graph.topology import Topology
from tracediff.judging.detections import find_head_axis

KINDS = CLASSES, MASK, DETECTIONS, EMBEDDING, VALUES, STATE = (
    "classes",
    "mask",
    "detections",
    "embedding",
    "values",
    "state",
)
SQUASHING = {"Softmax", "LogSoftmax", "Sigmoid"}
_PASSING = MOVES | CONVERSIONS | {"Cast"}
# The first that matches counts, so that "last_hidden_state" is no state and "mask_logits" no list of classes.
_NAMED = {
    EMBEDDING: "embed|hidden_state|feature|pooler|sentence|descriptor|latent",
    VALUES: "depth|dispar|flow|image|img|audio|wave|mel|heatmap|keypoint|landmark|coord|regress|alpha|matte",
    DETECTIONS: "box|detect|^dets?$",
    MASK: "mask|seg",
    CLASSES: "logit|prob|class|label|score",
}

_STATE = re.compile(r"state|mem|hidden|cell|(?<![a-z])[hc]n?(?![a-z])")
_USUAL_EMBEDDING_WIDTHS = {64, 128, 192, 256, 384, 512, 768, 1024, 1280, 2048}
_POOLING = {"GlobalAveragePool", "GlobalMaxPool", "AveragePool", "ReduceMean", "Flatten", "Gather"}
_RELABELLING = {"Add", "Sub", "Gather", "LabelEncoder", "ArrayFeatureExtractor"}
_SMALLEST_MASK = 8  # pixels a side


@dataclass(frozen=True)
class Choice:
    """One `--judge GLOB[=KIND]`."""

    glob: str
    kind: str | None = None

    def matches(self, output: str) -> bool:
        return output == self.glob or fnmatchcase(output, self.glob)


def parse_choices(given: str | Sequence[str] | Mapping[str, str | None] | None) -> tuple[Choice, ...]:
    if isinstance(given, Mapping):
        given = [f"{glob}={kind}" if kind else glob for glob, kind in given.items()]
    texts = [given] if isinstance(given, str) else given or ()
    if not isinstance(texts, Sequence) or not all(isinstance(text, str) for text in texts):
        raise TracediffError(
            f"judge takes text such as 'logits=classes', or a list of it, but found {given!r}."
        )
    parts = [(text, *text.rpartition("=")) for text in texts]
    return tuple(
        Choice(glob.strip(), kind.strip().lower()) if glob and kind.strip().lower() in KINDS else Choice(text)
        for text, glob, _, kind in parts
    )


def apply_choices(kinds: dict[str, str], choices: Sequence[Choice]) -> tuple[dict[str, str], list[str]]:
    """Give each output's kind, and the outputs that are judged."""
    kinds, named = dict(kinds), set[str]()
    for choice in choices:
        if not (names := list(filter(choice.matches, kinds))):
            hint = f" A kind is one of {', '.join(KINDS)}." if "=" in choice.glob else ""
            raise TracediffError(
                f"--judge {choice.glob!r} matches none of the outputs: {first_few(kinds, 8)}.{hint}"
            )
        kinds |= {name: choice.kind or kinds[name] for name in names}
        named = named - set(names) if choice.kind == STATE else named | set(names)
    judged = [name for name in kinds if (name in named if named else kinds[name] != STATE)]
    return kinds, judged or list(kinds)


def recognise_kinds(topology: Topology, outputs: Tensors, feed: Tensors) -> dict[str, str]:
    """`outputs` and `feed` are the reference's, on one sample."""
    kinds = {name: _recognise(topology, name, values, feed) for name, values in outputs.items()}
    boxes = [
        v.shape[:-1] for name, v in outputs.items() if kinds[name] == DETECTIONS and v.shape[-1:] == (4,)
    ]
    # Scores and classes belong to the boxes beside them.
    beside = (name for name, values in outputs.items() if values.shape in boxes or values.shape[:-1] in boxes)
    return kinds | dict.fromkeys(beside, DETECTIONS)


def is_named_as_cache(output: str) -> bool:
    return bool(
        re.search("(?<![a-z])(presents?|pasts?|caches?|kv)(?![a-z])|key_values|kvcache", output.lower())
    )


def find_label_source(topology: Topology, output: str) -> str:
    """Look past what renumbers or names the labels of an ArgMax."""
    tensor = output
    while (node := topology.producers.get(tensor)) and node.op in _PASSING | _RELABELLING:
        if len(operands := topology.operands(node)) != 1:
            break
        tensor = operands[0]
    return tensor if topology.op(tensor) in ("ArgMax", "ArgMin") else output


def find_final_op(topology: Topology, output: str) -> str | None:
    """The last operator that computes, as a float one."""
    op = topology.op(topology.origin(output, _PASSING))
    return op and float_op(op)


def find_class_axis(topology: Topology, tensor: str, values: Array) -> int:
    node = topology.producers.get(topology.origin(tensor, CONVERSIONS | {"Cast", "Identity"}))
    if node and "Softmax" in node.op and node.axis is not None and -values.ndim <= node.axis < values.ndim:
        return node.axis % values.ndim
    if values.ndim == 4 and not topology.nodes:
        return 1
    axis = topology.channel_axis(tensor) % max(1, values.ndim)
    long_axes = [n for n, size in enumerate(values.shape) if size > 1]
    return long_axes[0] if len(long_axes) == 1 and long_axes[0] else axis


def _recognise(topology: Topology, name: str, values: Array, feed: Tensors) -> str:
    if not is_numeric(values):
        return VALUES
    named = next((kind for kind, words in _NAMED.items() if re.search(words, name.lower())), None)
    ops, final = {node.op for node in topology.upstream([name], ())[0]}, find_final_op(topology, name)
    if "NonMaxSuppression" in ops:
        return DETECTIONS
    if _is_state(topology, name, values, feed, named):
        return STATE
    is_map = sum(size >= _SMALLEST_MASK for size in values.shape) >= 2 and any(
        "Conv" in op for op in ops or ["Conv"]
    )
    if values.dtype.kind != "f" or final == "ArgMax":
        final = find_final_op(topology, find_label_source(topology, name))
        is_label = (
            final in ("ArgMax", "ArgMin", "TopK") or named in (CLASSES, MASK) or values.dtype.kind == "b"
        )
        return VALUES if not is_label else MASK if is_map and final != "TopK" else CLASSES
    if not values.size or not values.ndim or named == VALUES:
        return VALUES
    if _is_detector(topology, name, values, named):
        return DETECTIONS
    if _is_plane(values, feed) and final in ("Conv", "ConvTranspose", "Resize", "Sigmoid"):
        return (
            MASK
            if named == CLASSES or _is_mask(topology, name, values, values.reshape(-1, 1), named)
            else VALUES
        )
    rows = channel_rows(values, find_class_axis(topology, name, values)).T
    if is_map and values.ndim >= 4:
        return MASK if _is_mask(topology, name, values, rows, named) else VALUES
    if rows.shape[1] < 2 or final == "Sigmoid":
        return VALUES
    if final in SQUASHING or named == CLASSES:
        return CLASSES if values.ndim < 4 or final in SQUASHING or len(rows) == len(values) else VALUES
    is_unit_length = np.allclose(np.linalg.norm(rows, axis=1), 1, atol=0.01)
    if values.ndim < 4 and (named == EMBEDDING or is_unit_length or final == "LayerNormalization"):
        return EMBEDDING
    return _recognise_linear_head(topology, name, rows, ops) if values.ndim < 4 else VALUES


def _is_plane(values: Array, feed: Tensors) -> bool:
    """Whether the values are a picture with no axis for channels, in the proportions of an input."""
    sizes = [given.shape[2:] for given in feed.values() if is_numeric(given) and given.ndim == 4]
    if values.ndim not in (2, 3) or min(values.shape[-2:]) < _SMALLEST_MASK:
        return False
    return any(height * values.shape[-1] == width * values.shape[-2] for height, width in sizes)


def _is_state(topology: Topology, name: str, values: Array, feed: Tensors, named: str | None) -> bool:
    if is_named_as_cache(name):
        return True
    fed = {n: v for n, v in feed.items() if n != next(iter(feed)) and is_numeric(v) and v.dtype.kind == "f"}
    node = topology.producers.get(topology.origin(name, _PASSING))
    if node and node.op == "Concat" and values.ndim > 2 and topology.origin(node.inputs[0], _PASSING) in fed:
        return True
    twins = [n for n, given in fed.items() if given.shape == values.shape]
    # A result can have a state's shape. Unless the names tell them apart, the result is the first output.
    states = [output for output in topology.outputs if _STATE.search(output.lower())] or topology.outputs[1:]
    is_fed_back = any(_STATE.search(n.lower()) or (not fed[n].any() and n[0] == name[0]) for n in twins)
    return name in states and is_fed_back and named is None and len(topology.outputs) > 1


def _is_detector(topology: Topology, name: str, values: Array, named: str | None) -> bool:
    if values.ndim not in (2, 3):
        return False
    if named == DETECTIONS and 4 <= values.shape[-1] <= 7:
        return True
    axis = find_head_axis(values) if find_final_op(topology, name) == "Concat" else None
    if axis is None:
        return False
    is_in_pixels, has_anchors = values.take(range(4), axis).max() > 2, values.size >= 256 * values.shape[axis]
    return bool(is_in_pixels) or has_anchors or named == DETECTIONS


def _is_mask(topology: Topology, name: str, values: Array, rows: Array, named: str | None) -> bool:
    final, classes = find_final_op(topology, name), rows.shape[1]
    if classes == 1:
        is_decided = final == "Sigmoid" and float(np.mean(np.abs(values - 0.5) > 0.4)) > 0.9
        return named == MASK or is_decided
    if final == "Sigmoid" or final in SQUASHING or named in (MASK, CLASSES):
        return final != "Sigmoid"
    # With no word for it, take logits that are confident and form regions. Three channels are a picture.
    labels = values.argmax(find_class_axis(topology, name, values))
    is_head = final in ("Conv", "ConvTranspose", "Resize", "Upsample") and len(topology.outputs) <= 2
    forms_regions = float(np.mean(labels[..., 1:] == labels[..., :-1])) > 0.9
    return is_head and classes != 3 and classes <= 200 and forms_regions and _find_confidence(rows) > 0.8


def _recognise_linear_head(topology: Topology, name: str, rows: Array, ops: set[str]) -> str:
    """Tell a classifier's last layer from an embedding's or a regression's, where the name does not."""
    node = topology.producers.get(topology.origin(name, _PASSING))
    tensors = [name, *(topology.operands(node) if node and node.op == "Add" else ())]
    is_linear = len(tensors) <= 2 and any(find_final_op(topology, n) in LINEAR_OPS for n in tensors)
    width, is_pooled = rows.shape[1], not _POOLING.isdisjoint(ops)
    if width in _USUAL_EMBEDDING_WIDTHS and is_pooled:
        return EMBEDDING
    is_vocabulary = width >= 1000 and is_pooled
    is_signed = rows.min() < 0
    is_offset = rows.max() < -np.ptp(rows) < 0  # as a language model's logits are, and hardly any regression
    is_confident = _find_confidence(rows) > (min(0.5, 3 / width) if is_pooled else 0.95)
    return CLASSES if is_linear and (is_vocabulary or is_offset or (is_signed and is_confident)) else VALUES


def _find_confidence(logits: Array) -> float:
    """The top class's probability in the median row."""
    return float(np.median(1 / np.exp(logits - logits.max(axis=1, keepdims=True), dtype=float).sum(axis=1)))
