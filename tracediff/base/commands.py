"""Run a command that the user gave. No shell reads it, so a path or a name in it is never code."""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from tracediff.base.errors import TracediffError, to_list

_SHOWN_LINES = 12


def split_command(flag: str, given: str | Sequence[str]) -> tuple[str, ...]:
    """Split a command into words, as a shell would. A list is taken as it is."""
    if not isinstance(given, str):
        words = list(
            map(os.fspath, to_list(flag, given, str | os.PathLike, "a command, or a list of its words"))
        )
    else:
        try:
            words = shlex.split(given.replace("\\", "\\\\") if os.name == "nt" else given)
        except ValueError as error:
            raise TracediffError(
                f"Cannot read {flag} {given!r}: {str(error).lower()}. Check its quotes."
            ) from error
    if not words:
        raise TracediffError(f"{flag} takes a command, but found none.")
    if operators := sorted({"|", "&&", "||", ";", ">", "2>&1"}.intersection(words)):
        raise TracediffError(
            f"{flag} runs no shell, so it cannot take {operators[0]!r}. Put the command in a script."
        )
    return tuple(map(os.path.expanduser, words))


def run_command(
    words: Sequence[str], out: Path, errors: Path | None = None, timeout_s: float | None = None
) -> int | None:
    """Give the exit status, or None if the time ran out. Whatever the command started ends with it.

    What it prints goes to the file `out`, and so do its `errors` unless they have their own.
    """
    with out.open("ab") as printed, (errors or out).open("ab") as complaints:
        try:
            process = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=printed, stderr=complaints, start_new_session=True
            )
        except OSError as error:
            raise TracediffError(f"Cannot run {words[0]}: {error.strerror}. Check the command.") from error
    try:
        return process.wait(timeout_s)
    except subprocess.TimeoutExpired:
        return None
    finally:
        _end(process)


def _end(process: "subprocess.Popen[bytes]") -> None:
    """End the children, which may have left the process group, and the group, which holds those with no parent."""
    children = []
    with suppress(psutil.Error):
        children = psutil.Process(process.pid).children(recursive=True) if process.poll() is None else []
    if sys.platform != "win32":
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    for child in children:
        with suppress(psutil.Error):
            child.kill()
    process.wait()


def quote_log(error: TracediffError, log: Path) -> TracediffError:
    """Add the log's last lines, to be shown under the message."""
    for line in read_last_lines(log).splitlines():
        error.add_note(line)
    return error


def read_last_lines(log: Path) -> str:
    lines = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()
    return "\n".join(line[:300] for line in lines[-_SHOWN_LINES:])
