"""A module's hooked values as a Trace, under the names of its export's tensors."""

from dataclasses import replace

from tracediff.base.arrays import Array
from tracediff.data.traces.trace import Trace
from tracediff.graph.ops import MOVES
from tracediff.pairing.dumps.entries import Dump
from tracediff.pairing.dumps.open import check_sample_count, write_requested_map
from tracediff.pairing.dumps.reference import DumpReference
from tracediff.pairing.dumps.traces import MatchedDump
from tracediff.pairing.eager.match import match_hooked
from tracediff.pairing.eager.recording import Recording
from tracediff.pairing.eager.scopes import is_inside


def is_same_model(reference: DumpReference, candidate: Trace) -> bool:
    return bool(reference.model) and reference.trace.info.model_sha256 == candidate.info.model_sha256


class HookedTrace(MatchedDump):
    def __init__(self, dump: Dump, reference: DumpReference) -> None:
        check_sample_count(dump, reference)
        self.found = match_hooked(dump, reference)
        self.recording = dump if isinstance(dump, Recording) else None
        self._has_own_shape = {
            name
            for name, pairing in self.found.match.pairings.items()
            if pairing.matched_by == "position"
            or pairing.entry.file.read([pairing.decoding.dtype])[0].shape == reference.shapes[name]
        }
        super().__init__(dump, reference, self.found.match, with_graph=True)
        if self.recording:
            self.samples = list(reference.trace.samples)
            self.info = replace(self.info, runtime={"version": self.recording.version})
        write_requested_map(self)

    def list_modules(self, tensor: str) -> list[str]:
        """List the modules that could make the layer which ends in `tensor` wrong, in order. The top one is "".

        Besides the one that gave its result, those are the ones whose nodes in it hold a weight or another constant.
        """
        topology, found = self.reference.topology, self.found
        if tensor not in found.owners or tensor not in topology.producers:
            return []
        modules = []
        for node in filter(found.scopes.__contains__, topology.upstream([tensor], self._pairings)[0]):
            if node.op not in MOVES and 0 < len(topology.operands(node)) < len(node.inputs):
                # torch.export puts a Conv in the BatchNorm that it folds in, but keeps the weight's name.
                if node.op.startswith("Conv") and node.inputs[1].removesuffix(".weight") in found.modules:
                    modules.append(node.inputs[1].removesuffix(".weight"))
                modules.append(found.scopes[node])
        return list(dict.fromkeys([*modules, found.owners[tensor]]))

    def find_resized(self, tensor: str) -> str | None:
        """Find the first tensor in the layer whose module gives another shape."""
        nodes = self.reference.topology.upstream([tensor], self._pairings)[0]
        return next((name for node in nodes for name in node.outputs if name in self.found.resized), None)

    def list_untraced(self, tensor: str) -> list[str]:
        """List the modules that ran within the layer and read a tensor out, and whose own code left no node."""
        if not self.recording:
            return []
        topology, owners = self.reference.topology, self.recording.owners
        suspects = {readout.module for readout in self.recording.readouts if not readout.is_library}
        suspects -= {scope for node, scope in self.found.scopes.items() if topology.operands(node)}
        entries, sources = list(owners), topology.upstream([tensor], self._pairings)[1]
        *starts, end = (
            entries.index(self._pairings[name].entry.name) if name in self._pairings else -1
            for name in [*sources, tensor]
        )
        return [
            owners[name] for name in entries[min(starts, default=-1) + 1 : end] if owners[name] in suspects
        ]

    def has_nodes(self, module: str) -> bool:
        """Whether the export computes anything in the module."""
        topology = self.reference.topology
        scopes = self.found.scopes.items()
        return any(topology.operands(node) and is_inside(scope, module) for node, scope in scopes)

    def name_module(self, module: str) -> str:
        return module or (self.info.path.name if self.recording else "the top module")

    def _list_transposed(self) -> list[str]:
        return []  # a module has no layout of its own: its export only moves the values at another point

    def _read(self, name: str, sample: int) -> Array:
        """A shape that differs in a later sample is a finding, and no damaged file."""
        if name not in self._has_own_shape:
            return super()._read(name, sample)
        pairing = self._pairings[name]
        (values,) = self.dump.entry(pairing.entry.key, sample).file.read([pairing.decoding.dtype])
        is_real = values.dtype.kind == self.reference.dtypes[name].kind
        return values.astype(self.reference.dtypes[name], copy=False) if is_real else values
