"""Split work so that one sample's tensors fit in memory."""

import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from tracediff.errors import TracediffError
from tracediff.support.arguments import make_argument_error

_SHARE_OF_FREE = 0.5
_SURELY_FITS = 1 << 28  # bytes
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_UNITS = "kmgt"


def parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*([kmgt]?)(?:i?b)?", text.strip().lower())
    if not match or not float(match[1]):
        raise TracediffError(f"Cannot read {text[:40]!r} as a size. Write it like 512MB or 2GB.")
    return int(float(match[1]) * 1024 ** (_UNITS.index(match[2]) + 1 if match[2] else 0))


def to_bytes(name: str, size: Any) -> int | None:
    """Read the argument `name`: a number of bytes, text such as "2GB", or None."""
    if size is None or isinstance(size, str):
        return None if size is None else parse_size(size)
    with suppress(TypeError, ValueError):
        if size >= 0:
            return int(min(size, sys.maxsize))
    raise make_argument_error(name, "bytes, or text such as '2GB'", size)


def size_text(size: float) -> str:
    power = next((power for power in (4, 3, 2) if size >= 1024**power), 1)
    return f"{size / 1024**power:.1f} {_UNITS[power - 1].upper()}B"


def check_fits_memory(size: int, label: object) -> None:
    """Refuse a file that is larger than memory, as a sparse one may be."""
    if size > _SURELY_FITS and size > (total := psutil.virtual_memory().total):
        raise TracediffError(
            f"{label} claims {size_text(size)}, more than this machine's {size_text(total)} of memory. "
            "Check the file."
        )


def split_into_chunks(
    names: Sequence[str], sizes: Mapping[str, int], copies: int, max_memory: int | None
) -> list[list[str]]:
    """Split `names` into runs that fit in memory, with `copies` of each tensor of `sizes` float32 elements."""
    budget = max_memory or measure_free_memory() * _SHARE_OF_FREE
    chunks: list[list[str]] = [[]]
    used = 0
    for name in names:
        cost = 4 * copies * sizes.get(name, 0)
        if chunks[-1] and used + cost > budget:
            chunks.append([])
            used = 0
        chunks[-1].append(name)
        used += cost
    return chunks


def measure_free_memory() -> int:
    """The bytes that this process may still use. In a container, the machine has far more."""
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no such limit
        return min(available, int(_CONTAINER_LIMIT.read_text()))
    return available
