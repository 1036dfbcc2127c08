"""Read a detector's outputs as boxes, scores and classes, and find the reference's detections again."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, Shape
from tracediff.judging.agreement import Agreement, count_kept

Sides = Mapping[str, tuple[Array, Array]]  # each output of the reference and of the candidate

# What the columns of a packed row can hold: box, score, class, or image in the batch. The commonest come first.
_PACKED_ROWS = ("bbbbs", "bbbbsc", "bbbbcs", "csbbbb", "ibbbbcs", "icsbbbb", "ibbbbsc", "bbbbssc")
MOST_DETECTIONS = 300  # in one sample, as detectors themselves allow
_APART = 1e6  # more than any class number
_SLACK = 0.5  # of the least score: a detection that stays above it has only just missed the cut
_NEAR_CUT = 0.05  # from the other side's lowest score: a detection that close may just have missed its cut
_PEAK_REACH = 2.75  # cells; boxes of this reach overlap by half if their peaks are neighbours


class Detections(NamedTuple):
    """Each array has a row for each detection or anchor."""

    boxes: Array  # two corners
    scores: Array  # a column for each class, or only one
    classes: Array  # distinct for each image of a batch
    extras: dict[str, Array]  # by output: whatever else each has, such as keypoints or a distance

    @property
    def best(self) -> Array:
        return self.scores.max(axis=1)

    def take(self, rows: Array) -> "Detections":
        extras = {name: values[rows] for name, values in self.extras.items()}
        return Detections(self.boxes[rows], self.scores[rows], self.classes[rows], extras)


def find_head_axis(values: Array) -> int | None:
    """In a head that packs each anchor's box and then its scores, as YOLO's does, find the axis that holds them."""
    for axis in sorted((1, 2), key=values.shape.__getitem__) if values.ndim == 3 and values.size else ():
        boxes, score, _ = np.split(values, [4, 5], axis)
        if score.size and _are_scores(score) and boxes.mean() > score.mean():
            return axis
    return None


def decode(sides: Sides, is_final: bool) -> list[Detections] | None:
    """Read both sides, in the layout that the reference's values show. The output for boxes comes first."""
    if any(first.ndim != second.ndim for first, second in sides.values()):
        return None
    tables = [name for name, (values, _) in sides.items() if values.dtype.kind == "f" and values.ndim > 1]
    boxes = [name for name in tables if sides[name][0].shape[-1] == 4]
    # The scores of four classes have that shape too.
    if box := min(boxes, key=lambda name: _are_scores(sides[name][0]), default=None):
        return _add_outputs([_unpack(values, "bbbb", box) for values in sides[box]], sides, box, is_final)
    for name in tables:
        first, second = sides[name]
        if (is_final or first.shape[-1] == 6) and (layout := _find_layout(first if first.size else second)):
            return _add_outputs(
                [_unpack(values, layout, name) for values in sides[name]], sides, name, is_final
            )
        if (axis := find_head_axis(first)) and first.shape == second.shape:
            both = _decode_head([np.moveaxis(values, axis, -1) for values in sides[name]], name)
            return _add_outputs(both, sides, name, is_final)
    return None


def decode_heat_map(sides: Sides, axes: Mapping[str, int]) -> tuple[list[Detections], list[Detections]]:
    """Read each cell as a row, with no box; and each peak as a detection. The heat map comes first."""
    (heat, *others), cells, peaks = sides, [], []
    like = sides[heat][0]
    for side in (0, 1):
        maps = {name: np.moveaxis(pair[side], axes[name], -1) for name, pair in sides.items()}
        scores = 1 / (1 + np.exp(-maps[heat])) if like.min() < -1 else maps[heat] / max(1, like.max())
        rows, extras = _to_rows(scores), {name: _to_rows(maps[name]) for name in others}
        cells.append(Detections(np.zeros((len(rows), 0)), rows, np.zeros(len(rows)), extras))
        peaks.append(_find_peaks(scores))
    return cells, peaks


def match_raw(unit: str, reference: Detections, candidate: Detections) -> Agreement:
    """Choose the confident detections as an application would, and find them again by class and overlap."""
    wanted, offered = _suppress(reference), _suppress(candidate)
    near = [side.take(side.best >= _SLACK * thresholds.LEAST_SCORE) for side in (reference, candidate)]
    added = int(find_unmatched(offered, near[0]).sum())
    is_near, is_shown = (
        ~find_unmatched(wanted, side)
        for side in (near[1], candidate.take(candidate.best >= thresholds.LEAST_SCORE))
    )
    return count_kept(unit, _number_classes(wanted), is_near, added, slipped=int((is_near & ~is_shown).sum()))


