"""Follow a search for a user who waits: tell its best figure, keep each better model, and stop on time."""

import time
from collections.abc import Callable

from tracediff.base import progress
from tracediff.base.errors import pluralize
from tracediff.experiments.plan import Plan
from tracediff.repair.search import Search, State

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
            keep(state.trial.plan)
    except (_OutOfTimeError, KeyboardInterrupt) as stop:
        progress.tell("Stopping, with the best model so far.")
        return states, "interrupt" if isinstance(stop, KeyboardInterrupt) else "time limit"
    finally:
        progress.listener.reset(token)
    return states, None


def _describe(state: State) -> str:
    trial = state.trial
    features = "" if trial.feature_db is None else f" ({trial.feature_db:.1f} dB before the last layer)"
    return f"{trial.snr_db:.1f} dB on {pluralize(len(trial.records), 'search sample')}{features}"
