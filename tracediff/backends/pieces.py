"""Run a model piece by piece. What one piece hands on is kept, so that the next need not start from the inputs."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from tracediff.backends.options import RunOptions
from tracediff.backends.session import Session
from tracediff.base.arrays import Tensors, is_numeric
from tracediff.base.memory import find_chunk_budget
from tracediff.base.spool import Kept, Spool
from tracediff.graph.model import Model
from tracediff.graph.rewrite import extract_part, prevent_fusion

_KEPT_IN_MEMORY = 0.125  # of a chunk's budget


class Pieces:
    def __init__(
        self, model: Model, options: RunOptions, filter_plain: Callable[[Collection[str]], list[str]]
    ) -> None:
        """`filter_plain` keeps the tensors that surely hold plain numbers."""
        self._model, self._options, self._filter_plain = model, options, filter_plain
        self._spool = Spool(_KEPT_IN_MEMORY * find_chunk_budget(options.max_memory, is_rerun=False))
        self._kept = defaultdict[int, dict[str, Kept]](dict)  # by sample

    def reader(self, names: Sequence[str], among: Collection[str]) -> Callable[[int, Tensors], Tensors]:
        """Make a function from a sample and its feed to `names`. Pieces meet only at the tensors `among` all."""
        topology, sessions = self._model.topology, dict[object, tuple[Session, list[str]]]()

        def read(sample: int, feed: Tensors) -> Tensors:
            kept = self._kept[sample]
            wanted = [name for name in names if name not in kept]
            nodes, sources = topology.upstream(wanted, kept)
            values = {name: kept[name]() for name in [*names, *sources] if name in kept}
            if not wanted:
                return values
            if (key := (*wanted, None, *sorted(sources))) not in sessions:
                inside = set(nodes)
                computed = [name for node in nodes for name in node.outputs if name in among]
                handed_on = [
                    name
                    for name in computed
                    if name in topology.outputs or not inside.issuperset(topology.consumers(name))
                ]
                fed = {name: values[name] for name in sources if name in values}
                sessions[key] = self._compile([*wanted, *handed_on], fed, computed), handed_on
            session, handed_on = sessions[key]
            values |= session.run(feed | values)
            for name in handed_on:
                if is_numeric(values[name]) and not session.is_converted(name):
                    kept[name] = self._spool.keep(values[name])
            return values

        return read

    def _compile(self, outputs: list[str], fed: Tensors, computed: list[str]) -> Session:
        part = extract_part(self._model, outputs, {name: values.dtype for name, values in fed.items()})
        for value in part.proto.graph.input:
            for _ in fed[value.name].shape if value.name in fed else ():  # some kernels are chosen by rank
                value.type.tensor_type.shape.dim.add()
        unfused = self._filter_plain(set(computed).difference(outputs))
        return Session(prevent_fusion(part, unfused), self._options)
