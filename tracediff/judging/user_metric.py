"""The user's own metric: a function of each sample's outputs, top-1 accuracy, or a command that scores a model."""

import math
import re
import runpy
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, replace
from operator import add
from pathlib import Path
from typing import Any

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Tensors, shape_text
from tracediff.base.commands import read_last_lines, run_command, split_command
from tracediff.base.errors import TracediffError, check_type, collect_warnings, first_few
from tracediff.base.metrics import Z, find_student_t
from tracediff.base.paths import to_path
from tracediff.base.progress import tell
from tracediff.judging.labels import Labels, find_labels

Function = Callable[[Tensors, Any], float]

TOP_1 = "top-1 accuracy"
_DEFAULT_DROP = 0.01
_NUMBER = re.compile(
    r"(?<![\w.])[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf)(?![a-z\d])", re.IGNORECASE
)
_CALLERS = (Path(__file__).stem, "contextlib", "runpy", "<frozen runpy>")
_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


@dataclass(frozen=True)
class MetricResult:
    """The user's metric on both sides, and what that says."""

    name: str
    status: str  # ok, loss or inconclusive
    reference: float | None = None
    candidate: float | None = None
    drop: float | None = None  # positive where the candidate is worse
    drop_range: list[float] | None = None  # for all such inputs, in 19 cases of 20
    max_drop: float | None = None
    samples: int | None = None  # that have a value; None for a command
    samples_needed: int | None = None  # to tell, where these are too few
    reason: str | None = None  # why no number of samples would tell


@dataclass(frozen=True, eq=False)
class MetricSums:
    """Sums over the samples that both sides have a value for. `+` pools them."""

    metric: "UserMetric"
    count: int = 0
    reference: float = 0.0
    candidate: float = 0.0
    squares: float = 0.0  # of the differences
    lost: int = 0  # samples for which only the candidate has none
    flawless: int = 0  # samples for which both sides have exactly 0

    def __add__(self, other: "MetricSums") -> "MetricSums":
        ours, theirs = (list(vars(sums).values())[1:] for sums in (self, other))
        return MetricSums(self.metric, *map(add, ours, theirs))

    @property
    def value(self) -> float | None:
        return self.candidate / self.count if self.count else None

    @property
    def drop(self) -> float:
        return self.metric.find_drop(self.reference, self.candidate) / self.count if self.count else math.inf

    @property
    def spread(self) -> float:
        """The standard deviation of one sample's drop."""
        return (
            math.sqrt(max(0, self.squares - self.count * self.drop**2) / (self.count - 1))
            if self.count > 1
            else 0
        )

    @property
    def margin(self) -> float:
        return find_student_t(self.count) * self.spread / math.sqrt(self.count) if self.count > 1 else 0

    @property
    def noise(self) -> float:
        """The drop that chance does not explain, as the noise of an error that is so large."""
        if self.count < 2 or (sure := self.drop - self.margin) <= 0:
            return 0.0
        return (sure * self.count / max(abs(self.reference), abs(self.candidate))) ** 2

    def assess(self, agrees: bool) -> MetricResult:
        """Decide on the candidate. A few samples can agree by luck, unless its outputs `agree` closely too."""
        name, count, drop, margin = self.metric.name, self.count, self.drop, self.margin
        if not count:
            reason = "It gave NaN for every sample" + (" of the candidate's." if self.lost else ".")
            return MetricResult(name, "inconclusive", samples=0, reason=reason)
        reference, ends = self.reference / count, [drop - margin, drop + margin] if count > 1 else None
        # Only a count of errors is often exactly 0. Other figures of 0 give no scale, so the outputs must agree.
        is_rate = self.metric.is_lower_better and 4 * self.flawless >= count
        limit = self.metric.find_limit(reference, is_rate or (reference == 0 and agrees))
        is_enough = count >= thresholds.FEW_SAMPLES
        result = MetricResult(name, "inconclusive", reference, self.value, drop, ends, limit, count)
        if drop - margin > limit and (count > 1 or not agrees):
            return replace(result, status="loss")
        if self.lost:
            return replace(
                result, reason=f"It gave NaN for the candidate alone on {self.lost} of the samples."
            )
        if name == TOP_1 and reference < thresholds.LEAST_ACCURACY:
            return replace(
                result, reason="The reference gets few labels right: check them, and the preprocessing."
            )
        if drop + margin <= limit and (is_enough or agrees):
            return replace(result, status="ok")
        gap = max(abs(limit - drop), limit / 2, self.spread / 50)
        needed = math.ceil((Z * self.spread / gap) ** 2) if gap else 0
        return replace(result, samples_needed=max(thresholds.FEW_SAMPLES, 2 * count, needed))