def match_final(reference: Detections, candidate: Detections) -> tuple[Agreement, Detections, Detections]:
    """Pair the detections that a model chose itself, in whatever order. Give the confident pairs too."""
    # Rows of zeros fill an output of fixed size.
    both = first, second = [side.take(np.abs(side.boxes).sum(axis=1) != 0) for side in (reference, candidate)]
    overlaps, pairs = _match_all(first, second), dict[int, int]()
    gaps = np.abs(first.best[:, np.newaxis] - second.best)
    for row, column in sorted(np.argwhere(overlaps).tolist(), key=lambda at: gaps[*at] - overlaps[*at]):
        if row not in pairs and column not in pairs.values():
            pairs[row] = column
    rows = np.array(list(pairs.items()), int).reshape(-1, 2).T
    is_paired = [np.isin(np.arange(len(side.boxes)), at) for side, at in zip(both, rows, strict=True)]
    is_sure = [side.best >= thresholds.LEAST_SCORE for side in both]
    is_tie = [
        (np.abs(side.best - other.best.min(initial=np.inf)) < _NEAR_CUT) & (side.best < 1) & ~paired
        for side, other, paired in zip(both, both[::-1], is_paired, strict=True)
    ]
    added, slipped = (is_sure[1] & ~is_tie[1] & ~is_paired[1]).sum(), (is_sure[0] & is_tie[0]).sum()
    is_kept = (is_paired[0] | is_tie[0])[is_sure[0]]
    found = count_kept("detection", _number_classes(first)[is_sure[0]], is_kept, int(added), int(slipped))
    rows = rows[:, is_sure[0][rows[0]]] if is_sure[0].any() else rows
    return found, first.take(rows[0]), second.take(rows[1])


def list_confident(found: Detections, is_final: bool) -> Detections:
    """List what an application would show for the first image of the batch."""
    found = found.take(
        (found.best >= thresholds.LEAST_SCORE) & (found.classes < _APART) & found.boxes.any(axis=1)
    )
    return found if is_final else _suppress(found)


def find_unmatched(found: Detections, other: Detections) -> Array:
    """Mark the detections that none of the same class overlaps in `other`."""
    return _match_all(found, other).sum(axis=1) == 0


def match_indices(reference: Array, candidate: Array) -> Agreement:
    """Compare the rows of indices that NonMaxSuppression selected, as sets."""
    first, second = (list(map(tuple, side.reshape(-1, 3).tolist())) for side in (reference, candidate))
    is_kept = np.array([row in second for row in first], bool)
    return count_kept("detection", reference.reshape(-1, 3)[:, 1], is_kept, added=len({*second} - {*first}))


def compute_ious(first: Array, second: Array) -> Array:
    """Compute the overlap of boxes that broadcast against each other."""
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    shared, areas = sides.clip(0).prod(-1), sum((b[..., 2:] - b[..., :2]).prod(-1) for b in (first, second))
    return np.where((first == second).all(-1), 1, np.nan_to_num(shared / (areas - shared)).clip(0, 1))


