"""A module's hooked values as a Trace, paired with the tensors of its float export.

The two compute the same to float32's precision, so equal values are a sure pair. After a fault nothing is equal:
there the value matcher takes over, and each pair that it guesses must be borne out by a replay.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from tracediff.base import thresholds
from tracediff.base.arrays import Array
from tracediff.base.errors import first_few, warn
from tracediff.base.metrics import snr_between
from tracediff.data.traces.trace import Trace
from tracediff.graph.ops import MOVES
from tracediff.graph.topology import Node
from tracediff.pairing.dumps.dump import Dump
from tracediff.pairing.dumps.open import check_sample_count, write_requested_map
from tracediff.pairing.dumps.traces import MatchedDump
from tracediff.pairing.eager.recording import Recording, is_inside, read_scopes
from tracediff.pairing.values.alignment import Alignment, Changes, Clues
from tracediff.pairing.values.decoder import Decoder, Decoding, Pairing
from tracediff.pairing.values.entries import Entry
from tracediff.pairing.values.matcher import Matcher, ValueMatch
from tracediff.pairing.values.reference import SampledReference
from tracediff.pairing.values.sample import ValueSample

_NO_TWIN = "no tensor of the export holds it: fused, folded or left out"


@dataclass(frozen=True)
class HookedMatch:
    match: ValueMatch
    owners: Mapping[str, str]  # by tensor: the module that computed its hooked value
    modules: Collection[str]
    scopes: Mapping[Node, str]
    skipped: Mapping[str, str]  # by tensor: a module whose result its layer should read, and does not
    resized: Mapping[str, Entry]  # by tensor: the result of its module, where that has another shape


def is_same_model(reference: SampledReference, candidate: Trace) -> bool:
    return bool(reference.model) and reference.trace.info.model_sha256 == candidate.info.model_sha256


class HookedTrace(MatchedDump):
    def __init__(self, dump: Dump, reference: SampledReference) -> None:
        check_sample_count(dump, reference)
        self.hooks = _match_hooked(dump, reference)
        self.recording = dump if isinstance(dump, Recording) else None
        self._has_own_shape = {
            name
            for name, pairing in self.hooks.match.pairings.items()
            if pairing.matched_by == "position"
            or pairing.entry.file.read([pairing.decoding.dtype])[0].shape == reference.shapes[name]
        }
        super().__init__(dump, reference, self.hooks.match, with_graph=True)
        if self.recording:
            self.samples = list(reference.trace.samples)
            self.info = replace(self.info, runtime={"version": self.recording.version})
        write_requested_map(self)

    def list_modules(self, tensor: str) -> list[str]:
        """List the modules that could make the layer which ends in `tensor` wrong, in order. The top one is "".

        Besides the one that gave its result, those are the ones whose nodes in it hold a weight or another constant.
        """
        topology, hooks = self.reference.topology, self.hooks
        if tensor not in hooks.owners or tensor not in topology.producers:
            return []
        modules = []
        for node in filter(hooks.scopes.__contains__, topology.upstream([tensor], self._pairings)[0]):
            if node.op not in MOVES and 0 < len(topology.operands(node)) < len(node.inputs):
                # torch.export puts a Conv in the BatchNorm that it folds in, but keeps the weight's name.
                if node.op.startswith("Conv") and node.inputs[1].removesuffix(".weight") in hooks.modules:
                    modules.append(node.inputs[1].removesuffix(".weight"))
                modules.append(hooks.scopes[node])
        return list(dict.fromkeys([*modules, hooks.owners[tensor]]))

    def find_resized(self, tensor: str) -> str | None:
        """Find the first tensor in the layer whose module gives another shape."""
        nodes = self.reference.topology.upstream([tensor], self._pairings)[0]
        return next((name for node in nodes for name in node.outputs if name in self.hooks.resized), None)

    def list_untraced(self, tensor: str) -> list[str]:
        """List the modules that ran within the layer and read a tensor out, and whose own code left no node."""
        if not self.recording:
            return []
        topology, owners = self.reference.topology, self.recording.owners
        suspects = {readout.module for readout in self.recording.readouts if not readout.is_library}
        suspects -= {scope for node, scope in self.hooks.scopes.items() if topology.operands(node)}
        entries, sources = list(owners), topology.upstream([tensor], self._pairings)[1]
        *starts, end = (
            entries.index(self._pairings[name].entry.name) if name in self._pairings else -1
            for name in [*sources, tensor]
        )
        between = entries[min(starts, default=-1) + 1 : end]
        return [owners[name] for name in between if owners[name] in suspects]

    def has_nodes(self, module: str) -> bool:
        """Whether the export computes anything in the module."""
        topology = self.reference.topology
        scopes = self.hooks.scopes.items()
        return any(topology.operands(node) and is_inside(scope, module) for node, scope in scopes)

    def name_module(self, module: str) -> str:
        return module or (self.info.path.name if self.recording else "the top module")

    def _list_transposed(self) -> list[str]:
        return []  # a module has no layout of its own: its export only moves the values at another point

    def _read(self, name: str, sample: int) -> Array:
        """Read a value in the shape that it has: another one in a later sample is a finding, and no damaged file."""
        if name not in self._has_own_shape:
            return super()._read(name, sample)
        pairing = self._pairings[name]
        (values,) = self.dump.entry(pairing.entry.key, sample).file.read([pairing.decoding.dtype])
        is_real = values.dtype.kind == self.reference.dtypes[name].kind
        return values.astype(self.reference.dtypes[name], copy=False) if is_real else values


def _match_hooked(dump: Dump, reference: SampledReference) -> HookedMatch:
    recording = dump if isinstance(dump, Recording) else None
    owners = {e: recording.owners[e.name] if recording else e.name for e in dump.entries.values()}
    modules = recording.modules if recording else list(owners.values())
    scopes = read_scopes(reference.model, modules) if reference.model else {}
    decoder, clues = Decoder(reference), Clues()
    results = recording.outputs if recording else {}
    outputs = {t: dump.entries["", name] for t, name in results.items() if t in reference.shapes}
    outputs = _reorder(outputs, reference, decoder)
    hints = _list_hints(reference, owners, scopes)
    for entry in owners:
        if entry.refusal:
            clues.refused[entry] = entry.refusal
        elif entry.tensor in reference.shapes:
            clues.named[entry.tensor] = [entry]
        elif entry not in outputs.values():
            clues.free[entry] = hints[entry]
    clues.named |= {t: [entry] for t, entry in outputs.items() if decoder.has_size(entry, t)}
    _name_equals(clues, reference, decoder)
    resized = _find_resized(clues, owners, reference, decoder)
    alignment = Alignment(list(owners), reference, decoder, clues)
    Matcher(alignment).run()
    skipped = _settle(alignment) if reference.model else {}
    # A result in another shape is a finding.
    paired = alignment.paired | {t: _pair_as_it_is(entry, t, decoder) for t, entry in outputs.items()}
    for tensor in (
        name for name in reference.topology.outputs if name in reference.shapes and name not in paired
    ):
        # No hook sees a last flatten or squeeze.
        if earlier := paired.get(reference.topology.origin(tensor, MOVES - {"Transpose"}, paired)):
            for pairing in decoder.list_pairings(earlier.entry, tensor)[:1]:
                paired[tensor] = pairing
    pairings = {tensor: paired[tensor] for tensor in reference.shapes if tensor in paired}
    held = {pairing.entry for pairing in pairings.values()}
    refused = {entry: _NO_TWIN for entry in owners if entry not in held} | clues.refused
    return HookedMatch(
        ValueMatch(pairings, refused, [], [], {}),
        {tensor: owners[pairing.entry] for tensor, pairing in pairings.items()},
        modules,
        scopes,
        {tensor: owners[entry] for tensor, entry in skipped.items()},
        resized,
    )


def _reorder(outputs: dict[str, Entry], reference: SampledReference, decoder: Decoder) -> dict[str, Entry]:
    """Give each output the result that equals it, if that is not the one in its place."""
    placed = dict(outputs)
    for tensor in outputs:
        target = reference.sampled.get(tensor)
        equal = [
            t
            for t, e in placed.items()
            if any(_is_equal(p, target) for p in decoder.list_pairings(e, tensor))
        ]
        if len(equal) == 1:
            placed[tensor], placed[equal[0]] = placed[equal[0]], placed[tensor]
    if moved := [tensor for tensor in outputs if placed[tensor] != outputs[tensor]]:
        warn(
            "output-order",
            f"The export has the module's results in another order, at {first_few(moved)}. They were paired by "
            "value. Check that output_names calls each what it is.",
        )
    return placed


def _find_resized(
    clues: Clues, owners: Mapping[Entry, str], reference: SampledReference, decoder: Decoder
) -> dict[str, Entry]:
    resized = dict[str, Entry]()
    for entry in (entry for entry in clues.free if entry.name == owners[entry]):
        for shape in filter(None, decoder.list_shapes(entry).values()):
            alike = [tensor for tensor in clues.free[entry] if len(reference.shapes[tensor]) == len(shape)]
            if all(reference.shapes[tensor] != shape for tensor in alike):
                resized |= dict.fromkeys(alike, entry)
    return resized


def _list_hints(
    reference: SampledReference, owners: Mapping[Entry, str], scopes: Mapping[Node, str]
) -> dict[Entry, set[str]]:
    """List what each entry may hold: what leaves its module's nodes, and any tensor that has its name."""
    topology, leaving = reference.topology, defaultdict(set)
    for node, scope in scopes.items():
        for name in filter(reference.shapes.__contains__, node.outputs):
            readers = [scopes.get(reader) for reader in topology.consumers(name)]
            if name in topology.outputs or any(reader != scope for reader in readers):
                leaving[scope].add(name)
    return {entry: leaving[owner] | set(reference.names.meant_by(entry)) for entry, owner in owners.items()}


