"""Run a PyTorch module's export as a candidate. The module is its float model, so it lends a layer its results."""

from collections.abc import Mapping, Sequence

import numpy as np

from tracediff.backends.float_model import FloatModel, Injector
from tracediff.base.arrays import Array, Tensors
from tracediff.base.errors import TracediffError
from tracediff.experiments.experiment import Built, Expected
from tracediff.experiments.plan import InFloat, Plan
from tracediff.measure.paired_traces import PairedTraces

Results = dict[int, tuple[Array, Array]]  # by sample: the module's and the layer's, on the same inputs


def read_results(paired: PairedTraces, layers: Sequence[str], samples: Sequence[int]) -> dict[str, Results]:
    """Run each layer of the export on the module's own values. One that cannot be run so is left out."""
    results: dict[str, Results] = {name: {} for name in layers}
    for sample in samples:
        for name in layers:
            if (values := paired.read(name, sample)) and values.replayed is not None:
                results[name][sample] = values.replayed.copy(), values.unscaled.copy()
    return {name: by_sample for name, by_sample in results.items() if by_sample}


class ExportCandidate:
    """Puts a layer "in float" by taking its own error off. Only the `layers` with real results allow that."""

    is_prediction = False

    def __init__(
        self, paired: PairedTraces, model: FloatModel, results: Mapping[str, Results], samples: Sequence[int]
    ) -> None:
        self._corrections = {
            name: {sample: _subtract(*both) for sample, both in by_sample.items()}
            for name, by_sample in results.items()
            if all(got.dtype.kind == "f" and not np.isnan(got).any() for _, got in by_sample.values())
        }
        setup, self.layers = paired.setup, set(self._corrections)
        types = {name: values.dtype for name, held in self._corrections.items() for values in held.values()}
        self._injector = Injector(model, [types], types, setup.judge.tensors)
        judged = {name: setup.pairs[name].reference_tensor for name in setup.judged_tensors}
        read = paired.sides.reference.reader(list(judged.values()))
        self._plain, self._expected = dict[int, Tensors](), dict[int, Expected]()
        for sample in samples:
            feed, values = paired.feed(sample), read(sample)
            self._plain[sample] = self._injector.run_exact(feed)
            self._expected[sample] = Expected(
                {n: values[own] for n, own in judged.items()},
                paired.setup.find_padding(feed),
                paired.sides.reference.samples[sample],
            )

    def expect(self, sample: int) -> Expected:
        return self._expected[sample]

    def apply(self, plan: Plan) -> Built:
        if len(layers := plan.tensors(InFloat)) < len(plan):
            raise TracediffError("An export can only be given the module's results.")
        if others := layers - self.layers:
            raise TracediffError(
                f"The module's result can only replace real numbers, which {min(others)} lacks."
            )
        corrections = {name: self._corrections[name] for name in layers}

        def run(sample: int) -> Tensors:
            changes = {name: held[sample].view for name, held in corrections.items() if sample in held}
            got = self._injector.run_with_errors(self._plain[sample], changes)
            wanted = self._expected[sample].tensors
            return {
                name: got[name] for name in wanted if name in got and got[name].shape == wanted[name].shape
            }

        return Built(run)


def _subtract(wanted: Array, got: Array) -> Array:
    """Find what turns `got` into `wanted`: nothing where both hold the same infinity."""
    return np.where(wanted == got, 0, wanted - got).astype(got.dtype)
