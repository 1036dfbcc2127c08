"""Divide a model into blocks, to say where its error sits."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

_QUARTERS = ("first", "second", "third", "last")
_DEEPEST = 3
_LEAST_LAYERS = 8  # fewer are quicker to read than their blocks


def share_by_block(
    names: Sequence[str], shares: Mapping[str, float], or_quarters: bool = True
) -> dict[str, float]:
    """Each block's part of the outputs' error. `names` and the result are in graph order."""
    totals = defaultdict[str, float](float)
    for name, block in _name_blocks(names, or_quarters).items() if len(names) >= _LEAST_LAYERS else ():
        totals[block] += shares.get(name, 0.0)
    return totals


def _name_blocks(names: Sequence[str], or_quarters: bool) -> dict[str, str]:
    """Exporters name tensors after their module, as in /layer.3/fc. Where they have not, take the model's quarters."""
    for depth in range(_DEEPEST):  # the first number may be in a name that all share, as in /wav2vec2
        blocks = {name: _find_block(name.removesuffix("_output_0"), depth) for name in names}
        sizes = Counter(blocks.values())
        if len(sizes) <= len(names) / 2 >= max(sizes.values()):
            return blocks
    quarters = {name: f"the {_QUARTERS[4 * index // len(names)]} quarter" for index, name in enumerate(names)}
    return quarters if or_quarters else {}


def _find_block(name: str, depth: int) -> str:
    """Cut the name after a number, passing over `depth` of them. With none left, cut off its last part."""
    ends = [found.start() for found in re.finditer(r"(?<=\d)[/._](?=\D)", name)]
    if ends[depth:]:
        return name[: ends[depth]]
    return name if not depth and re.search(r"\d", name) else name.rpartition("/")[0] or name
