"""Recognise what each output is, unless the user says.

A kind follows from the graph, names, shapes and what holds on every sample, so the samples' order cannot change it.
Where only the values can tell, it is a guess, which the samples then confirm together or not.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from tracediff.base.arrays import Array, Shape, Tensors, is_numeric, shape_text
from tracediff.base.errors import TracediffError, first_few
from tracediff.graph.ops import CONVERSIONS, LINEAR_OPS, MOVES, float_op
from tracediff.graph.topology import Topology
from tracediff.judging.detections import find_head_axis

KINDS = ("classes", "mask", "detections", "heatmap", "landmarks", "embedding", "sound", "values", "state")
CLASSES, MASK, DETECTIONS, HEATMAP, LANDMARKS, EMBEDDING, SOUND, VALUES, STATE = KINDS
SQUASHING = {"Softmax", "LogSoftmax", "Sigmoid"}
CHOOSING = {"ArgMax", "ArgMin", "TopK"}
COMPARING = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
PASSING = MOVES | CONVERSIONS | {"Cast"}

# Whole words of a name, each also with a final "s".
_WORDS = {
    CLASSES: "logit|(log)?prob|probabilit(y|ies)|class(es|ification)?|cls|label|softmax",
    MASK: "mask|seg|segment(ation)?",
    DETECTIONS: "b?box(es)?|det|detection",
    HEATMAP: "heat ?map|hm",
    LANDMARKS: "landmark|landm|key ?point|kpt|kps",
    EMBEDDING: "emb|embed(ding)?|hidden state|feat(ure)?|pooler|sentence|descriptor|latent",
    SOUND: "audio|wav|wave(form)?|pcm",
    VALUES: "depth|disparity|flow|image|img|mel|coord(inate)?|regress(ion|or)?|alpha|matte",
}
SCORE_WORDS = "score|conf(idence)?"
_CACHE_WORDS = "present|past|(kv)?cache|kv|key value"
_STATE_WORDS = "state|mem(ory)?|hidden|cell|[hc]n?"
_USUAL_EMBEDDING_WIDTHS = {64, 128, 192, 256, 384, 512, 768, 1024, 1280, 2048}
_POOLING = {"GlobalAveragePool", "GlobalMaxPool", "AveragePool", "ReduceMean", "Flatten", "Gather"}
_RELABELLING = {"Add", "Sub", "Gather", "LabelEncoder", "ArrayFeatureExtractor"}
_SCALING = {"Mul", "Div", "Add", "Clip", "Round", "Floor", "Ceil"}
_MAP_HEADS = {"Conv", "ConvTranspose", "Resize", "Upsample"}
_SMALLEST_MAP = 8  # pixels a side
_SHORTEST_SOUND = 1024  # values
_SMALLEST_VOCABULARY = 1000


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
    """Give the kinds that the user states, and the outputs that the user wants judged."""
    stated, named = dict[str, str](), set[str]()
    for choice in choices:
        if not (names := list(filter(choice.matches, kinds))):
            hint = f" A kind is one of {', '.join(KINDS)}." if "=" in choice.glob else ""
            raise TracediffError(
                f"--judge {choice.glob!r} matches none of the outputs: {first_few(kinds, 8)}.{hint}"
            )
        stated |= dict.fromkeys(names, choice.kind) if choice.kind else {}
        named = named - set(names) if choice.kind == STATE else named | set(names)
    wanted = [name for name in kinds if (name in named if named else stated.get(name) != STATE)]
    return stated, wanted or list(kinds)


def check_choice(name: str, kind: str, values: Array) -> None:
    """Refuse a kind that these values cannot have."""
    is_real = values.dtype.kind == "f"
    needs = {
        MASK: ("two axes or more", values.ndim > 1),
        HEATMAP: ("real values with four axes", is_real and values.ndim == 4),
        LANDMARKS: ("real values for several points", is_real and values.size >= 4),
        EMBEDDING: ("rows of real values", is_real and values.ndim > 0 and values.shape[-1] > 1),
        SOUND: ("a row of values", is_numeric(values) and values.size > 1),
    }
    need, is_met = needs.get(kind, ("", True))
    if not is_met:
        raise TracediffError(
            f"--judge {name}={kind} needs {need}, but {name} is {values.dtype}, {shape_text(values.shape)}. "
            "Choose another kind, or leave it out."
        )


def has_word(name: str, words: str) -> bool:
    """Match whole words, however the name joins them: "flower_logits" and "topLogits2" hold "logit", and no "flow"."""
    text = " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
    return bool(re.search(rf"\b({words})s?\b", text))


def recognise_kinds(topology: Topology, outputs: Tensors, feed: Tensors) -> dict[str, str]:
    """Give every output a kind. `outputs` and `feed` are the reference's, on any one sample."""
    kinds = {name: STATE if has_word(name, _CACHE_WORDS) else VALUES for name in topology.outputs}
    kinds |= {name: _recognise(topology, name, values, feed) for name, values in outputs.items()}
    free = {name: values for name, values in outputs.items() if kinds[name] != STATE and is_numeric(values)}
    for name, values in free.items():
        beside = [other for other in free if other != name and are_rows_of(free[other], values)]
        has_scores = any(
            find_final_op(topology, other) in SQUASHING or has_word(other, f"{SCORE_WORDS}|logit")
            for other in beside
        )
        is_unnamed_box = kinds[name] == VALUES and values.size >= 4 * _SMALLEST_MAP**2 and has_scores
        if values.shape[-1:] == (4,) and (kinds[name] == DETECTIONS or is_unnamed_box):
            kinds |= dict.fromkeys([name, *beside], DETECTIONS)
        elif _is_centre_map(topology, name, free, feed):
            kinds[name] = HEATMAP
    return kinds


