"""What every runner shares: feeding a model, and checking the traced run against the untouched one."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import starmap

import numpy as np

from tracediff.backends.session import Run
from tracediff.base import thresholds
from tracediff.base.arrays import Array, Tensors, is_numeric
from tracediff.base.errors import WarningRecord, collect_warnings, merge_warnings
from tracediff.base.metrics import SNR_LIMIT_DB, snr_between
from tracediff.data.inputs.converted import follow_reference
from tracediff.data.inputs.images import record_preprocessing
from tracediff.data.inputs.samples import Inputs
from tracediff.data.preprocessing.value_range import warn_if_normalised_twice
from tracediff.data.traces.trace import ReadDeployed, ReadSample, Trace, TraceInfo
from tracediff.graph.model import InputSpec

CHECKED_SAMPLES = 3


class LiveTrace(Trace):
    reruns_for_each_chunk = True
    follows_reference = True  # False for a runner whose `specs` are already those of the samples

    def __init__(
        self, names: Sequence[str], specs: Sequence[InputSpec], inputs: Inputs, info: TraceInfo
    ) -> None:
        with collect_warnings() as renamed:
            self._converted = follow_reference(specs, inputs.reference if self.follows_reference else ())
        self.given_specs = [own.given for own in self._converted]  # as the samples hold them
        self.specs, self.inputs = specs, inputs.adapt(self.given_specs)
        self.outputs = list(info.topology.outputs if info.topology else ())
        preprocessing = record_preprocessing(inputs.preprocessing)
        with collect_warnings() as found:
            feed = self.feed(0)
            if self.onnx_model:
                warn_if_normalised_twice(self.onnx_model, feed)
        warnings = merge_warnings(inputs.warnings, info.warnings, renamed, found)
        super().__init__(
            names, self.inputs.labels, replace(info, preprocessing=preprocessing, warnings=warnings)
        )

    @abstractmethod
    def compile(self, names: Sequence[str] | None, among: Sequence[str] = ()) -> Run:
        """Make a run that returns the model's outputs and `names`; with None, the untouched model's run."""

    def feed(self, sample: int) -> Tensors:
        values = self.inputs.feed(sample, self.given_specs)
        return {own.name: own.convert(values[own.given.name]) for own in self._converted}

    def reader(self, names: Sequence[str], among: Sequence[str] = ()) -> ReadSample:
        fed = {spec.name for spec in self.specs}
        run = self.compile([name for name in names if name not in fed], among)

        def read(sample: int) -> Tensors:
            feed = self.feed(sample)
            return plain_feed(feed) | run(feed)

        return read

    def deployed_reader(self) -> ReadDeployed:
        """The untouched model runs first and is let go, so that two sessions' weights never share the memory."""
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
