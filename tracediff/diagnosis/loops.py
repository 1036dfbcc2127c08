"""Look inside each Loop and Scan: compare the two bodies, with each iteration as a sample.

Each side runs on its own carried values, so that the error builds up as it does in the whole model.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tracediff.backends.insides import LoopBody, list_loops
from tracediff.backends.options import plain_options
from tracediff.backends.ort import OrtTrace
from tracediff.base import thresholds
from tracediff.base.arrays import Array, Tensors
from tracediff.base.errors import TracediffError, collect_warnings, warn
from tracediff.base.metrics import snr_db
from tracediff.data.inputs.samples import Inputs
from tracediff.diagnosis.blame.examination import choose_samples
from tracediff.diagnosis.causes.catalogue import LayerCause
from tracediff.diagnosis.ranking import Ranking, rank_by_blame
from tracediff.graph.topology import Node, ValueGroups
from tracediff.judging.kinds import Choice
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.prepare import prepare
from tracediff.measure.setup import ComparisonSetup, Sides
from tracediff.measure.stats import ComparisonStats, measure_samples


@dataclass(frozen=True, eq=False)
class LoopEvidence:
    node: Node  # the reference's
    layers: list[str]  # the outer ones that hold it
    setup: ComparisonSetup  # of the bodies
    stats: ComparisonStats
    ranking: Ranking  # of the body's own tensors, by their part in one iteration's error
    snrs: dict[str, list[float]]  # accumulated, in each iteration

    def find_start(self, tensor: str) -> int | None:
        """The first iteration in which the tensor is poor."""
        return next((step for step, snr in enumerate(self.snrs[tensor]) if snr < thresholds.POOR_DB), None)

    def describe_course(self, tensor: str) -> str:
        snrs, start = self.snrs[tensor], self.find_start(tensor)
        course = f"Its SNR is {snrs[0]:.1f} dB in iteration 0"
        course += f", and {snrs[-1]:.1f} dB in iteration {len(snrs) - 1}" if len(snrs) > 1 else ""
        return (
            f"{course}; it first falls below {thresholds.POOR_DB:.0f} dB in iteration {start}."
            if start
            else f"{course}."
        )

    @property
    def diagnosis(self) -> LayerCause | None:
        """The leading body tensor's, as that of the whole loop."""
        first = self.ranking.order[0]
        found = self.ranking.diagnoses.get(first) if self.ranking.shares.get(first) else None
        return found and LayerCause(found.cause, f"At {first}, inside the {self.node.op}: {found.evidence}")

    def describe_leader(self) -> str:
        first, shares = self.ranking.order[0], self.ranking.shares
        share = shares[first] / sum(shares.values())
        place = f"Inside the {self.node.op}, {first} adds {share:.0%} of each iteration's new error."
        return f"{place} {self.describe_course(first)}"


def examine_loops(paired: PairedTraces, stats: ComparisonStats) -> Iterator[LoopEvidence]:
    sides, setup = paired.sides, paired.setup
    reference, candidate = sides.float_model, sides.candidate_model
    if not (reference and candidate and (loops := list_loops(reference))):
        return
    groups = ValueGroups(candidate.topology)
    held = {name: groups.of.get(pair.candidate_tensor, "") for name, pair in setup.pairs.items()}
    cuts, theirs = set(held.values()), list_loops(candidate)
    samples = choose_samples(stats, thresholds.EXAMINED_SAMPLES, thresholds.EXAMINED_SAMPLES)
    for node in loops:
        layers = [name for name in setup.pairs if node in setup.nodes(name)]
        near = candidate.topology.upstream([held[name] for name in layers], cuts)[0]
        twins = [other for other in theirs if other in near and other.op == node.op]
        try:
            if len(twins) != 1:
                raise TracediffError(f"The candidate has no such {node.op}.")
            feeds = [(sides.reference.feed(sample), sides.candidate.feed(sample)) for sample in samples]
            ours = LoopBody(reference, node, setup.cuts, plain_options(sides.options), feeds[0][0])
            other = LoopBody(candidate, twins[0], cuts, sides.options, feeds[0][1])
            if found := _compare_bodies(ours, other, feeds, layers):
                yield found
        except TracediffError as error:
            warn(
                "untraced-body",
                f"The body of the {node.op} that gives {node.outputs[0]} was not compared. {error}",
            )


def _compare_bodies(
    reference: LoopBody, candidate: LoopBody, feeds: Sequence[tuple[Tensors, Tensors]], layers: list[str]
) -> LoopEvidence | None:
    steps: list[tuple[int, Tensors, Tensors]] = []
    for ours, theirs in feeds:
        first, second = reference.list_feeds(ours), candidate.list_feeds(theirs)
        if len(first) != len(second):
            place = f"The {reference.node.op} that gives {reference.node.outputs[0]}"
            warn(
                "other-iterations",
                f"{place} runs {len(second)} times in the candidate, and {len(first)} in the reference.",
            )
        if not steps or len(steps) + len(first) <= thresholds.MOST_ITERATIONS:
            steps += zip(range(len(first)), first, second, strict=False)
    if not steps:
        return None
    with collect_warnings():  # they would speak of inputs and outputs that the user does not know
        traces = (
            _trace(reference, [step[1] for step in steps]),
            _trace(candidate, [step[2] for step in steps]),
        )
        sides = Sides(*traces, reference.model, candidate.model, candidate.options)
        paired = prepare(sides, [Choice("*", "values")])
        stats, energies = ComparisonStats(), defaultdict[str, dict[int, Array]](dict)
        for sample, (step, _, _) in enumerate(steps):
            stats += (found := measure_samples(paired, [sample]))
            for name, layer in found.layers.items():
                energies[name][step] = energies[name].get(step, 0) + layer.counted
        names = set(reference.names)
        # What the body is handed is the error of earlier iterations and layers, and none of its own.
        own = {
            name: layer if name in names else replace(layer, own=None) for name, layer in stats.layers.items()
        }
        stats = replace(stats, layers=own)
        assert paired.float_model
        ranking = rank_by_blame(paired, paired.float_model, stats, tries_remedies=False)
    order = [name for name in ranking.order if name in names and stats.layers[name].dtype.kind == "f"]
    snrs = {name: [snr_db(*energies[name][step]) for step in sorted(energies[name])] for name in order}
    ranking = replace(ranking, order=order)
    return LoopEvidence(reference.node, layers, paired.setup, stats, ranking, snrs) if order else None


def _trace(body: LoopBody, feeds: Sequence[Tensors]) -> OrtTrace:
    inputs = Inputs(list(map(str, range(len(feeds)))), [{None: feed.copy} for feed in feeds])
    return OrtTrace(body.model, inputs, body.options)
