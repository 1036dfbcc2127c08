"""What a toolchain makes of the float model, as a Trace: the layers of an exposed build, and a plain one's outputs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tracediff.backends.toolchain.builder import Builder, Command
from tracediff.backends.toolchain.jobs import Jobs
from tracediff.base import thresholds
from tracediff.base.arrays import Tensors
from tracediff.base.errors import TracediffError, collect_warnings, warn
from tracediff.base.metrics import SNR_LIMIT_DB, snr_between
from tracediff.data.traces.trace import ReadDeployed, ReadSample, Trace, TraceInfo
from tracediff.graph.topology import Node

_FEW_OUTPUTS = 12  # for a toolchain that has a limit


class BuiltTrace(Trace):
    is_thread_safe = True

    def __init__(
        self, builder: Builder, command: Command, jobs: Jobs, plain: Tensors, traced: Sequence[int]
    ) -> None:
        """`plain` holds the plain build's outputs. The exposed build runs only the `traced` samples."""
        self.builder = builder
        self.command = command
        self.jobs = jobs
        self.plain = plain
        self.traced_samples = traced
        self.takes_lists: bool | None = None  # known once one was tried
        self.is_cut = False  # whether layers are kept by cutting them out, since lists are of no use
        self.settings: dict[frozenset[Node], tuple[str, Path]] = {}  # by list, with the file that holds each
        self.ignored: set[Node] = set()  # which were listed, and which the command says that it did not keep
        with collect_warnings() as warnings:
            self.repeat_snr_db = self._repeat()
            self._exposed, observer_snr_db = self._expose(jobs.list_exposable())
        names = [name for name in jobs.trace.names if name in jobs.inputs or name in self._exposed]
        info = TraceInfo(
            "toolchain",
            Path("toolchain"),
            preprocessing=jobs.trace.info.preprocessing,
            topology=jobs.topology,
            holds_real_values=True,
            untraced=dict.fromkeys(set(jobs.trace.names).difference(names), "not exposed in the build"),
            observer_snr_db=observer_snr_db,
            warnings=tuple(warnings),
        )
        super().__init__(names, jobs.trace.samples, info)

    @property
    def is_exposed(self) -> bool:
        return self.info.observer_snr_db is not None

    def reader(self, names: Sequence[str], among: Sequence[str] = ()) -> ReadSample:
        def read(sample: int) -> Tensors:
            if sample not in self.traced_samples:
                return take_sample(self.jobs.inputs | self.plain, sample)
            return self.feed(sample) | take_sample(self._exposed, self.traced_samples.index(sample))

        return read

    def feed(self, sample: int) -> Tensors:
        return take_sample(self.jobs.inputs, sample)

    def deployed_reader(self) -> ReadDeployed:
        return lambda sample, traced: take_sample(self.plain, sample)

    def sizes(self) -> dict[str, int]:
        return {name: self.jobs.like[name].size for name in self.names}

    def _repeat(self) -> float:
        """Build once more, and measure how alike two builds are."""
        if not self.builder.has_spare:
            return SNR_LIMIT_DB
        try:
            again = self.builder.build(
                self.command, replace(self.jobs.plain, is_repeat=True), "the same again"
            )
        except TracediffError as error:
            warn("toolchain-noise", f"The same build failed the second time. {error}")
            return SNR_LIMIT_DB
        if (snr := compare_outputs(self.plain, again.outputs)) < thresholds.FLOAT_NOISE_DB:
            warn(
                "toolchain-noise",
                f"Two builds of the same job agree to only {snr:.1f} dB, so your own build's figures will differ "
                "from these. Fix the toolchain's seed, if it has one.",
            )
        return snr

    def _expose(self, tensors: list[str]) -> tuple[Tensors, float | None]:
        plain = {name: stack[list(self.traced_samples)] for name, stack in self.plain.items()}
        job = self.jobs.expose(tensors, self.traced_samples)
        purpose = f"with {len(job.outputs)} tensors as outputs"
        try:
            exposed = self.builder.build(self.command, job, purpose).outputs
        except TracediffError as error:
            warn("not-exposed", f"The model could not be built {purpose}. {error}")
            step = math.ceil(len(tensors) / _FEW_OUTPUTS)
            return self._expose(tensors[step // 2 :: step]) if step > 1 else (plain, None)
        if (snr := compare_outputs(plain, exposed)) < min(thresholds.FLOAT_NOISE_DB, self.repeat_snr_db):
            warn(
                "observer-effect",
                f"Exposing the layers changed the build: its outputs agree with the plain build's to {snr:.1f} dB. "
                "Only the layers' figures are from the exposed build.",
            )
        return exposed, snr


def take_sample(stacks: Tensors, sample: int) -> Tensors:
    return {name: stack[sample, ...] for name, stack in stacks.items()}


def compare_outputs(reference: Tensors, candidate: Tensors) -> float:
    """Give the lowest plain SNR among the reference's tensors."""
    differing = (
        name for name in reference if not np.array_equal(reference[name], candidate[name], equal_nan=True)
    )
    return min((snr_between(reference[name], candidate[name]) for name in differing), default=SNR_LIMIT_DB)