def guess_kind(topology: Topology, name: str, values: Array, feed: Tensors) -> str | None:
    """For plain values, the kind that they have as well if they turn out to be confident."""
    final = find_final_op(topology, name)
    if values.dtype.kind != "f" or not values.ndim or not values.size:
        return None
    if _is_map(topology, values, feed):
        classes = values.shape[find_class_axis(topology, name, values)] if values.ndim > 3 else 1
        is_head = final in _MAP_HEADS and classes not in (1, 3)  # three channels are a picture
        is_named = has_word(name, f"{_WORDS[CLASSES]}|{SCORE_WORDS}")
        return MASK if final == "Sigmoid" or is_head or is_named else None
    has_classes = values.shape[-1] > 1 and (_is_linear(topology, name) or has_word(name, SCORE_WORDS))
    return CLASSES if final == "Sigmoid" or has_classes or has_word(name, _WORDS[CLASSES]) else None


def are_rows_of(values: Array, boxes: Array) -> bool:
    """Whether the values have an entry or a row for each box."""
    return boxes.ndim > 1 and boxes.shape[:-1] in (values.shape, values.shape[:-1])


def find_maps_beside(topology: Topology, heat: str, outputs: Tensors) -> list[str]:
    """Find the maps of sizes and offsets that are read at a heat map's peaks."""

    def find_grid(name: str) -> Shape:
        axis = find_class_axis(topology, name, outputs[name])
        return tuple(np.delete(outputs[name].shape, axis))

    return [
        name
        for name, values in outputs.items()
        if name != heat
        and values.ndim == 4
        and values.dtype.kind == "f"
        and find_grid(name) == find_grid(heat)
        if find_final_op(topology, name) not in SQUASHING and not _find_named(name) & {VALUES, MASK, HEATMAP}
    ]


def holds_labels(topology: Topology, name: str, values: Array) -> bool:
    """Whether a value is right or wrong, and not near or far as those of a picture or a sound are."""
    final = find_final_op(topology, find_label_source(topology, name))
    if values.dtype.kind == "f":
        return final in ("ArgMax", "ArgMin")
    if final in CHOOSING | COMPARING or values.dtype.kind not in "iu":
        return True
    node = topology.producers.get(topology.origin(name, MOVES))
    is_rounded = node is not None and node.op == "Cast" and final in _SCALING
    return not is_rounded and (values.itemsize > 2 or bool(_find_named(name) & {CLASSES, MASK}))


def find_label_source(topology: Topology, output: str) -> str:
    """Look past what renumbers or names the labels of an ArgMax."""
    tensor = output
    while (node := topology.producers.get(tensor)) and node.op in PASSING | _RELABELLING:
        if len(operands := topology.operands(node)) != 1:
            break
        tensor = operands[0]
    return tensor if topology.op(tensor) in ("ArgMax", "ArgMin") else output


def find_final_op(topology: Topology, output: str) -> str | None:
    """The last operator that computes, as a float one."""
    op = topology.op(topology.origin(output, PASSING))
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


def _find_named(name: str) -> set[str]:
    return {kind for kind, words in _WORDS.items() if has_word(name, words)}


def _recognise(topology: Topology, name: str, values: Array, feed: Tensors) -> str:
    named, final = _find_named(name), find_final_op(topology, name)
    ops = {float_op(node.op) for node in topology.upstream([name], ())[0]}
    if not is_numeric(values):
        return CLASSES
    if "NonMaxSuppression" in ops:
        return DETECTIONS
    if has_word(name, _CACHE_WORDS) or _is_fed_back(topology, name, values, feed):
        return STATE
    is_map = _is_map(topology, values, feed)
    if holds_labels(topology, name, values):
        source = find_final_op(topology, find_label_source(topology, name))
        is_chosen = source in CHOOSING or named & {CLASSES, MASK} or values.dtype.kind == "b"
        return VALUES if not is_chosen else MASK if is_map and source != "TopK" else CLASSES
    if _is_sound(values, feed, ops, named) and final not in SQUASHING:
        return SOUND
    if values.dtype.kind != "f" or not values.ndim:
        return VALUES
    if _holds_boxes(topology, name, values):
        return DETECTIONS
    if not values.size:
        return VALUES
    if not is_map:
        return _recognise_rows(topology, name, values, ops)
    if HEATMAP in named and values.ndim == 4:
        return HEATMAP
    is_named = MASK in named or (CLASSES in named and final != "Sigmoid")
    return MASK if final in ("Softmax", "LogSoftmax") or (is_named and VALUES not in named) else VALUES