def _add_outputs(both: list[Detections], sides: Sides, first: str, is_final: bool) -> list[Detections]:
    """Add the scores, classes and extras that are outputs of their own, and turn the boxes into corners."""
    has_scores = has_classes = sides[first][0].shape[-1] != 4  # as a packed row has
    for name, pair in sides.items():
        counts = [len(side.boxes) for side in both]
        if name == first or not any(counts) or not _has_rows(pair, counts):
            continue
        width = max(values.size // max(count, 1) for values, count in zip(pair, counts, strict=True))
        tables = [
            values.reshape(count, width).astype(float) for values, count in zip(pair, counts, strict=True)
        ]
        like = tables[0] if counts[0] else tables[1]
        if width == 1 and not has_classes and _are_whole(like) and (has_scores or like.max() != 1):
            both = [
                side._replace(classes=side.classes + t[:, 0]) for side, t in zip(both, tables, strict=True)
            ]
            has_classes = True
        elif not has_scores and (_are_scores(like) or not is_final or "logit" in name.lower()):
            both = [
                side._replace(scores=table, classes=side.classes + table.argmax(axis=1))
                for side, table in zip(both, _to_probabilities(tables, like), strict=True)
            ]
            has_scores = True
        else:
            both = [
                side._replace(extras=side.extras | {name: t}) for side, t in zip(both, tables, strict=True)
            ]
    like = both[0].boxes if len(both[0].boxes) else both[1].boxes
    return [side._replace(boxes=_to_corners(side.boxes, like)) for side in both]


def _has_rows(pair: tuple[Array, Array], counts: list[int]) -> bool:
    """Whether both sides' arrays have a row, of one width, for each of their detections."""
    fits = all(count in np.cumprod(values.shape) for values, count in zip(pair, counts, strict=True))
    return fits and pair[0].size * counts[1] == pair[1].size * counts[0] and bool(pair[0].size + pair[1].size)


def _to_corners(boxes: Array, like: Array) -> Array:
    """Boxes are corners, or centres and sizes, or else offsets from their anchors, as in SSD."""
    if (like[:, 2:] < like[:, :2]).sum() <= 0.05 * len(like):
        return boxes
    centres, sizes = boxes[:, :2], boxes[:, 2:]
    if (like[:, 2:] < 0).sum() > 0.05 * len(like):
        # The anchors are unknown, so each is a unit square of its own.
        centres, sizes = 0.1 * centres + 100 * np.arange(len(boxes))[:, np.newaxis], np.exp(0.2 * sizes)
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def _decode_head(heads: list[Array], name: str) -> list[Detections]:
    """The scores follow the box. After the first column that is no score come keypoints, or a mask's weights."""
    tables = [_to_rows(head) for head in heads]
    is_score = (tables[0][:, 4:].min(axis=0) >= 0) & (tables[0][:, 4:].max(axis=0) <= 1)
    end = 4 + int(np.cumprod(is_score).sum())
    scores = [table[:, 4:end] for table in tables]
    # Where a score for "any object" comes first, the class scores are high even on the background.
    if end > 5 and np.median(scores[0][:, 1:].max(axis=1)) > 0.1 > np.median(scores[0][:, 0]):
        scores = [own[:, :1] * own[:, 1:] for own in scores]
    images = _number_images(heads[0].shape[:-1])
    return [
        Detections(t[:, :4].astype(float), s, s.argmax(axis=1) + images, {name: t[:, end:]})
        for t, s in zip(tables, scores, strict=True)
    ]


def _to_probabilities(tables: list[Array], like: Array) -> list[Array]:
    """Turn logits into probabilities, and silence a class that stands for the background."""
    commonest = np.bincount(like.argmax(axis=1))
    has_background = (
        like.shape[1] > 1 and commonest.max() > len(like) / 2 and np.median(like.max(axis=1)) > 0.5
    )
    if not _are_scores(like) and has_background:
        tables = [np.exp(table - np.logaddexp.reduce(table, axis=1, keepdims=True)) for table in tables]
    elif not _are_scores(like):
        tables = [1 / (1 + np.exp(-table)) for table in tables]
    is_thing = np.arange(like.shape[1]) != (commonest.argmax() if has_background else -1)
    return [table * is_thing for table in tables]


def _find_layout(values: Array) -> str | None:
    def fits(role: str, column: Array) -> bool:
        return role in "bx" or (_are_scores(column) if role == "s" else _are_whole(column))

    rows = _to_rows(values)
    layouts = [layout for layout in _PACKED_ROWS if len(layout) == rows.shape[1]]
    layouts += [layout.ljust(rows.shape[1], "x") for layout in ("bbbbsc", "bbbbs") if rows.shape[1] > 6]
    return next((layout for layout in layouts if all(map(fits, layout, rows.T))), None)


def _unpack(values: Array, layout: str, name: str) -> Detections:
    rows = _to_rows(values).astype(float)
    boxes, scores, classes, image, extras = (
        rows[:, [role == wanted for role in layout]] for wanted in "bscix"
    )
    classes = np.rint(classes.sum(axis=1) + _APART * image.sum(axis=1)) + _number_images(values.shape[:-1])
    return Detections(boxes, scores.prod(axis=1, keepdims=True), classes, {name: extras})


def _find_peaks(scores: Array) -> Detections:
    """Find the cells that are higher than their neighbours. Of equal ones, the first counts, as with an argmax."""
    padded = np.pad(scores, [(0, 0), (1, 1), (1, 1), (0, 0)], constant_values=-1)
    image, y, x, channel = np.nonzero(scores >= _SLACK * thresholds.LEAST_SCORE)
    heights, is_peak = scores[image, y, x, channel], np.ones(len(image), bool)
    for down, right in np.ndindex(3, 3):
        other = padded[image, y + down, x + right, channel]
        is_peak &= heights > other if (down, right) < (1, 1) else heights >= other
    centres = np.column_stack([x, y])
    boxes = np.hstack([centres - _PEAK_REACH, centres + _PEAK_REACH])
    return Detections(boxes, heights[:, np.newaxis], channel + _APART * image, {}).take(is_peak)


def _to_rows(values: Array) -> Array:
    return values.reshape(math.prod(values.shape[:-1]), values.shape[-1])


def _number_images(shape: Shape) -> Array:
    """For each row, an offset that keeps the classes of its image apart from those of other images."""
    return _APART * (np.arange(math.prod(shape)) // max(1, shape[-1]))


def _number_classes(found: Detections) -> Array:
    return np.nan_to_num(found.classes % _APART).astype(int)


def _are_scores(values: Array) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _are_whole(values: Array) -> bool:
    return bool((values == np.rint(values)).all())


def _match_all(first: Detections, second: Detections) -> Array:
    """Give the IoU of each pair, or zero where the classes differ or it is too low."""
    ious = compute_ious(first.boxes[:, np.newaxis], second.boxes[np.newaxis])
    return ious * ((ious >= thresholds.SAME_BOX_IOU) & (first.classes[:, np.newaxis] == second.classes))


def _suppress(found: Detections) -> Detections:
    """Apply non-maximum suppression to the confident detections."""
    best = np.argsort(-found.best, kind="stable")[: 4 * MOST_DETECTIONS]
    found = found.take(best[found.best[best] >= thresholds.LEAST_SCORE])
    overlaps, kept = _match_all(found, found), list[int]()
    for row in range(len(overlaps)):
        if not overlaps[row, kept].any():
            kept.append(row)
    return found.take(np.array(kept[:MOST_DETECTIONS], int))
