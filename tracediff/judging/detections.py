"""Read a detector's outputs as boxes, scores and classes, and find the reference's detections again."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, Shape
from tracediff.judging.agreement import Agreement, count_kept

# What the columns of a packed row can hold: box, score, class, or image in the batch. The commonest come first.
_PACKED_ROWS = ("bbbbs", "bbbbsc", "bbbbcs", "csbbbb", "ibbbbcs", "icsbbbb", "ibbbbsc", "bbbbssc")
_MOST_DETECTIONS = 300  # in one sample, as detectors themselves allow
_APART = 1e6  # more than any class number
_SLACK = 0.8  # of the least score: a detection that slips just under the threshold is not lost


class Detections(NamedTuple):
    boxes: Array  # a row for each: two corners, or a centre and a size
    scores: Array
    classes: Array  # distinct for each image of a batch

    def take(self, rows: Array) -> "Detections":
        return Detections(*(column[rows] for column in self))


class Matches(NamedTuple):
    agreement: Agreement
    reference: Detections  # those found again, row by row
    candidate: Detections
    rows: Array  # for each side, where its outputs hold those
    counts: tuple[int, int]  # of rows in each side's outputs


def match_detections(
    reference: Sequence[Array], candidate: Sequence[Array], is_final: bool
) -> Matches | None:
    """Match by class and an IoU of 0.5. None if the outputs cannot be read as detections.

    Unless the model `is_final`, having chosen its detections itself, the confident ones are chosen here.
    """
    if any(one.ndim != other.ndim for one, other in zip(reference, candidate, strict=True)):
        return None
    if not (both := _decode(reference, candidate, is_final)):
        return None
    first, second = both
    like = first.boxes if len(first.boxes) else second.boxes
    are_corners = bool((like[:, 2:] < like[:, :2]).sum() <= 0.05 * len(like))
    if is_final:
        used = [
            np.abs(side.boxes).sum(axis=1) != 0 for side in both
        ]  # rows of zeros fill an output of fixed size
        pairs = _pair_greedily(_overlaps(first, second, are_corners) * np.outer(*used))
        agreement = count_kept("detection", len(pairs), used[0].sum(), added=int(used[1].sum()) - len(pairs))
    else:
        wanted, offered = (_suppress(side, are_corners) for side in both)
        near = [side.take(side.scores >= _SLACK * thresholds.LEAST_SCORE) for side in both]
        found = _overlaps(wanted, near[1], are_corners).any(axis=1).sum()
        added = int((~_overlaps(offered, near[0], are_corners).any(axis=1)).sum())
        pairs, agreement = [], count_kept("detection", found, len(wanted.boxes), added=added)
    rows = np.array(pairs, int).reshape(-1, 2).T
    return Matches(
        agreement, first.take(rows[0]), second.take(rows[1]), rows, (len(first.boxes), len(second.boxes))
    )


def match_indices(reference: Array, candidate: Array) -> Agreement:
    """Compare the rows of indices that NonMaxSuppression selected, as sets."""
    first, second = ({*map(tuple, side.reshape(-1, 3).tolist())} for side in (reference, candidate))
    return count_kept("detection", len(first & second), len(first), added=len(second - first))


def find_head_axis(values: Array) -> int | None:
    """In a head that packs each anchor's box and class scores, as YOLO's does, the axis that holds them."""
    for axis in sorted((1, 2), key=values.shape.__getitem__) if values.ndim == 3 and values.size else ():
        boxes, scores = np.split(values, [4], axis)
        if scores.size and scores.min() >= 0 and scores.max() <= 1 and boxes.mean() > scores.mean():
            return axis
    return None


def _decode(
    reference: Sequence[Array], candidate: Sequence[Array], is_final: bool
) -> list[Detections] | None:
    """The reference's values say what each output or column holds, for both sides."""
    sides = reference, candidate
    floats = [n for n, values in enumerate(reference) if values.dtype.kind == "f" and values.ndim > 1]
    boxes = [n for n in floats if reference[n].shape[-1] == 4]
    # The scores of four classes have that shape too.
    if (box := min(boxes, key=lambda n: np.abs(reference[n]).max(initial=0) <= 1, default=None)) is not None:
        return _decode_apart(sides, box)
    for n in floats:
        rows = [side[n].reshape(-1, side[n].shape[-1]).astype(float) for side in sides]
        is_packed = is_final or reference[n].shape[-1] == 6
        if is_packed and (layout := _find_layout(rows[0] if len(rows[0]) else rows[1])):
            return [
                _unpack(table, layout, _number_images(s[n].shape[:-1]))
                for table, s in zip(rows, sides, strict=True)
            ]
        if (axis := find_head_axis(reference[n])) and reference[n].shape == candidate[n].shape:
            return _decode_head([np.moveaxis(side[n], axis, -1) for side in sides])
    return None


