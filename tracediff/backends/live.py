"""What every runner shares: feed a model, check its traced run against the untouched one, and split batches."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import starmap
from pathlib import Path

import numpy as np

from tracediff.backends.session import Run
from tracediff.base import thresholds
from tracediff.base.arrays import Array, Tensors, is_numeric
from tracediff.base.errors import (
    TracediffError,
    WarningRecord,
    collect_warnings,
    first_few,
    merge_warnings,
    warn,
)
from tracediff.base.levels import QuantParams
from tracediff.base.metrics import SNR_LIMIT_DB, snr_between
from tracediff.base.resources import find_budget
from tracediff.data.inputs.fit import fit_to_input, fits_input
from tracediff.data.inputs.images import record_preprocessing
from tracediff.data.inputs.samples import Inputs, ReferenceInput
from tracediff.data.preprocessing.normalisation import warn_if_normalised_twice
from tracediff.data.traces.trace import ReadDeployed, ReadSample, Trace, TraceInfo
from tracediff.graph.model import InputSpec, file_sha256

CHECKED_SAMPLES = 3

_BYTES_OF_A_VALUE = 32  # on both sides, in their runtimes and in the copies that are measured


@dataclass(frozen=True)
class Form:
    """How the samples hold an input that a converter renamed, gave its channels last, or quantized."""

    own: InputSpec  # as the model takes it
    name: str
    is_channels_first: bool = False
    params: QuantParams | None = None  # if the model takes codes
    holds_codes: bool = False

    @property
    def spec(self) -> InputSpec:
        shape = self.own.shape
        if shape and self.is_channels_first:
            shape = (shape[0], shape[-1], *shape[1:-1])
        is_real = self.params and not self.holds_codes
        return InputSpec(self.name, np.dtype(np.float32) if is_real else self.own.dtype, shape)

    def convert(self, values: Array) -> Array:
        """Make real values in the model's layout."""
        values = np.ascontiguousarray(np.moveaxis(values, 1, -1)) if self.is_channels_first else values
        return self.params.dequantize(values) if self.params and self.holds_codes else values


def _follow_reference(specs: Sequence[InputSpec], reference: Sequence[ReferenceInput]) -> list[Form]:
    """Feed each input as the reference's of its name. Those that it has no name for are taken in order."""
    twins = {other.name: other for other in reference}
    renamed = [spec.name for spec in specs if spec.name not in twins]
    left = [other for other in reference if all(other.name != spec.name for spec in specs)]
    if len(renamed) == len(left):
        twins |= dict(zip(renamed, left, strict=True))
        if len(renamed) > 1:
            order = ", ".join(f"{twins[name].name} to {name}" for name in renamed)
            warn(
                "inputs-by-position",
                f"The candidate's inputs have other names, so they were fed in order: {order}.",
            )
    return [_follow(spec, twins.get(spec.name)) for spec in specs]


def _follow(spec: InputSpec, twin: ReferenceInput | None) -> Form:
    if twin is None:
        return Form(spec, spec.name)
    turned = Form(spec, twin.name, is_channels_first=len(spec.shape or ()) > 2)
    is_turned = fits_input(twin.shape, turned.spec) and not fits_input(twin.shape, spec)
    return turned if is_turned else Form(spec, twin.name)


class LiveTrace(Trace):
    reruns_for_each_chunk = True

    def __init__(
        self,
        names: Sequence[str],
        specs: Sequence[InputSpec],
        inputs: Inputs,
        info: TraceInfo,
        forms: Sequence[Form] = (),
    ) -> None:
        """Without `forms`, each input is fed as the reference's is."""
        with collect_warnings() as fed:
            self._forms = forms or _follow_reference(specs, inputs.reference)
            self.given_specs = [form.spec for form in self._forms]  # as the samples hold them
        self.specs, self.inputs = specs, inputs.adapt(self.given_specs)
        self.outputs = list(info.topology.outputs if info.topology else ())
        preprocessing = record_preprocessing(inputs.preprocessing)
        with collect_warnings() as read:
            feed = self.feed(0)
            if self.onnx_model:
                warn_if_normalised_twice(self.onnx_model, feed, self.inputs.has_image(0))
        warnings = merge_warnings(inputs.warnings, info.warnings, fed, read)
        info = replace(info, model_path=info.path.absolute(), model_sha256=file_sha256(info.path))
        super().__init__(
            names, self.inputs.labels, replace(info, preprocessing=preprocessing, warnings=warnings)
        )

    @abstractmethod
    def compile(self, names: Sequence[str] | None, among: Sequence[str] = ()) -> Run:
        """Make a run that returns the model's outputs and `names`; with None, the untouched model's run."""

    def feed(self, sample: int) -> Tensors:
        values = self.inputs.feed(sample, self.given_specs)
        return {form.own.name: form.convert(values[form.name]) for form in self._forms}

    @cached_property
    def largest_sample(self) -> int:
        """The sample with most values, by which memory is planned. Samples are read only if they can differ."""
        first_axis = 1 if self.inputs.has_image(0) else 0  # an image is a batch of one
        if all(spec.shape is not None and None not in spec.shape[first_axis:] for spec in self.specs):
            return 0
        return max(
            self.inputs.list_unlike(),
            key=lambda sample: sum(getattr(values, "size", 0) for values in self.feed(sample).values()),
        )

    def convert(self, feed: Tensors) -> Tensors:
        """Make this model's feed from the reference's."""
        return {
            form.own.name: form.convert(fit_to_input(feed[form.name], form.spec, "of the stream"))
            for form in self._forms
        }

    def reader(self, names: Sequence[str], among: Sequence[str] = ()) -> ReadSample:
        fed = {spec.name for spec in self.specs}
        run = self.compile([name for name in names if name not in fed], among)

        def read(sample: int) -> Tensors:
            feed = self.feed(sample)
            return plain_feed(feed) | run(feed)

        return read

    def deployed_reader(self) -> ReadDeployed:
        """Run the untouched model first and let it go, so that two sessions' weights never share the memory."""
        first = list(map(self.compile(None), map(self.feed, range(len(self.samples))[:CHECKED_SAMPLES])))
        compile_again = cache(partial(self.compile, None))

        def read(sample: int, traced: Tensors) -> Tensors:
            worst = SNR_LIMIT_DB if self.info.observer_snr_db is None else self.info.observer_snr_db
            if sample >= len(first) and worst >= thresholds.FLOAT_NOISE_DB:
                return {}
            outputs = first[sample] if sample < len(first) else compile_again()(self.feed(sample))
            both = (
                (self.real(name, value), self.real(name, traced[name])) for name, value in outputs.items()
            )
            worst = min([worst, *starmap(measure_agreement, both)])
            self._record_observer_effect(worst)
            return outputs if worst < thresholds.FLOAT_NOISE_DB else {}

        return read

    def _record_observer_effect(self, snr_db: float) -> None:
        warnings = [record for record in self.info.warnings if record.code != "observer-effect"]
        if snr_db < thresholds.FLOAT_NOISE_DB and not self.info.rounds_float16:
            message = (
                f"Tracing changed {self.info.path.name}: its outputs agree with the untouched model's to only "
                f"{snr_db:.1f} dB. Output figures are the untouched model's; layer figures are the traced run's."
            )
            warnings.append(WarningRecord("observer-effect", message))
        self.info = replace(self.info, observer_snr_db=snr_db, warnings=tuple(warnings))


