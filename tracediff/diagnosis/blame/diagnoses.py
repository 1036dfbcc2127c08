"""Name the causes of layers as they are asked for."""

from collections.abc import Collection

from tracediff.backends.float_model import FloatModel
from tracediff.base import thresholds
from tracediff.base.progress import track
from tracediff.diagnosis.causes.catalogue import LayerCause, Severity
from tracediff.diagnosis.causes.layer_error import LayerError
from tracediff.diagnosis.causes.table import diagnose, diagnose_rounding
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.sample_chunk import LayerValues
from tracediff.measure.stats import ComparisonStats

_MOST_KEPT_VALUES = 1 << 18  # of one layer, over all samples; enough to name its cause


class Diagnoses:
    def __init__(
        self, paired: PairedTraces, model: FloatModel, stats: ComparisonStats, samples: list[int]
    ) -> None:
        self._paired, self._model, self._stats, self._samples = paired, model, stats, samples
        self._searched_in_vain: list[float] = []  # the own SNRs of layers with weights
        self.found: dict[str, LayerCause] = {}
        # For a layer that only rounds, should that prove to matter.
        self.as_coarse: dict[str, LayerCause] = {}
        # On the worst sample, of the layers that were asked for first, unless they are large.
        self.values: dict[str, LayerValues] = {}

    def add(self, tensors: Collection[str]) -> None:
        """Each call reads the traces again, so ask for many layers at once."""
        wanted, is_first = set(tensors) - self.found.keys(), not self.found
        paired = self._paired.focus(wanted)
        for chunk in track(paired.setup.chunks if wanted else [], "Naming causes"):
            held: dict[str, list[LayerValues]] = {name: [] for name in chunk if name in wanted}
            for sample in self._samples:
                for name in [name for name in held if sample not in self._stats.layers[name].inherits_nan]:
                    if (values := paired.read(name, sample)) and values.replayed is not None:
                        held[name].append(values)
                        if sum(v.reference.size for v in held[name]) >= _MOST_KEPT_VALUES:
                            self._diagnose(name, held.pop(name), is_first)
            while held:
                self._diagnose(name := next(iter(held)), held.pop(name), is_first)
            values = None  # or two chunks would be in memory at once

    def read(self, tensor: str) -> LayerError | None:
        """Read a layer that has a cause again, on its worst sample."""
        values = self._paired.read(tensor, sample := self._find_worst(tensor))
        if values is None or values.replayed is None:
            return None
        return LayerError(self._paired, self._model, tensor, [values], sample)

    def _find_worst(self, tensor: str) -> int:
        return next(n for n in self._samples if n not in self._stats.layers[tensor].inherits_nan)

    def _diagnose(self, tensor: str, samples: list[LayerValues], keeps_values: bool) -> None:
        if not samples:
            return
        layer = LayerError(self._paired, self._model, tensor, samples, self._find_worst(tensor))
        # Unseen weights leave an error in every layer. A change no larger than that could not be told from it.
        has_weights = any(map(self._model.topology.has_weights, layer.nodes))
        peers = sum(snr < layer.snr_db + thresholds.CLEAR_DB for snr in self._searched_in_vain)
        layer.is_usual = has_weights and peers > 1 and layer.snr_db > thresholds.BROKEN_LAYER_DB
        self.found[tensor] = diagnose(layer)
        if has_weights and layer.changes_tried and self.found[tensor].cause.severity is not Severity.FAULT:
            self._searched_in_vain.append(layer.snr_db)
        if self.found[tensor].cause.code == "rounding":
            self.as_coarse[tensor] = diagnose_rounding(layer)
        size = sum(array.nbytes for array in samples[0].list_arrays().values())
        if keeps_values and size * thresholds.LEADING_LAYERS <= self._paired.sides.spare_bytes:
            self.values[tensor] = samples[0]
