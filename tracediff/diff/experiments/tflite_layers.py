"""Which layers a TFLite candidate quantizes, and what its converter would do if told to leave some out."""

import math
from collections.abc import Collection, Iterable, Mapping

from tracediff.diff.paired_traces import PairedTraces
from tracediff.graph.ops import CONVERSIONS, LINEAR_OPS
from tracediff.graph.requantize import params_for_range
from tracediff.graph.topology import Node
from tracediff.numerics.levels import QuantParams
from tracediff.runners.tflite.trace import TfliteTrace

_SAME_STEP = 0.01


class TfliteLayers:
    """Layers and tensors go by the reference's names."""

    def __init__(self, paired: PairedTraces, candidate: TfliteTrace) -> None:
        self._setup = setup = paired.setup
        self.params = {name: params for name in setup.pairs if (params := paired.declared_params(name))}
        # The candidate's operators in each layer.
        self._nodes = {
            name: candidate.file.topology.upstream([pair.candidate_tensor], setup.candidate_cuts)[0]
            for name, pair in setup.pairs.items()
        }
        self.weighted = [
            name
            for name, nodes in self._nodes.items()
            if any(
                n.op in LINEAR_OPS and any(s.params for s in candidate.file.stored_operands(n)) for n in nodes
            )
        ]
        self._rounding = {
            name
            for name, nodes in self._nodes.items()
            if any(n.op not in CONVERSIONS and n.outputs[0] in candidate.info.quantizations for n in nodes)
        }

    def find_adjustable(self, tensors: Iterable[str]) -> dict[str, QuantParams]:
        found = (name for name in tensors if name in self.params and name not in self._setup.rescaled)
        return {name: self.params[name] for name in found if self.params[name].limits}

    def is_dynamic(self, tensor: str) -> bool:
        return tensor in self.weighted and tensor not in self._rounding

    def is_quantized(self, tensor: str) -> bool:
        return tensor in self._rounding or tensor in self.weighted

    def add_copies(self, tensors: Collection[str]) -> list[str]:
        """Add the tensors that take over these ones' scale."""
        found = list(tensors)
        for name in found:
            found += [r for r in self._setup.readers[name] if r not in found and self._takes_scale(r, name)]
        return found

    def share_ranges(self, changed: Mapping[str, QuantParams]) -> dict[str, QuantParams]:
        """A pool, a Resize or a Concat must have its inputs' scale, so each such group gets one range for all."""
        found, wanted = dict[str, QuantParams](), self.params | dict(changed)
        for name, params in changed.items():
            if name not in found:
                tied = self._list_tied(name)
                ends = [end for member in tied for end in wanted[member].limits or ()]
                shared = params_for_range(min(ends), max(ends), params.dtype, is_symmetric=False)
                is_free = (
                    len(tied) == 1 or params.dtype != self.params[name].dtype
                )  # a QUANTIZE comes between
                found |= {name: params} if is_free else dict.fromkeys(tied, shared)
        return found

    def add_readers(self, layers: Collection[str]) -> set[str]:
        """Add what must be in float too, for these layers' results to be rounded no more."""
        copies = self.add_copies(layers)
        return set(copies).union(*(self._setup.readers[name] for name in copies if name in self.params))

    def list_nodes(self, layers: Collection[str]) -> list[Node]:
        quantized = filter(self.is_quantized, self._setup.in_graph_order(layers))
        return list(dict.fromkeys(node for name in quantized for node in self._setup.computing_nodes(name)))

    def _list_tied(self, tensor: str) -> list[str]:
        for name in (tied := [tensor]):
            sources = [source for source in self._setup.sources[name] if self._takes_scale(name, source)]
            tied += [
                other for other in dict.fromkeys([*sources, *self.add_copies([name])]) if other not in tied
            ]
        return tied

    def _takes_scale(self, reader: str, source: str) -> bool:
        first, second = (self.params[name].step if name in self.params else None for name in (reader, source))
        is_same = first and second and math.isclose(first, second, rel_tol=_SAME_STEP)
        return bool(is_same) and reader not in self.weighted