def warn_of_inner_state(path: Path, reset: str) -> None:
    """`reset` is the runtime's function that clears the state."""
    warn(
        "inner-state",
        f"{path.name} keeps state between calls, in variable tensors. It was reset before each sample. "
        f"Unless the samples are steps of one stream, your program must call {reset}() too.",
    )


def measure_agreement(untouched: object, traced: object) -> float:
    if not (isinstance(untouched, np.ndarray) and isinstance(traced, np.ndarray) and is_numeric(untouched)):
        return SNR_LIMIT_DB
    return snr_between(untouched, traced) if untouched.shape == traced.shape else -SNR_LIMIT_DB


def plain_feed(feed: Tensors) -> Tensors:
    return {name: _plain(value) for name, value in feed.items()}


def _plain(value: Array) -> Array:
    """bfloat16, float8 and 4-bit inputs, in types that numpy can store."""
    if isinstance(value, np.ndarray) and value.dtype.type.__module__ == "ml_dtypes":
        return value.astype(np.int8 if "int" in value.dtype.name else np.float32)
    return value


def split_batches(
    inputs: Inputs,
    sides: Sequence[Sequence[InputSpec]],
    open_first: Callable[[Inputs], LiveTrace],
    max_memory: int | None,
    fewest: int = 1,
) -> Inputs:
    """Split batches if there are under `fewest` samples, or if one tensor of a batch would exceed the memory.

    `sides` are each model's inputs. The result is `inputs` itself if nothing is split.
    """
    if not all(any(spec.has_open_batch for spec in specs) for specs in sides):
        return inputs
    split = inputs.split_batches(sides[0])
    if len(split) == len(inputs):
        return inputs
    if inputs.expected:  # the other side is a trace, which may have been split like this
        return split if len(split) == inputs.expected else inputs
    trace, batches = open_first(split), first_few(inputs.labels, 3)
    try:
        size = max(trace.sizes().values(), default=0) * _BYTES_OF_A_VALUE * len(split) / len(inputs)
        if len(inputs) >= fewest and size <= find_budget(max_memory):
            return inputs
        can_split = _keeps_rows_apart(trace, inputs.feed(0, sides[0]))
    except TracediffError:  # it runs only on the whole
        return inputs
    reason = "to hold some out" if len(inputs) < fewest else "to keep within memory"
    if can_split:
        warn("split-batch", f"The rows of {batches} were taken as {len(split):,} samples, {reason}.")
        return split
    warn(
        "whole-batch",
        f"The rows of {batches} could not be split {reason}, since in this model they affect each other. "
        "Give several smaller batches, in files of their own or stacked along a new first axis.",
    )
    return inputs


def _keeps_rows_apart(trace: LiveTrace, whole: Tensors) -> bool:
    """Test that two samples give the same outputs together as apart. An open first axis may also be time."""
    run, feeds = trace.compile(None), [trace.feed(0), trace.feed(1)]
    stacked = [name for name, values in whole.items() if np.shape(values) != np.shape(feeds[0][name])]
    try:
        together = run(feeds[0] | _join(feeds, stacked))
        apart = _join(list(map(run, feeds)), together)
    except ValueError:  # an output has no rows
        return False
    return all(measure_agreement(together[name], apart[name]) >= thresholds.FLOAT_NOISE_DB for name in apart)


def _join(runs: Sequence[Tensors], names: Iterable[str]) -> Tensors:
    return {name: np.concatenate([run[name] for run in runs]) for name in names}
