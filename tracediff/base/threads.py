"""Use the cores. numpy and the runtimes let go of the interpreter while they work."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 8  # beyond that they wait for the interpreter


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