def _name_equals(clues: Clues, reference: SampledReference, decoder: Decoder) -> None:
    """Pair each tensor with a free entry that equals it. Of several, take the hinted one, then the first."""
    equals, places = list[tuple[tuple[bool, bool, int], str, Entry]](), reference.topology.activations
    for entry, hints in clues.free.items():
        for tensor in dict.fromkeys([*hints, *decoder.list_alike(entry)]):
            for pairing in decoder.list_pairings(entry, tensor)[:1]:
                is_telling = tensor in hints or pairing.sampled.values.any()
                if is_telling and _is_equal(pairing, reference.sampled.get(tensor)):
                    rank = not decoder.has_own_shape(entry, tensor), tensor not in hints, places[tensor]
                    equals.append((rank, tensor, entry))
    for _, tensor, entry in sorted(equals, key=lambda equal: equal[0]):
        if tensor not in clues.named and entry in clues.free:
            clues.named[tensor] = [entry]
            clues.reasons[entry, tensor] = "value"
            del clues.free[entry]
    for *_, entry in equals:  # copies, which could only be paired wrongly
        clues.free.pop(entry, None)


def _is_equal(
    pairing: Pairing, target: ValueSample | None, least_db: float = thresholds.FLOAT_NOISE_DB
) -> bool:
    return target is not None and snr_between(pairing.sampled.values, target.values) >= least_db


