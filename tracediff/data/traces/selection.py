"""Some samples of a trace, seen as a trace of the graph that they run."""

from collections.abc import Sequence
from dataclasses import replace

from tracediff.data.traces.trace import ReadDeployed, ReadSample, Trace
from tracediff.graph.topology import Topology


class Selection(Trace):
    def __init__(self, whole: Trace, samples: Sequence[int], graph: Topology | None) -> None:
        self._whole, self._chosen = whole, samples
        self.reruns_for_each_chunk = whole.reruns_for_each_chunk
        names = [name for name in whole.names if graph is None or name in graph.activations]
        labels = [whole.samples[sample] for sample in samples]
        super().__init__(names, labels, replace(whole.info, topology=graph, branchings=()))

    def reader(self, names: Sequence[str], among: Sequence[str] = ()) -> ReadSample:
        read = self._whole.reader(names, among)
        return lambda sample: read(self._chosen[sample])

    def deployed_reader(self) -> ReadDeployed:
        read = self._whole.deployed_reader()
        return lambda sample, traced: read(self._chosen[sample], traced)

    def sizes(self) -> dict[str, int]:
        return self._whole.sizes()
