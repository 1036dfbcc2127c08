"""A candidate that the user's toolchain builds. It takes one kind of change: layers kept at a higher precision."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from tracediff.backends.toolchain.builder import SPENT
from tracediff.backends.toolchain.jobs import list_kept
from tracediff.backends.toolchain.trace import BuiltTrace, compare_outputs, take_sample
from tracediff.base import thresholds
from tracediff.base.arrays import Tensors
from tracediff.base.errors import TracediffError, pluralize, warn
from tracediff.experiments.experiment import Built, Experiment, Trial
from tracediff.experiments.layers import Layers
from tracediff.experiments.plan import InFloat, Plan
from tracediff.graph.topology import Node, split_around

_FEW_LAYERS = 8  # a longer list is shortened by halves at first


class BuiltLayers(Layers):
    """Nothing is known of the toolchain's scales, so any layer may round what it reads and writes."""

    def is_quantized(self, layer: str) -> bool:
        return layer not in self.setup.topology.inputs

    def list_nodes(self, layers: Collection[str]) -> list[Node]:
        """Leave out the nodes that only work out shapes."""
        trace = self.paired.sides.candidate
        assert isinstance(trace, BuiltTrace)
        listed = set(super().list_nodes(layers))
        return [node for node in trace.jobs.nodes if node in listed]

    def add_readers(self, layers: Collection[str]) -> set[str]:
        return {*layers, *(reader for name in layers for reader in self.setup.readers[name])}


@dataclass(frozen=True)
class BuiltCandidate:
    """Its builds are never exposed. Where the toolchain takes no list, the model is cut around the layers instead."""

    layers: Layers
    trace: BuiltTrace
    is_recalibrated: bool = False  # on the inputs themselves
    is_prediction = False

    def apply(self, plan: Plan) -> Built:
        if len(kept := plan.tensors(InFloat)) < len(plan):
            raise TracediffError("A toolchain can only be told which layers to keep at a higher precision.")
        if self.is_recalibrated:
            trace, plain = self.trace, self.trace.jobs.plain
            first = {name: stack[: thresholds.MOST_TRACED_SAMPLES] for name, stack in plain.inputs.items()}
            build = trace.builder.build(
                trace.command, replace(plain, calibration=first), "calibrated on the inputs"
            )
            return Built(partial(take_sample, build.outputs))
        nodes = self.layers.list_nodes(kept)
        outputs = (self._build_with_list(nodes) or self._build_around(nodes)) if nodes else self.trace.plain
        return Built(partial(take_sample, outputs))

    def _build_with_list(self, nodes: Sequence[Node]) -> Tensors | None:
        """None where lists are of no use."""
        trace = self.trace
        if trace.is_cut:
            return None
        outputs = self._build(nodes)
        if outputs is None and trace.takes_lists is None:
            # It may only be these operators that it cannot keep. Any toolchain that takes a list can keep a Conv.
            weighted = list(filter(trace.jobs.topology.has_weights, trace.jobs.nodes))
            control = [node for node in trace.jobs.nodes if node in (*nodes, *weighted[:2], *weighted[-1:])]
            trace.takes_lists = self._build(control) is not None
            trace.is_cut = not trace.takes_lists
        if outputs is None and not trace.is_cut:
            raise TracediffError("That list had no effect on the build.")
        return outputs

    def _build(self, nodes: Sequence[Node]) -> Tensors | None:
        """None if the list has no effect."""
        trace, job = self.trace, replace(self.trace.jobs.plain, keep=nodes)
        build = trace.builder.build(trace.command, job, f"keeping {pluralize(len(nodes), 'node')}")
        alike_db = min(thresholds.FLOAT_NOISE_DB, trace.repeat_snr_db - thresholds.NOTABLE_LOSS_DB)
        if build.kept == set() or compare_outputs(trace.plain, build.outputs) >= alike_db:
            return None
        trace.takes_lists = True
        trace.settings[frozenset(nodes)] = build.setting, build.record
        if build.kept:
            trace.ignored |= {n for n in nodes if build.kept.isdisjoint(chain(*list_kept([n]).values()))}
        return build.outputs

    def _build_around(self, kept: Sequence[Node]) -> Tensors:
        """Run the kept nodes here, in float, and have the toolchain build each part between them."""
        trace, jobs = self.trace, self.trace.jobs
        known: Tensors = {}
        for number, nodes in split_around(jobs.nodes, kept).items():
            if number % 2:
                known |= jobs.run_in_float(nodes, known)
            else:
                purpose = f"a cut of {pluralize(len(nodes), 'node')}"
                known |= trace.builder.build(trace.command, jobs.cut(nodes, known), purpose).outputs
        return trace.plain | known


def grow_list(
    experiment: Experiment,
    layers: Layers,
    order: list[str],
    best: Trial,
    is_met: Callable[[Trial], bool],
    most: int,
) -> Trial:
    """Keep ever more of the leading layers, with their readers, up to `most` in all."""
    count, kept = 0, list[str]()
    while len(kept) < min(most, len(order)) and not is_met(best):
        count = 2 * count or 1
        kept = sorted(layers.add_readers(order[:count]), key=order.index)[:most]
        trial = experiment.run(Plan.in_float(kept))
        if trial.not_run not in (None, SPENT):
            warn("not-run", f"A list of {pluralize(len(kept), 'layer')} could not be tried. {trial.not_run}")
        if trial.records and (is_met(trial) or trial.beats(best, thresholds.LEAST_GAIN_DB)):
            best = trial
    return best


def shorten_list(
    experiment: Experiment, order: list[str], best: Trial, is_met: Callable[[Trial], bool] | None = None
) -> Trial:
    """Leave out each layer that the others do without: to meet a goal that `best` meets, or else to match it.

    Keeping more is not always better, so the list that results was itself run.
    """

    def is_enough(trial: Trial) -> bool:
        if is_met and is_met(best):
            return is_met(trial)
        return trial.score.agrees >= best.score.agrees and best.gain_db(trial) < thresholds.LEAST_GAIN_DB

    kept, at = sorted(best.plan.tensors(InFloat), key=order.index, reverse=True), 0
    size, shortest = len(kept) // 2 if len(kept) > _FEW_LAYERS else 1, best
    while at < len(kept):
        rest = kept[:at] + kept[at + size :]
        if rest and (trial := experiment.run(Plan.in_float(rest))).records and is_enough(trial):
            kept, shortest = rest, trial
        elif size > 1:
            size //= 2
        else:
            at += 1
    return shortest
