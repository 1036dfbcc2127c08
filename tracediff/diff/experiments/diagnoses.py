"""Name the causes of layers as they are asked for."""

from collections.abc import Collection
from copy import deepcopy

from tracediff.diff.causes.catalogue import Diagnosis
from tracediff.diff.causes.layer_error import LayerError
from tracediff.diff.causes.table import diagnose, diagnose_rounding
from tracediff.diff.measure import ComparisonStats
from tracediff.diff.paired_traces import PairedTraces
from tracediff.diff.result import LayerValues
from tracediff.runners.float_model import FloatModel
from tracediff.support.progress import track

_MOST_KEPT_VALUES = 1 << 18  # of one layer, over all samples; enough to name its cause


class Diagnoses:
    def __init__(
        self, paired: PairedTraces, model: FloatModel, stats: ComparisonStats, samples: list[int]
    ) -> None:
        self._paired, self._model, self._stats, self._samples = paired, model, stats, samples
        self.found: dict[str, Diagnosis] = {}
        self.as_coarse: dict[str, Diagnosis] = {}  # for a layer that only rounds, should that prove to matter
        # On the worst sample, of the layers that were asked for first.
        self.values: dict[str, LayerValues] = {}

    def add(self, tensors: Collection[str]) -> None:
        """Each call reads the traces again, so ask for many layers at once."""
        paired = self._paired
        wanted = paired.setup.in_graph_order(set(tensors) - self.found.keys())
        is_first = not self.values
        for chunk in dict.fromkeys(paired.setup.chunk_of[name] for name in wanted):
            held: dict[str, list[LayerValues]] = {n: [] for n in wanted if paired.setup.chunk_of[n] == chunk}
            for sample in track(self._samples, "Naming causes"):
                for name in [name for name in held if sample not in self._stats.layers[name].inherits_nan]:
                    if (values := paired.read(name, sample)) and values.replayed is not None:
                        is_enough = (
                            values.reference.size + sum(v.reference.size for v in held[name])
                            >= _MOST_KEPT_VALUES
                        )
                        # Without a copy, the values would keep their session's whole arena alive.
                        held[name].append(values if is_enough and not is_first else deepcopy(values))
                        if is_enough:
                            self._diagnose(name, held.pop(name), is_first)
            for name, samples in held.items():
                self._diagnose(name, samples, is_first)

    def _diagnose(self, tensor: str, samples: list[LayerValues], keeps_values: bool) -> None:
        if not samples:
            return
        layer = LayerError(self._paired, self._model, tensor, samples)
        self.found[tensor] = diagnose(layer)
        if self.found[tensor].cause.code == "rounding":
            self.as_coarse[tensor] = diagnose_rounding(layer)
        if keeps_values:
            self.values[tensor] = samples[0]