def _decode_apart(sides: tuple[Sequence[Array], Sequence[Array]], box: int) -> list[Detections]:
    """Boxes, scores and classes are outputs of their own."""
    shapes = [side[box].shape[:-1] for side in sides]
    boxes = [side[box].reshape(-1, 4).astype(float) for side in sides]
    scores, classes = [np.ones(len(rows)) for rows in boxes], [np.zeros(len(rows)) for rows in boxes]
    for n, pair in reversed(list(enumerate(zip(*sides, strict=True)))):
        if n == box or not len(boxes[0]):
            continue
        if all(v.size == len(rows) and v.ndim for v, rows in zip(pair, boxes, strict=True)):
            columns = [values.ravel().astype(float) for values in pair]
            scores, classes = (scores, columns) if _are_whole(columns[0]) else (columns, classes)
        elif pair[0].dtype.kind == "f" and [values.shape[:-1] for values in pair] == shapes:
            tables = _to_probabilities([v.reshape(-1, v.shape[-1]).astype(float) for v in pair])
            scores = [table.max(axis=1) for table in tables]
            classes = [table.argmax(axis=1) for table in tables]
    images = map(_number_images, shapes)
    return [Detections(b, s, c + i) for b, s, c, i in zip(boxes, scores, classes, images, strict=True)]


def _decode_head(heads: list[Array]) -> list[Detections]:
    tables = [head.reshape(-1, head.shape[-1]).astype(float) for head in heads]
    # Where a score for "any object" comes first, the class scores are high even on the background.
    has_objectness = tables[0].shape[1] > 5 and np.median(tables[0][:, 5:].max(axis=1)) > 0.1 > np.median(
        tables[0][:, 4]
    )
    scores = [t[:, 4:5] * t[:, 5:] if has_objectness else t[:, 4:] for t in tables]
    images = _number_images(heads[0].shape[:-1])
    return [
        Detections(t[:, :4], s.max(axis=1), s.argmax(axis=1) + images)
        for t, s in zip(tables, scores, strict=True)
    ]


def _to_probabilities(tables: list[Array]) -> list[Array]:
    """Turn logits into probabilities, and silence a class that stands for the background."""
    like = tables[0]
    commonest = np.bincount(like.argmax(axis=1))
    has_background = (
        like.shape[1] > 1 and commonest.max() > len(like) / 2 and np.median(like.max(axis=1)) > 0.5
    )
    if like.min() < 0 or like.max() > 1:
        tables = [
            np.exp(t - np.logaddexp.reduce(t, axis=1, keepdims=True))
            if has_background
            else 1 / (1 + np.exp(-t))
            for t in tables
        ]
    return (
        [table * (np.arange(like.shape[1]) != commonest.argmax()) for table in tables]
        if has_background
        else tables
    )


def _find_layout(rows: Array) -> str | None:
    def fits(role: str, column: Array) -> bool:
        return role in "bx" or (
            bool(((column >= 0) & (column <= 1)).all()) if role == "s" else _are_whole(column)
        )

    width = rows.shape[1]
    layouts = [layout for layout in _PACKED_ROWS if len(layout) == width]
    layouts += [
        layout.ljust(width, "x") for layout in ("bbbbsc", "bbbbs") if width > 7
    ]  # keypoints, or a mask's weights
    return next((layout for layout in layouts if all(map(fits, layout, rows.T))), None)


def _unpack(rows: Array, layout: str, images: Array) -> Detections:
    boxes, scores, classes, image = (rows[:, [role == wanted for role in layout]] for wanted in "bsci")
    return Detections(
        boxes, scores.prod(axis=1), np.rint(classes.sum(axis=1) + _APART * image.sum(axis=1)) + images
    )


def _number_images(shape: Shape) -> Array:
    """For each row, an offset that keeps the classes of its image apart from those of other images."""
    return _APART * (np.arange(math.prod(shape)) // max(1, shape[-1]))


def _are_whole(values: Array) -> bool:
    return bool((values == np.rint(values)).all())


def _overlaps(first: Detections, second: Detections, are_corners: bool) -> Array:
    """The IoU of each pair, or zero where the classes differ or it is too low."""
    one, other = (
        b if are_corners else np.hstack([b[:, :2] - b[:, 2:] / 2, b[:, :2] + b[:, 2:] / 2])
        for b in (first.boxes, second.boxes)
    )
    one, other = one[:, np.newaxis], other[np.newaxis]
    shared = (
        (np.minimum(one[..., 2:], other[..., 2:]) - np.maximum(one[..., :2], other[..., :2])).clip(0).prod(-1)
    )
    areas = sum((boxes[..., 2:] - boxes[..., :2]).prod(-1) for boxes in (one, other))
    ious = np.where((one == other).all(-1), 1, np.nan_to_num(shared / (areas - shared)))
    return ious * ((ious >= thresholds.SAME_BOX_IOU) & (first.classes[:, np.newaxis] == second.classes))


def _pair_greedily(overlaps: Array) -> list[tuple[int, int]]:
    """Pair rows with columns, the best overlap first, and each only once."""
    pairs, taken = dict[int, int](), set[int]()
    for row, column in sorted(np.argwhere(overlaps).tolist(), key=lambda at: -overlaps[tuple(at)]):
        if row not in pairs and column not in taken:
            pairs[row] = column
            taken.add(column)
    return list(pairs.items())


def _suppress(found: Detections, are_corners: bool) -> Detections:
    """Non-maximum suppression of the confident detections."""
    best = np.argsort(-found.scores)[: 4 * _MOST_DETECTIONS]
    found = found.take(best[found.scores[best] >= thresholds.LEAST_SCORE])
    overlaps, kept = _overlaps(found, found, are_corners), list[int]()
    for row in range(len(overlaps)):
        if not overlaps[row, kept].any():
            kept.append(row)
    return found.take(np.array(kept[:_MOST_DETECTIONS], int))
