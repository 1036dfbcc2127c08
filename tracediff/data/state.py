"""Pair the outputs of a model that runs in a loop with the inputs that they feed at the next step."""

import re
from collections.abc import Sequence

from tracediff.base.errors import TracediffError, first_few
from tracediff.graph.model import InputSpec, Model
from tracediff.graph.ops import MOVES

NO_STATE = "none"

# The words by which exports tell a state's input from its output.
_MARK = re.compile("past|prev|present|new|next|updated|this|in|out|input|output|[rion]")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_LETTER_STATE = re.compile(r"([hc])[n0]")


def pair_state(model: Model, stated: Sequence[str] = ()) -> dict[str, str]:
    """Give each state's input by its output. What the user `stated`, as OUT=IN or "none", takes the place of it all."""
    if stated:
        return {} if [text.lower() for text in stated] == [NO_STATE] else _check(model, stated)
    if len(model.inputs) < 2 or len(model.outputs) < 2:
        return {}
    data, *inputs = model.inputs
    pairs = dict[str, str]()
    for spec in [*inputs, data]:
        twins = [
            own.name for own in model.outputs if _fits(model, own, spec) and _has_name_of(own.name, spec.name)
        ]
        if len(twins) == 1 and twins[0] not in pairs and _is_read(model, spec.name, twins[0]):
            pairs[twins[0]] = spec.name
    # A result often has the shape of the data, so neither the first input nor the first output goes by shape alone.
    for spec in (spec for spec in inputs if spec.name not in pairs.values() and spec.shape != data.shape):
        free = (own for own in model.outputs[1:] if own.name not in pairs and _fits(model, own, spec))
        for output in (own.name for own in free if _has_size_of(own, spec)):
            if _is_read(model, spec.name, output) and output in model.topology.downstream([data.name]):
                pairs[output] = spec.name
                break
    return pairs if len(pairs) < min(len(model.inputs), len(model.outputs)) else {}


def _has_name_of(output: str, name: str) -> bool:
    ours, theirs = (split_name(text) for text in (output, name))
    return ours == theirs and any(not word.isdecimal() for word in ours)


def split_name(name: str) -> list[str]:
    words = [
        word.lower() for word in _WORD.findall(_LETTER_STATE.sub(r"\1", name) if len(name) == 2 else name)
    ]
    return [word for at, word in enumerate(words) if not _MARK.fullmatch(word) or _is_stem(words, at)]


def _is_stem(words: list[str], at: int) -> bool:
    """As the r of r1i."""
    return at == 0 and words[0] == "r" and len(words) > 1 and words[1].isdecimal()


def _fits(model: Model, output: InputSpec, spec: InputSpec) -> bool:
    """A cache that grows is no such state: --generate runs those."""
    if spec.dtype is None or output.dtype != spec.dtype or spec.shape is None:
        return False
    node = model.topology.producers.get(model.topology.origin(output.name, MOVES))
    if (
        None in spec.shape
        and node
        and (node.op.endswith("Attention") or (node.op == "Concat" and spec.name in node.inputs))
    ):
        return False
    if output.shape is None:
        return True
    sizes = zip(output.shape, spec.shape, strict=False)
    return len(output.shape) == len(spec.shape) and all(a == b or None in (a, b) for a, b in sizes)


def _has_size_of(output: InputSpec, spec: InputSpec) -> bool:
    """Whether shapes alone are evidence: both are known, but for a batch, and hold more than one real number."""
    shapes = output.shape or (), spec.shape or ()
    is_known = all(shape.count(None) < 2 and any((size or 1) > 1 for size in shape) for shape in shapes)
    return is_known and spec.dtype is not None and spec.dtype.kind == "f"


def _is_read(model: Model, name: str, output: str) -> bool:
    """Whether the input `name` reaches some other output, so that it carries something from step to step."""
    return not model.topology.downstream([name]).isdisjoint(set(model.topology.outputs) - {output})


def _check(model: Model, stated: Sequence[str]) -> dict[str, str]:
    inputs, outputs = ({spec.name: spec for spec in specs} for specs in (model.inputs, model.outputs))
    pairs = dict[str, str]()
    for text in stated:
        ends = ((text[:at].strip(), text[at + 1 :].strip()) for at, sign in enumerate(text) if sign == "=")
        output, name = next(((a, b) for a, b in ends if a in outputs and b in inputs), ("", ""))
        if not output:
            raise TracediffError(
                f"--state takes OUTPUT=INPUT, or {NO_STATE} alone, but found {text!r}. The outputs are "
                f"{first_few(outputs, 8)}, and the inputs {first_few(inputs, 8)}."
            )
        if output in pairs or name in pairs.values():
            raise TracediffError(f"--state names {output} or {name} twice. Give each output one input.")
        if not _fits(model, outputs[output], inputs[name]):
            raise TracediffError(
                f"--state cannot feed {outputs[output]} to {inputs[name]}, which needs the same type and shape at "
                "every step. For a cache that grows, use --generate."
            )
        pairs[output] = name
    return pairs
