"""Find the positions that an attention mask leaves out. They count nowhere."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from tracediff.base.arrays import Array, Shape, Tensors, is_numeric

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


def find_padding(feed: Tensors) -> Padding:
    tables = {name: v for name, v in feed.items() if is_numeric(v) and v.ndim == 2}
    masks = []
    for name, values in tables.items():
        if "mask" not in name.lower() or not np.isin(values, (0, 1)).all():
            continue
        real = values == (0 if "pad" in name.lower() else 1)  # PyTorch's key_padding_mask is inverted
        if real.all() or not real.any() or np.diff(real).sum(axis=1).max() > 2:
            continue  # padding lies at the ends
        # With a cache, the mask covers the past too, and the new tokens are its last.
        lengths = {v.shape[1] for v in tables.values() if v.dtype.kind in "iu" and len(v) == len(real)}
        masks += [real[:, -length:] for length in sorted({real.shape[1], *lengths}, reverse=True) if length]
    return Padding(tuple(mask for mask in masks if not mask.all()))