@dataclass(frozen=True, eq=False)
class UserMetric:
    name: str
    function: Function | None = None  # without it or a command, the labels give top-1 accuracy
    command: Sequence[str] = ()
    given_labels: Path | Mapping[str, Any] | Sequence[Any] | None = None
    max_drop: float | None = None  # unless the user gave one
    is_relative: bool = True  # `max_drop` is a share of the reference's figure
    is_lower_better: bool = False
    labels: Labels | None = None
    evaluated: MetricResult | None = None  # by the command
    _references: dict[str, float] = field(default_factory=dict)

    @property
    def scores_samples(self) -> bool:
        return not (self.command or self.evaluated)

    def bind(self, samples: Sequence[str], reference: Path | None, candidate: Path | None) -> "UserMetric":
        """Find these samples' labels, or have the command score both models."""
        if not self.command:
            return (
                self
                if self.given_labels is None
                else replace(self, labels=find_labels(self.given_labels, samples))
            )
        if not (reference and candidate):
            raise TracediffError("--evaluate needs a model's file on each side. For a dump, use --metric.")
        return replace(
            self, evaluated=self._compare(self._run_command(reference), self._run_command(candidate))
        )

    def evaluate(self, save: Callable[[Path], None]) -> MetricResult:
        """Have the command score a changed candidate, which `save` writes."""
        assert self.evaluated and self.evaluated.reference is not None
        with tempfile.TemporaryDirectory() as scratch:
            with collect_warnings():  # of a file that the user never sees
                save(path := Path(scratch, "changed.onnx"))
            return self._compare(self.evaluated.reference, self._run_command(path))

    def _compare(self, reference: float, candidate: float) -> MetricResult:
        drop, limit = self.find_drop(reference, candidate), self.find_limit(reference)
        result = MetricResult(
            self.name, "ok" if drop <= limit else "loss", reference, candidate, drop, None, limit
        )
        if self.is_lower_better and limit < drop <= self.find_limit(reference, is_rate=True):
            reason = "That is little for an error rate, but much for a distance. Give --max-drop in the metric's units."
            return replace(result, status="inconclusive", reason=reason)
        return result

    def _run_command(self, model: Path) -> float:
        """Take the last number that it prints."""
        tell(f"Evaluating {model.name}.")
        with tempfile.TemporaryDirectory() as scratch:
            out, errors = Path(scratch, "out"), Path(scratch, "errors")
            status = run_command([word.replace("{model}", str(model)) for word in self.command], out, errors)
            numbers = _NUMBER.findall(_COLOUR.sub("", out.read_text(encoding="utf-8", errors="replace")))
            if status or not numbers or not math.isfinite(float(numbers[-1])):
                problem = (
                    f"ended with status {status}"
                    if status
                    else "printed no finite number last, on its stdout"
                )
                printed = read_last_lines(errors) or read_last_lines(out) or "(nothing)"
                raise TracediffError(f"--evaluate {problem}, for {model.name}. It said:\n{printed}")
        return float(numbers[-1])

    def score(self, reference: Tensors, candidate: Tensors, sample: str) -> MetricSums:
        """Score both sides' outputs on one sample."""
        expected = self.labels.by_sample[sample] if self.labels else reference
        if sample not in self._references:
            self._references[sample] = self._call(
                reference, expected, f"the reference's outputs for {sample}"
            )
        if not math.isfinite(ours := self._references[sample]):
            return MetricSums(self)
        is_whole = candidate.keys() >= reference.keys()
        theirs = (
            self._call(candidate, expected, f"the candidate's outputs for {sample}") if is_whole else math.nan
        )
        if not math.isfinite(theirs):
            return MetricSums(self, lost=1)
        return MetricSums(self, 1, ours, theirs, (ours - theirs) ** 2, flawless=int(ours == theirs == 0))

    def find_drop(self, reference: float, candidate: float) -> float:
        return candidate - reference if self.is_lower_better else reference - candidate

    def find_limit(self, reference: float, is_rate: bool = False) -> float:
        """Find the drop that is still ok. By default, an error rate may lose as much as its accuracy could."""
        if self.max_drop is None:
            limit = _DEFAULT_DROP * (1 - reference if is_rate and 0 <= reference < 0.5 else abs(reference))
        else:
            limit = self.max_drop * abs(reference) if self.is_relative else self.max_drop
        return limit * (1 + 1e-9)  # a drop that equals it is within it, however the sums were rounded

    def _call(self, outputs: Tensors, expected: Any, what: str) -> float:
        if self.function is None:
            assert self.labels
            return _score_top_1(outputs, expected, self.labels.classes)
        is_outputs = self.labels is None
        copies = [
            {name: values.copy() for name, values in own.items()}
            for own in (outputs, expected if is_outputs else {})
        ]
        with _show_errors(f"--metric {self.name} failed on {what}"):
            value = self.function(copies[0], copies[1] if is_outputs else expected)
        if np.size(value) != 1 or np.asarray(value).dtype.kind not in "biuf":
            raise TracediffError(
                f"--metric {self.name} gave {repr(value)[:80]} for {what}. Return one number."
            )
        return float(np.asarray(value).item())


