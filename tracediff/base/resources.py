"""Memory and cores: limit what is accepted, split work so that it fits, and spread it over threads."""

import os
import re
import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

import psutil

from tracediff.base.errors import TracediffError, make_argument_error

# The largest inputs that are accepted. docs/inputs.md states them.
MOST_SAMPLES = 100_000  # random ones, or from one stack or generator
MOST_PIXELS = 8192 * 8192  # of an image once it is resized
MOST_UNPACKED_BYTES = 2 << 30  # of a compressed array, or a random one
DEEPEST_JSON = 100

_SHARE_OF_FREE = _CHUNKS_SHARE = 0.5
_LARGEST_USEFUL_CHUNK = 1 << 29  # bytes; a larger one is no faster
_SURELY_FITS = 1 << 28  # bytes
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_UNITS = "kmgt"

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 8  # beyond that they wait for the interpreter


def parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*([kmgt]?)(?:i?b)?", text.strip().lower())
    if not match or not float(match[1]):
        raise TracediffError(f"Cannot read {text[:40]!r} as a size. Write it like 512MB or 2GB.")
    return int(float(match[1]) * 1024 ** (_UNITS.index(match[2]) + 1 if match[2] else 0))


def to_bytes(name: str, size: Any) -> int | None:
    """Read the argument `name`: a number of bytes, text such as "2GB", or None."""
    if size is None:
        return None
    if isinstance(size, str):
        return parse_size(size)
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


def find_budget(max_memory: int | None) -> int:
    """The bytes that all tensors may take together."""
    return max_memory or int(measure_free_memory() * _SHARE_OF_FREE)


def find_chunk_budget(max_memory: int | None, is_rerun: bool) -> int:
    """Find the bytes for one chunk, leaving room for runtimes. Where each `is_rerun` from the inputs, take more."""
    budget = int(find_budget(max_memory) * _CHUNKS_SHARE)
    return budget if is_rerun else min(budget, _LARGEST_USEFUL_CHUNK)


def split_into_chunks(
    sizes: Mapping[str, int], most: float, sources: Mapping[str, Sequence[str]]
) -> list[list[str]]:
    """Split tensors, in graph order, into runs of at `most` so many values. Each ends where little is handed on.

    `sources` are the tensors that each is computed from.
    """
    names = list(sizes)
    last_read = {source: place for place, name in enumerate(names) for source in sources.get(name, ())}
    changes = [0] * len(names)
    for place, name in enumerate(names):
        changes[place] += sizes[name]
        changes[max(place, last_read.get(name, place))] -= sizes[name]
    handed_on, totals = list(accumulate(changes)), [0, *accumulate(sizes.values())]
    chunks, start = [], 0
    while (end := max(start + 1, bisect_right(totals, totals[start] + most) - 1)) < len(names):
        shortest = min(end, bisect_right(totals, totals[start] + most / 3))
        end = min(range(end, max(start, shortest - 1), -1), key=lambda after: handed_on[after - 1])
        chunks.append(names[start:end])
        start = end
    return [*chunks, names[start:]]


def measure_free_memory() -> int:
    """The bytes that this process may still use. In a container, the machine has far more."""
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no such limit
        return min(available, int(_CONTAINER_LIMIT.read_text()))
    return available


def count_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(_MOST_THREADS, cores or 1)


def map_in_threads(function: Callable[[T], R], items: Iterable[T], count: int) -> Iterator[R]:
    """Like `map`, with the caller's warnings and numpy settings. Few results wait at a time."""
    if count < 2:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(count) as threads:
        pending = deque[Future[R]]()
        for item in items:
            pending.append(threads.submit(copy_context().run, function, item))
            if len(pending) > 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
