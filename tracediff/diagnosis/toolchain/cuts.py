"""Cut a model down to the smallest part on which a toolchain still crashes, or still differs from the reference."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

from tracediff.backends.toolchain.builder import Builder, BuildError, Command, write_files
from tracediff.backends.toolchain.jobs import Jobs, list_kept, to_npz
from tracediff.backends.toolchain.trace import BuiltTrace, compare_outputs
from tracediff.base.commands import quote_log
from tracediff.base.errors import TracediffError, first_few, pluralize
from tracediff.graph.topology import Node

Nodes = tuple[Node, ...]

_FEW_NODES = 8  # of so many, each is left out in turn
_MOST_CONTROLS = 3


@dataclass(frozen=True)
class Cut:
    nodes: Nodes
    files: dict[str, bytes]  # its job, and what came of it
    snr_db: float = -math.inf  # where it gave a result

    def describe(self) -> str:
        names = list_kept(self.nodes)["nodes"]
        if len(names) > _FEW_NODES:
            return f"the {len(names)} nodes from {names[0]} to {names[-1]}"
        return first_few(
            (f"{name} ({node.op})" for name, node in zip(names, self.nodes, strict=True)), _FEW_NODES
        )


class ToolchainCrash(TracediffError):
    def __init__(self, message: str, cut: Cut) -> None:
        super().__init__(message)
        self.cut = cut


def shrink_cut(nodes: Nodes, fails: Callable[[Nodes], bool]) -> Nodes:
    """Shorten failing nodes from their end, then from their start, then one by one. The result was seen to fail."""
    nodes = nodes[: bisect_left(range(len(nodes)), True, lo=1, key=lambda count: fails(nodes[:count]))]
    count = 1  # the last node is needed, and most often is enough
    while count < len(nodes) and not fails(nodes[-count:]):
        count *= 2
    counts = range(min(count, len(nodes)))
    nodes = nodes[-bisect_left(counts, True, lo=count // 2 + 1, key=lambda count: fails(nodes[-count:])) :]
    for node in nodes[1:-1] if len(nodes) <= _FEW_NODES else ():
        if fails(rest := tuple(other for other in nodes if other != node)):
            nodes = rest
    return nodes


def explain_crash(builder: Builder, command: Command, jobs: Jobs, crash: BuildError) -> TracediffError:
    """Find the smallest cut that crashes as the whole model does, and save it beside the log."""
    whole, passed = tuple(jobs.nodes), set[Nodes]()
    crashes = {whole: (jobs.plain, crash.log)}

    def fails(nodes: Nodes) -> bool:
        with suppress(TracediffError):  # it cannot be cut there, or no build is left
            job = jobs.join(nodes)
            try:
                builder.build(
                    command, job, f"a cut of {pluralize(len(nodes), 'node')}", reuses_crash=bool(passed)
                )
                passed.add(nodes)
            except BuildError as error:
                crashes.update({nodes: (job, error.log)} if error.symptom == crash.symptom else {})
        return nodes in crashes

    # A command that is broken fails on any model. So single nodes come first, until one of them builds.
    for op in list(dict.fromkeys(node.op for node in whole))[:_MOST_CONTROLS]:
        if crash.symptom and not passed:
            fails((next(node for node in whole if node.op == op),))
    if not passed:
        tried = " It fails on single nodes too, so check the command." if crash.symptom else ""
        return quote_log(TracediffError(f"{crash}{tried}"), crash.log)
    nodes = shrink_cut(whole, fails)
    job, log = crashes[nodes]
    cut = Cut(nodes, job.to_files() | {"log.txt": log.read_bytes()})
    write_files(folder := log.with_name(f"crash-{log.stem}"), cut.files)
    limit = " More builds (--max-builds) may narrow it down." if builder.is_spent else ""
    message = (
        f"{crash} The smallest cut that fails in that way is {cut.describe()}, and {folder} holds it as a job.{limit} "
        "Rewrite that part of the model, or send it to the vendor."
    )
    return quote_log(ToolchainCrash(message, cut), log)


def find_differing_cut(
    candidate: BuiltTrace, reference: Command | None, most_db: float, suspect: Sequence[Node] = ()
) -> Cut | None:
    """Find the smallest cut with an SNR of under `most_db`: against the `reference` toolchain, or else float."""
    builder, jobs, cuts = candidate.builder, candidate.jobs, dict[Nodes, Cut]()

    @cache
    def differs(nodes: Nodes) -> bool:
        with suppress(TracediffError):  # a cut that cannot be built shows no difference
            job, purpose = jobs.cut(nodes), f"a cut of {pluralize(len(nodes), 'node')}"
            expected = (
                builder.build(reference, job, purpose).outputs if reference else jobs.run_in_float(nodes, {})
            )
            found = builder.build(candidate.command, job, purpose).outputs
            if (snr := compare_outputs(expected, found)) < most_db:
                results = {"expected.npz": to_npz(expected), "observed.npz": to_npz(found)}
                cuts.clear()  # each that differs is the smallest so far
                cuts[nodes] = Cut(nodes, job.to_files() | results, snr)
                return True
        return False

    first = tuple(node for node in jobs.nodes if node in suspect)
    return cuts.get(shrink_cut(first if first and differs(first) else tuple(jobs.nodes), differs))