def make_metric(
    metric: Function | str | None = None,
    labels: Any = None,
    evaluate: str | Sequence[str] | None = None,
    max_drop: float | str | None = None,
    lower_is_better: bool = False,
) -> UserMetric | None:
    """Check the flags, and load the user's function. None if they name no metric."""
    if metric is None and labels is None and evaluate is None:
        if max_drop is not None or lower_is_better:
            raise TracediffError(
                "--max-drop and --lower-is-better need a metric. Add --metric, --labels or --evaluate."
            )
        return None
    limit, is_relative = (None, True) if max_drop is None else _parse_drop(max_drop)
    base = UserMetric(TOP_1, max_drop=limit, is_relative=is_relative, is_lower_better=bool(lower_is_better))
    if evaluate is not None:
        if metric is not None or labels is not None:
            raise TracediffError(
                "--evaluate gives the figure by itself. Leave it out, or else --metric and --labels."
            )
        words = split_command("--evaluate", evaluate)
        if not any("{model}" in word for word in words):
            raise TracediffError(
                f"--evaluate needs {{model}} where a model's path goes, but found {evaluate!r}."
            )
        return replace(base, name="evaluation", command=words)
    if not (labels is None or isinstance(labels, Mapping | list | tuple | np.ndarray)):
        labels = to_path("labels", labels, "a path, a dict by sample, or a list in the samples' order")
    base = replace(base, given_labels=labels)
    if metric is None and lower_is_better:
        raise TracediffError(
            "--labels alone gives top-1 accuracy, where higher is better. Leave out --lower-is-better."
        )
    if metric is None or callable(metric):
        return (
            base
            if metric is None
            else replace(base, name=getattr(metric, "__name__", "metric"), function=metric)
        )
    check_type("metric", metric, str, "a function, or text such as 'metrics.py:accuracy'")
    path, name = _split_reference(metric)
    return replace(base, name=name, function=_load_function(path, name))


def _parse_drop(given: float | str) -> tuple[float, bool]:
    match = re.fullmatch(r"\+?((?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?)\s*(%?)", str(given).strip().lower())
    if not match:
        raise TracediffError(
            f"--max-drop takes 0.02, in the metric's units, or 1% of its figure; but found {given!r}."
        )
    return float(match[1].replace(",", ".")) / (100 if match[2] else 1), bool(match[2])


def _split_reference(text: str) -> tuple[Path, str]:
    file, _, name = text.rpartition(":")
    if not (file and name.isidentifier()):
        raise TracediffError(f"--metric takes FILE.py:NAME, such as metrics.py:accuracy, but found {text!r}.")
    if not (path := to_path("metric", file)).is_file():
        raise TracediffError(f"--metric names {file}, which does not exist. Check the path.")
    return path, name


def _load_function(path: Path, name: str) -> Function:
    sys.path.append(str(path.resolve().parent))  # it may import its neighbours, also when it is called
    with _show_errors(f"--metric could not load {path.name}"):
        names = runpy.run_path(str(path), run_name=path.stem)
    if not callable(names.get(name)):
        own = (key for key, value in names.items() if getattr(value, "__module__", None) == path.stem)
        raise TracediffError(f"{path.name} has no function {name}. It defines {first_few(own)}.")
    return names[name]


@contextmanager
def _show_errors(opening: str) -> Iterator[None]:
    """Give an error in the user's code with its own message and line. What that code prints stays out of the report."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = next((frame for frame in frames if Path(frame.filename).stem not in _CALLERS), None)
        place = f", at line {own.lineno} of {Path(own.filename).name}" if own else ""
        raise TracediffError(f"{opening}{place}. {type(error).__name__}: {error}") from error


def _score_top_1(outputs: Tensors, label: Any, classes: Sequence[str]) -> float:
    rows = [values.ravel() for values in outputs.values() if values.size == max(values.shape, default=1)]
    if not rows or np.size(label) != 1:
        shapes = first_few(f"{name} ({shape_text(values.shape)})" for name, values in outputs.items())
        raise TracediffError(
            f"Top-1 accuracy needs one label and one row of scores for each sample, but found {np.size(label)} "
            f"and {shapes}. Give a function of your own with --metric."
        )
    scores = rows[0]
    count = max(scores.size, 2) if scores.dtype.kind == "f" else math.inf
    if isinstance(label, str):
        if count not in (len(classes), math.inf):
            raise TracediffError(
                f"The labels name {len(classes)} classes ({first_few(classes, 3)}), and the model has {count}. "
                "So their numbers are unknown: give the classes' numbers as labels."
            )
        label = classes.index(label)
    if not 0 <= label < count or label % 1:
        raise TracediffError(
            f"The label {label} is none of this model's classes, 0 to {count - 1}. Check the labels."
        )
    if scores.dtype.kind != "f":
        return float(scores[0] == label)
    top = scores.argmax() if scores.size > 1 else scores[0] > (0.5 if 0 <= scores[0] <= 1 else 0)
    return float(top == label and not np.isnan(scores).any())