def _recognise_rows(topology: Topology, name: str, values: Array, ops: set[str]) -> str:
    named, final = _find_named(name), find_final_op(topology, name)
    if (width := values.shape[find_class_axis(topology, name, values)]) < 2:
        return VALUES
    if final != "Sigmoid" and (final in SQUASHING or CLASSES in named):
        return CLASSES
    if LANDMARKS in named:
        return LANDMARKS
    if final == "Sigmoid" or values.ndim > 3 or named == {VALUES}:
        return VALUES
    is_head = _is_linear(topology, name) and not _POOLING.isdisjoint(ops)
    is_normalised = final == "LayerNormalization" or np.allclose(
        np.linalg.norm(values, axis=-1), 1, atol=0.001
    )
    if EMBEDDING in named or is_normalised or (is_head and width in _USUAL_EMBEDDING_WIDTHS):
        return EMBEDDING
    is_vocabulary = width in (1000, 1001) or (width > _SMALLEST_VOCABULARY and "Gather" in ops)
    return CLASSES if is_head and is_vocabulary else VALUES


def _is_linear(topology: Topology, name: str) -> bool:
    node = topology.producers.get(topology.origin(name, PASSING))
    tensors = [name, *(topology.operands(node) if node and node.op == "Add" else ())]
    return len(tensors) <= 2 and any(find_final_op(topology, tensor) in LINEAR_OPS for tensor in tensors)


def _is_map(topology: Topology, values: Array, feed: Tensors) -> bool:
    """Whether the values lie on a grid. With no axis for channels, it must have an input's proportions."""
    sides = [size for size in values.shape if size >= _SMALLEST_MAP]
    if len(sides) < 2 or (topology.nodes and not any("Conv" in node.op for node in topology.nodes)):
        return False
    sizes = [given.shape[2:] for given in feed.values() if is_numeric(given) and given.ndim == 4]
    is_plane = any(height * values.shape[-1] == width * values.shape[-2] for height, width in sizes)
    return values.ndim > 3 or is_plane or values.dtype.kind != "f"


def _is_centre_map(topology: Topology, name: str, outputs: Tensors, feed: Tensors) -> bool:
    """Whether these are scores on a coarse grid, with sizes or offsets beside them, as in CenterNet."""
    values = outputs[name]
    if values.ndim != 4 or find_final_op(topology, name) != "Sigmoid" or _find_named(name) & {VALUES, MASK}:
        return False
    cells = values.size // max(1, values.shape[find_class_axis(topology, name, values)])
    is_coarse = any(is_numeric(given) and given.size >= 16 * cells >= 256 for given in feed.values())
    return is_coarse and bool(find_maps_beside(topology, name, outputs))


def _is_sound(values: Array, feed: Tensors, ops: set[str], named: set[str]) -> bool:
    """Whether this is one or two long rows, and named as sound, or filtered from sound, or made by a vocoder."""
    length = max(values.shape, default=0)
    if length < _SHORTEST_SOUND or values.size > 2 * length:
        return False
    if named:
        return SOUND in named
    alike = [name for name, given in feed.items() if is_numeric(given) and length in given.shape]
    return any(SOUND in _find_named(name) for name in alike) if alike else "ConvTranspose" in ops


def _is_fed_back(topology: Topology, name: str, values: Array, feed: Tensors) -> bool:
    if len(topology.outputs) < 2:
        return False
    fed = {n: v for n, v in feed.items() if n != next(iter(feed)) and is_numeric(v) and v.dtype.kind == "f"}
    node = topology.producers.get(topology.origin(name, PASSING))
    if node and node.op == "Concat" and values.ndim > 2 and topology.origin(node.inputs[0], PASSING) in fed:
        return True
    twins = [n for n, given in fed.items() if given.shape == values.shape]
    # A result can have a state's shape. Unless the names tell them apart, the result is the first output.
    states = [output for output in topology.outputs if has_word(output, _STATE_WORDS)] or topology.outputs[1:]
    has_twin = any(
        has_word(twin, _STATE_WORDS) or (len(name) > 2 and twin[:-1] == name[:-1]) for twin in twins
    )
    return name in states and has_twin and not _find_named(name)


def _holds_boxes(topology: Topology, name: str, values: Array) -> bool:
    is_named = DETECTIONS in _find_named(name)
    if values.ndim not in (2, 3):
        return False
    if is_named and 4 <= values.shape[-1] <= 7:
        return True
    if (axis := find_head_axis(values)) is None:
        return False
    is_in_pixels, has_anchors = values.take(range(4), axis).max() > 2, values.size >= 256 * values.shape[axis]
    if not topology.nodes:
        return is_named or bool(is_in_pixels and has_anchors)
    weighted = {node.outputs[0] for node in topology.nodes if topology.has_weights(node)}
    decoder = {float_op(node.op) for node in topology.upstream([name], weighted)[0]}
    is_joined = find_final_op(topology, name) == "Concat" and bool(decoder & (SQUASHING | CHOOSING))
    return is_joined and bool(is_in_pixels or has_anchors or is_named)
