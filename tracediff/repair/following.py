"""Follow a search for a user who waits: tell its best figure, keep each better model, and stop on time."""

import time
from collections.abc import Callable

from tracediff.errors import pluralize
from tracediff.repair.plan import Plan
from tracediff.repair.search import Search, State
from tracediff.support import progress

_LONGEST_SILENCE_S = 30.0


class _OutOfTimeError(Exception):
    pass


def follow_search(
    search: Search, deadline: float, keep: Callable[[Plan], None]
) -> tuple[list[State], str | None]:
    """Give each model on the way, and what cut the search short."""
    states, announce, told_at = [search.state], progress.listener.get(), 0.0

    def tell(opening: str, ending: str = "") -> None:
        nonlocal told_at
        told_at = time.monotonic()
        progress.tell(f"{opening} {_describe(states[-1])}{ending}.")

    def look_at_clock(task: str, done: int, total: int | None) -> None:
        """All long work announces its progress, so this is called often."""
        if done != total and time.monotonic() > deadline:
            raise _OutOfTimeError
        if time.monotonic() > told_at + _LONGEST_SILENCE_S:
            tell(f"{task}. Best so far:")
        announce(task, done, total)

    tell("Starting from")
    token = progress.listener.set(look_at_clock)
    try:
        for state in search.run():
            states.append(state)
            tell("Best so far:", f", after {state.change.name}" if state.change else "")
            keep(state.plan)
    except (_OutOfTimeError, KeyboardInterrupt) as stop:
        progress.tell("Stopping, with the best model so far.")
        return states, "interrupt" if isinstance(stop, KeyboardInterrupt) else "time limit"
    finally:
        progress.listener.reset(token)
    return states, None


def _describe(state: State) -> str:
    result = state.result
    figure = f"{result.snr_db:.1f} dB on {pluralize(len(result.samples), 'search sample')}"
    return figure + (
        f" ({result.feature_db:.1f} dB before the last layer)" if result.feature_noises.size else ""
    )
