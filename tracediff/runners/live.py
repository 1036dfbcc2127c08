"""What every runner shares: feeding a model, and checking the traced run against the untouched one."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property

import numpy as np

from tracediff.errors import WarningRecord
from tracediff.graph.model import InputSpec
from tracediff.inputs.images import normalisation
from tracediff.inputs.samples import Inputs
from tracediff.numerics.metrics import SNR_LIMIT_DB, snr_between
from tracediff.support.arrays import Array, Tensors, is_numeric
from tracediff.traces.trace import Reader, Trace, TraceInfo

Run = Callable[[Tensors], Tensors]

CHECKED_SAMPLES = 3
AGREEMENT_DB = 80.0  # float32 sums in another order differ by about 100 to 130 dB


class LiveTrace(Trace):
    def __init__(
        self, names: Sequence[str], specs: Sequence[InputSpec], inputs: Inputs, info: TraceInfo
    ) -> None:
        super().__init__(names, inputs.labels, info)
        self.specs, self.inputs = specs, inputs
        self.outputs = list(info.topology.outputs if info.topology else ())
        self._first_outputs: list[Tensors] = []
        if statistics := normalisation(inputs.preprocessing):
            mean, std = map(list, statistics)
            info.preprocessing = asdict(inputs.preprocessing) | {"mean": mean, "std": std}
            del info.preprocessing["scale"]

    @abstractmethod
    def compile(self, names: Sequence[str] | None) -> Run:
        """A run that returns the model's outputs and `names`; with None, the untouched model."""

    def feed(self, sample: int) -> Tensors:
        feed = self.inputs.feed(sample, self.specs)
        self.info.warnings += [notice for notice in self.inputs.warnings if notice not in self.info.warnings]
        return feed

    def reader(self, names: Sequence[str]) -> Reader:
        fed = {spec.name for spec in self.specs}
        run = self.compile([name for name in names if name not in fed])

        def read(sample: int) -> Tensors:
            feed = self.feed(sample)
            return {name: _plain(value) for name, value in feed.items()} | run(feed)

        return read

    def will_read(self, names: Sequence[str]) -> None:
        """The untouched model runs first and is let go, so that two sessions' weights never share the memory."""
        super().will_read(names)
        if not self._first_outputs:
            run = self.compile(None)
            self._first_outputs = [
                run(self.feed(sample)) for sample in range(len(self.samples))[:CHECKED_SAMPLES]
            ]

    @cached_property
    def _untouched(self) -> Run:
        return self.compile(None)

    def untouched_outputs(self, sample: int, traced: Tensors) -> Tensors:
        worst = SNR_LIMIT_DB if self.info.observer_snr_db is None else self.info.observer_snr_db
        if sample >= CHECKED_SAMPLES and worst >= AGREEMENT_DB:
            return {}
        is_known = sample < len(self._first_outputs)
        outputs = self._first_outputs[sample] if is_known else self._untouched(self.feed(sample))
        worst = min([worst, *(_agreement_db(value, traced[name]) for name, value in outputs.items())])
        self.info.observer_snr_db = worst
        if worst >= AGREEMENT_DB:
            return {}
        message = (
            f"Tracing changed {self.info.path.name}: its outputs agree with the untouched model's to only "
            f"{worst:.1f} dB. Output figures are the untouched model's; layer figures are the traced run's."
        )
        others = [notice for notice in self.info.warnings if notice.code != "observer-effect"]
        self.info.warnings = [*others, WarningRecord("observer-effect", message)]
        return outputs


def _agreement_db(untouched: object, traced: object) -> float:
    if not (isinstance(untouched, np.ndarray) and isinstance(traced, np.ndarray) and is_numeric(untouched)):
        return SNR_LIMIT_DB
    return snr_between(untouched, traced) if untouched.shape == traced.shape else -SNR_LIMIT_DB


def _plain(value: Array) -> Array:
    """bfloat16, float8 and 4-bit inputs, in types that numpy can store."""
    if isinstance(value, np.ndarray) and value.dtype.type.__module__ == "ml_dtypes":
        return value.astype(np.int8 if "int" in value.dtype.name else np.float32)
    return value