def _pair_as_it_is(entry: Entry, tensor: str, decoder: Decoder) -> Pairing:
    (values,) = decoder.arrays(entry)
    decoding = Decoding(values.dtype.name, tuple(range(values.ndim)))
    return Pairing(entry, tensor, decoding, ValueSample(values), "position")


def _settle(alignment: Alignment) -> dict[str, Entry]:
    """Drop the guesses that nothing bears out, and find the entries that a wrong layer should have read."""
    topology, clues = alignment.reference.topology, alignment.clues

    def is_exact(tensor: str, changes: Changes | None = None) -> bool:
        target = alignment.expect(tensor, changes)
        return _is_equal(alignment.paired[tensor], target, thresholds.NEGLIGIBLE_DB)

    skipped, wrong_guesses = dict[str, Entry](), set[str]()
    for tensor in [name for name in alignment.reference.shapes if name in alignment.paired]:
        pairing = alignment.paired[tensor]
        is_equal = _is_equal(pairing, alignment.reference.sampled.get(tensor))
        if is_equal or tensor in topology.inputs or is_exact(tensor):
            continue
        if tensor not in clues.named and tensor not in topology.outputs:
            readers = list(alignment.find_readers(tensor))
            is_needless = readers and all(is_exact(name, {tensor: None}) for name in readers)
            if is_needless or not (tensor in clues.free[pairing.entry] or any(map(is_exact, readers))):
                alignment.change({tensor: None})
                continue
        others = _list_other_sources(alignment, tensor)
        other = next((pairing for pairing in others if is_exact(tensor, {pairing.tensor: pairing})), None)
        if other and other.tensor in wrong_guesses:  # as a Conv's own result is, with its BatchNorm folded in
            alignment.change({other.tensor: other})
        elif other:
            skipped[tensor] = other.entry
        elif tensor not in clues.named:
            wrong_guesses.add(tensor)
    return skipped


def _list_other_sources(alignment: Alignment, tensor: str) -> Iterator[Pairing]:
    """List the entries that were left over, the nearest first, as each tensor that the layer reads."""
    place = alignment.places[alignment.paired[tensor].entry]
    nearest = sorted(alignment.left_over, key=lambda entry: abs(alignment.places[entry] - place))
    for source in alignment.reference.topology.upstream([tensor], alignment.paired)[1]:
        fitting = [entry for entry in nearest if alignment.decoder.has_own_shape(entry, source)]
        for entry in fitting[: thresholds.LEADING_LAYERS]:
            yield from alignment.decoder.list_pairings(entry, source)[:1]
