"""Answer "what if these layers were in float?": by a run where the candidate can be run, or else by a prediction."""

import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from tracediff import thresholds
from tracediff.diff.experiments.candidate_runs import CandidateRuns
from tracediff.diff.experiments.injection import Injection
from tracediff.diff.experiments.layerwise_runs import LayerwiseRuns
from tracediff.diff.experiments.shares import find_own_part
from tracediff.diff.measure import ComparisonStats
from tracediff.diff.paired_traces import PairedTraces
from tracediff.errors import TracediffError
from tracediff.graph.topology import Node
from tracediff.judging.score import Score, pool
from tracediff.runners.live import LiveTrace
from tracediff.support.progress import announce

Runs = CandidateRuns | LayerwiseRuns


@dataclass(frozen=True)
class Trial:
    """One change, with the scores before and after it on the same samples."""

    action: str
    tensors: list[str]  # the layers that it changes
    nodes: list[Node]  # to leave in float, where that is the change
    before: Score
    after: Score
    is_verified: bool  # by a real run
    sample_count: int
    obstacle: str = ""  # why the candidate's model, though at hand, was not run

    @property
    def gain_db(self) -> float:
        """From one ruined output to another is no gain."""
        return self.after.snr_db - max(self.before.snr_db, 0.0)


class Trials:
    def __init__(
        self,
        paired: PairedTraces,
        stats: ComparisonStats,
        injection: Injection,
        runs: Runs | None,
        blames: Mapping[str, float],
        work: int,
    ) -> None:
        """`work` is that of one sample. Where runs are costly, those that promise nothing are spared."""
        samples = runs.samples if runs else []
        is_costly = work * len(samples) > thresholds.SCREENED_WORK
        self._few, self._blames = (
            samples[1::4] if is_costly and samples[3:] else [],
            blames if is_costly else {},
        )
        self._setup, self._stats, self._injection = paired.setup, stats, injection
        self.runs, self._done = runs, dict[frozenset[str], Trial]()
        self._obstacle, self._count = "", count()
        if runs and not isinstance(paired.sides.candidate, LiveTrace) and not self._reproduces(runs):
            self.runs, self._obstacle = None, "it was run elsewhere, and this CPU computes it differently"

    def add_readers(self, layers: Collection[str]) -> set[str]:
        return self.runs.quantization.add_readers(layers) if self.runs else set(layers)

    def add_neighbours(self, layers: Collection[str]) -> set[str]:
        setup = self._setup
        near = {name for layer in layers for name in [*setup.sources[layer], *setup.readers[layer]]}
        return {*layers, *(near & self._stats.layers.keys())}

    def list_too_large(self) -> list[str]:
        """The layers that would overflow float16, if an earlier overflow did not hide them."""
        return [name for name, layer in self._stats.layers.items() if layer.exceeds_float16]

    def find_least_noise(self, layers: Collection[str]) -> float:
        """What these layers surely add to the outputs, going by their injections."""
        sound = (name for name in layers if find_own_part(self._setup, self._stats, name) == 1)
        return sum(self._blames.get(name, 0) for name in sound) / 2

    def try_in_float(self, layers: Collection[str]) -> Trial:
        if (key := frozenset(layers)) not in self._done:
            self._done[key] = self._splice(key) or self._predict(key)
        return self._done[key]

    def try_setting(
        self, action: str, tensors: Collection[str], run: Callable[[Runs], Score]
    ) -> Trial | None:
        return self.try_run(action, tensors, run) if self.is_promising(run) else None

    def is_promising(self, run: Callable[[Runs], Score]) -> bool:
        """Whether a change gains enough on a few samples to be run on all. It must not lag far behind the best."""
        trial = self.try_run("", (), run, is_rough=True) if self._few else None
        best = max((done.gain_db for done in self._done.values()), default=0)
        return trial is None or trial.gain_db >= np.clip(
            best / 3, thresholds.TIED_DB, thresholds.NOTABLE_LOSS_DB
        )

    def try_run(
        self, action: str, tensors: Collection[str], run: Callable[[Runs], Score], is_rough: bool = False
    ) -> Trial | None:
        """None if the candidate cannot be run with this change."""
        if self.runs is None:
            return None
        announce("Trying changes", next(self._count))
        everyone = self.runs.samples
        self.runs.samples = samples = (is_rough and self._few) or everyone
        try:
            after = run(self.runs)
        except TracediffError as error:
            self._obstacle = textwrap.shorten(f"the changed model failed ({error})", 200, placeholder=" ...)")
            return None
        finally:
            self.runs.samples = everyone
        before = self._observed(samples)
        # A change can make two lengths agree, and so add a figure that the first run has nothing to set against.
        after = replace(
            after,
            energies={m: sums for m, sums in after.energies.items() if m in before.energies}
            or after.energies,
        )
        return Trial(
            action,
            self._setup.in_graph_order(tensors),
            [],
            before,
            after,
            True,
            len(samples),
        )

    def _splice(self, layers: frozenset[str]) -> Trial | None:
        trial = self.try_run("", layers, lambda runs: runs.run_in_float(layers))
        return self._name(trial, self.runs.quantization.list_nodes(layers)) if trial and self.runs else None

    def _predict(self, layers: frozenset[str]) -> Trial:
        """Inject all own errors but these layers'."""
        setup, injection = self._setup, self._injection
        weights = {
            name: find_own_part(setup, self._stats, name) for name in injection.layers if name not in layers
        }
        scores = injection.run(weights, weights)
        before = self._observed(scores or injection.samples)
        return self._name(
            Trial(
                "",
                setup.in_graph_order(layers),
                [],
                before,
                pool(scores.values()) if scores else before,
                False,
                len(scores),
                self._obstacle,
            ),
            [],
        )

    def _name(self, trial: Trial, listed: list[Node]) -> Trial:
        """With nothing for a quantizer to leave out, the layers' own nodes are listed."""
        own = (node for name in trial.tensors for node in self._setup.computing_nodes(name))
        nodes = listed or list(dict.fromkeys(own))
        if len(nodes) == 1:
            what = f"the node {nodes[0].name or nodes[0].outputs[0]}"
        else:
            what = f"{len(nodes)} nodes" if nodes else f"the input {trial.tensors[0]}"
        return replace(trial, action=f"Keep {what} in float", nodes=nodes)

    def _observed(self, samples: Iterable[int]) -> Score:
        return pool(self._stats.by_sample[sample] for sample in samples)

    def _reproduces(self, runs: Runs) -> bool:
        """Whether onnxruntime, here, gives the loss of a trace that was made elsewhere."""
        if (split := self._stats.split) and not split.added.is_sound:
            return False  # a larger fault of the model's may hide the device's, until it is mended
        trial = self.try_run("", (), lambda _: runs.run_in_float(()))
        return trial is not None and abs(trial.after.snr_db - trial.before.snr_db) < thresholds.TIED_DB
