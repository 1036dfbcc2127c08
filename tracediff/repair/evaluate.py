"""Run a model as it would be deployed, and score its results against the float model's."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracediff.errors import TracediffError, first_few
from tracediff.graph.model import Model
from tracediff.judging.judge import make_judge
from tracediff.judging.kinds import Choice
from tracediff.judging.metrics import OutputMetric
from tracediff.judging.padding import find_padding
from tracediff.numerics.metrics import channel_rows, noise, snr_db
from tracediff.pairing.pairs import pair_tensors
from tracediff.runners.options import RunOptions
from tracediff.runners.ort import OrtTrace
from tracediff.runners.session import Session
from tracediff.support.arrays import Array, Tensors

_AMPLE_DB = 40.0  # above this, one metric may give way to a worse one
SLIP_DB = 0.5
_SURE_GAIN_DB = 3.0
_LEAST_T = 1.0  # a smaller gain must be this many standard errors
_TIMED_RUNS = 9


@dataclass(frozen=True, eq=False)
class Score:
    metrics: list[OutputMetric]
    energies: Array  # by sample, then metric: signal and error
    mean_errors: dict[str, Array]  # of each judged tensor, by sample and channel

    @cached_property
    def by_metric(self) -> list[float]:
        return [snr_db(*pooled) for pooled in self.energies.sum(axis=0)]

    @property
    def snr_db(self) -> float:
        """The worst metric's, which is what the user is told."""
        return min(self.by_metric)

    @property
    def merit_db(self) -> float:
        """All metrics' noise together, so that progress on one is not hidden by another as bad."""
        return snr_db(1, sum(map(noise, self.by_metric)))

    @property
    def _noises(self) -> Array:
        """Each sample's part in the noise."""
        with np.errstate(all="ignore"):
            return np.nan_to_num(self.energies[..., 1] / self.energies[..., 0].sum(axis=0)).sum(axis=1)

    @property
    def worst_samples(self) -> list[int]:
        """All samples, the worst first."""
        return np.argsort(-self._noises).tolist()

    def is_worse_than(self, other: "Score") -> bool:
        both = zip(self.by_metric, other.by_metric, strict=True)
        return self.snr_db < other.snr_db or any(new < min(old - SLIP_DB, _AMPLE_DB) for new, old in both)

    def beats(self, other: "Score", least_db: float) -> bool:
        """Any change rounds every later value anew, so a small gain must show across the samples."""
        gain = self.merit_db - other.merit_db
        if gain < least_db:
            return False
        if gain >= _SURE_GAIN_DB or len(self.energies) < 2:
            return True
        saved = other._noises - self._noises
        return bool(saved.mean() > _LEAST_T * saved.std(ddof=1) / np.sqrt(saved.size))


class Evaluator:
    """Holds the float model's results on some samples."""

    def __init__(
        self, reference: OrtTrace, quantized: Model, options: RunOptions, choices: Sequence[Choice]
    ) -> None:
        self._reference, self._options = reference, options
        topology = reference.model.topology
        if missing := [name for name in topology.outputs if name not in quantized.topology.outputs]:
            raise TracediffError(
                f"{quantized.path} has the outputs {first_few(quantized.topology.outputs)}, but the float model has "
                f"{first_few(missing)}. Give the float model that it was made from."
            )
        run = reference.reader(topology.outputs)
        outputs = {name: values for name, values in run(0).items() if name in topology.outputs}
        self._judge = make_judge(topology, topology.activations, outputs, reference.feed(0), choices)
        if set(self._judge.tensors) - set(topology.outputs):  # only those that survive fusion can be read
            paired = self._pair(OrtTrace(quantized, reference.inputs, options))
            self._judge = make_judge(topology, paired, outputs, reference.feed(0), choices)
        names, samples = self._judge.tensors, range(len(reference.samples))
        self._inner = [name for name in names if name not in topology.outputs]
        self._expected = [
            {name: values[name] for name in names} for values in map(reference.reader(names), samples)
        ]
        self._padding = [find_padding(reference.feed(sample)) for sample in samples]
        # One flipped label would outweigh any gain, so labels count only where there are no real values.
        real = [
            metric for metric in self._judge.metrics if self._expected[0][metric.tensor].dtype.kind == "f"
        ]
        self.metrics = real or list(self._judge.metrics)
        if not self.metrics:
            raise TracediffError(
                f"No output of {quantized.path} is a tensor of numbers, so none can be scored."
            )

    @property
    def fewest_values(self) -> int:
        """The size of the smallest judged tensor."""
        return min(self._expected[0][metric.tensor].size for metric in self.metrics)

    def score(self, model: Model) -> Score:
        run, energies, means = self._compile(model), [], defaultdict(list)
        topology = self._reference.model.topology
        for sample, expected in enumerate(self._expected):
            found = run(sample)
            sums = self._judge.score(expected, found, self._padding[sample]).energies
            energies.append([sums.get(metric, np.zeros(2)) for metric in self.metrics])
            for name in dict.fromkeys(metric.tensor for metric in self.metrics):
                if (
                    expected[name].dtype.kind == "f"
                    and expected[name].size
                    and expected[name].shape == found[name].shape
                ):
                    errors = channel_rows(found[name] - expected[name], topology.channel_axis(name))
                    means[name].append(errors.mean(axis=1, dtype=float))
        even = {name: np.array(rows) for name, rows in means.items() if len({row.size for row in rows}) == 1}
        return Score(self.metrics, np.array(energies), even)

    def latency_ms(self, model: Model) -> float:
        session, feed = Session(model, self._options), self._reference.inputs.feed(0, model.inputs)
        times = []
        for _ in range(_TIMED_RUNS):
            start = time.perf_counter()
            session.run(feed)
            times.append(time.perf_counter() - start)
        return 1000 * statistics.median(times)

    def _pair(self, trace: OrtTrace) -> dict[str, str]:
        return {pair.tensor: pair.candidate_tensor for pair in pair_tensors(self._reference, trace)[0]}

    def _compile(self, model: Model) -> Callable[[int], Tensors]:
        """Outputs come from the untouched model. Logits need a trace, which keeps the deployed kernels."""
        inputs, session = self._reference.inputs, Session(model, self._options)
        if not self._inner:
            return lambda sample: session.run(inputs.feed(sample, model.inputs))
        trace = OrtTrace(model, inputs, self._options)
        pairs = {name: other for name, other in self._pair(trace).items() if name in self._inner}
        if len(pairs) < len(self._inner):
            raise TracediffError(f"The runtime fused away {first_few(set(self._inner) - pairs.keys())}.")
        read = trace.reader(list(pairs.values()))

        def run(sample: int) -> Tensors:
            traced = read(sample)
            logits = {name: trace.real(other, traced[other]) for name, other in pairs.items()}
            return logits | session.run(inputs.feed(sample, model.inputs))

        return run
