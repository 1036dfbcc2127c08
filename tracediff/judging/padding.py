"""Find the positions that an attention mask leaves out. They count nowhere."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tracediff.base.arrays import Array, Shape, Tensors, is_numeric
from tracediff.graph.topology import Topology

AnswerLengths = Mapping[tuple[int, ...], int]  # by a sample's tokens: how many of the last predict its answer


@dataclass(frozen=True, eq=False)
class Padding:
    """The padding of one sample."""

    masks: tuple[Array, ...] = ()  # each by batch and token, and true at real tokens
    answer: range | None = None  # in generation, the positions whose outputs are read

    def with_answer(self, feed: Tensors, answers: AnswerLengths) -> "Padding":
        rows = (tuple(values.flat) for values in feed.values() if answers and np.ndim(values) in (1, 2))
        tokens = next(filter(answers.__contains__, rows), None)
        return replace(self, answer=range(len(tokens))[-answers[tokens] :]) if tokens else self

    def cut_prompt(self, outputs: Tensors) -> Tensors:
        """Leave out what a decoder predicts within its prompt. Unlike padding, its layers still count there."""
        if not (answer := self.answer):
            return outputs
        return outputs | {
            name: values[..., answer.start :, :]
            for name, values in outputs.items()
            if np.shape(values)[:-1] in ((1, answer.stop), (answer.stop,))
        }

    def find_real(self, shape: Shape, channel_axis: int | None = -1) -> Array | None:
        """Mark the real tokens in a tensor of `shape`, so that it broadcasts. None if it holds no padding.

        Of attention scores only the queries are marked, since a score for a padded key can leak into real tokens.
        """
        axes = [a for a in range(len(shape)) if channel_axis is None or a != channel_axis % len(shape)]
        for mask in self.masks:
            batch, length = mask.shape
            if len(shape) == 2 and shape[0] == mask.size and 0 in axes:
                return mask.reshape(-1, 1)
            fitting = [a for a in axes if shape[a] == length and (batch == 1 or (a and shape[0] == batch))]
            if fitting:
                axis = fitting[-1 if len(shape) == 4 else 0]  # heads come before tokens
                return mask.reshape([length if a == axis else 1 if a else batch for a in range(len(shape))])
        return None


def find_padding(feed: Tensors, topology: Topology) -> Padding:
    """A name is not enough: the mask must reach attention, or the tokens that it hides must all be one filler."""
    tables = {name: v for name, v in feed.items() if is_numeric(v) and v.ndim == 2}
    masks = []
    for name, values in list_masks(feed).items():
        tokens = [v for v in tables.values() if v.dtype.kind in "iu" and v.max(initial=0) > 1]
        # PyTorch's padding masks mark the padding and Keras' the tokens. Both usually pad at the end.
        readings = (
            [values == values[0, 0], values != values[0, 0]] if "pad" in name.lower() else [values == 1]
        )
        confirmed = [real for real in readings if any(_hides_filler(real, ids) for ids in tokens)]
        real = (confirmed or readings)[0]
        is_one_run = (np.diff(real.astype(int), prepend=0) == 1).sum(axis=1).max() == 1
        if is_one_run and (confirmed or reaches_attention(topology, name)):
            # With a cache, the mask covers the past too, and the new tokens are its last.
            lengths = {v.shape[1] for v in tables.values() if v.dtype.kind in "iu" and len(v) == len(real)}
            masks += [
                real[:, -length:] for length in sorted({real.shape[1], *lengths}, reverse=True) if length
            ]
    return Padding(tuple(mask for mask in masks if not mask.all()))


def list_masks(feed: Tensors) -> Tensors:
    """List the inputs that may mark padding."""
    named = {name: v for name, v in feed.items() if "mask" in name.lower() and is_numeric(v) and v.size}
    return {
        name: values for name, values in named.items() if values.ndim == 2 and np.isin(values, (0, 1)).all()
    }


def reaches_attention(topology: Topology, tensor: str) -> bool:
    ops = {topology.op(name) or "" for name in topology.downstream([tensor]) - {tensor}}
    return any("Softmax" in op or "Attention" in op for op in ops)


def _hides_filler(real: Array, tokens: Array) -> bool:
    if len(tokens) != len(real) or not 0 < tokens.shape[1] <= real.shape[1]:
        return False
    return len(np.unique(tokens[~real[:, -tokens.shape[1] :]])) == 1
