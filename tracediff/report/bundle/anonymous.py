"""Leave the samples' names out of a bundle, since a file may be named after a patient or a customer."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from tracediff.base.errors import WarningRecord
from tracediff.data.inputs.files import SAMPLE_SUFFIXES
from tracediff.diagnosis.result import Report
from tracediff.report.privacy import list_texts, rewrite_prose, without_folders

# A label that names nobody, and that could be taken for a word or a figure of the sentence around it.
_HARMLESS = re.compile(r".{0,2}|#\d+|\d{1,4}|random-\d+")
_SAMPLE_FILE = re.compile(rf"\S({'|'.join(map(re.escape, SAMPLE_SUFFIXES))})\b", re.IGNORECASE)
_LISTS_OTHER_FILES = ("unread-files", "unread-lines")
_WITHHELD = "Its text names files, so the bundle leaves it out."


def hide_samples(report: Report) -> Report:
    """Call each sample by its place, as "#3", and drop the paths given to -i and the warnings that name files."""
    numbers = _number_labels(report)
    labels = "|".join(map(re.escape, sorted(numbers, key=len, reverse=True)))
    if labels:
        pattern = re.compile(rf"(?<![\w/])(?:{labels})(?!\w)")
        report = rewrite_prose(report, lambda text: pattern.sub(lambda match: numbers[match[0]], text))
    run = report.run.copy()
    if "command" in run:
        run["command"] = shlex.join(_hide_inputs(shlex.split(run["command"])))
    return replace(report, run=run, warnings=list(map(_hide_files, report.warnings)))


def _number_labels(report: Report) -> dict[str, str]:
    """Number the labels that the report mentions: as they are, and as they read without their folders."""
    prose, names = "\n".join(list_texts(report, in_prose=True)), list_texts(report)
    return {
        form: f"#{number}"
        for labels in (report.data.labels if report.data else ())
        for number, label in enumerate(labels)
        if label.rpartition("/")[2] in prose
        for form in (label, without_folders(label))
        if form not in names and not _HARMLESS.fullmatch(form)
    }


def _hide_inputs(words: list[str]) -> Iterator[str]:
    for previous, word in pairwise(["", *words]):
        is_value = previous in ("-i", "--input")
        yield "SAMPLES" if is_value else re.sub(r"(?s)^(-i|--input=).+", r"\1SAMPLES", word)


def _hide_files(warning: WarningRecord) -> WarningRecord:
    names_files = warning.code in _LISTS_OTHER_FILES or _SAMPLE_FILE.search(warning.message)
    return replace(warning, message=_WITHHELD) if names_files else warning
