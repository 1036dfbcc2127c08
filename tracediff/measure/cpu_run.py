"""Run on the CPU a candidate that ran on a device, to tell what quantization loses from what the device adds."""

from dataclasses import dataclass

from tracediff.backends.options import plain_options
from tracediff.backends.session import Session
from tracediff.base.arrays import Tensors
from tracediff.base.errors import TracediffError, warn
from tracediff.base.layout import align_to_shape
from tracediff.graph.emulation import prevent_saturation
from tracediff.graph.model import Model
from tracediff.graph.quantized import QuantizedGraph
from tracediff.graph.rewrite import expose_tensors
from tracediff.judging.score import Score
from tracediff.measure.setup import ComparisonSetup, Sides


@dataclass(frozen=True)
class SplitScore:
    """`+` pools samples."""

    on_cpu: Score  # the CPU's run of the candidate, against the reference
    added: Score  # the device's run, against the CPU's

    def __add__(self, other: "SplitScore") -> "SplitScore":
        return SplitScore(self.on_cpu + other.on_cpu, self.added + other.added)


class CpuRun:
    """Nothing is fused, so each node computes what ONNX specifies, on any CPU."""

    def __init__(self, sides: Sides, setup: ComparisonSetup, model: Model) -> None:
        self._candidate, self._orders = sides.candidate, setup.orders
        self._params = QuantizedGraph(model).activation_params
        pairs = (setup.pairs[name] for name in setup.in_graph_order(setup.judged_tensors))
        self._names = {
            pair.tensor: pair.candidate_label
            if pair.candidate_label in model.topology.outputs
            else pair.candidate_tensor
            for pair in pairs
        }
        exposed = expose_tensors(prevent_saturation(model), self._names.values())
        self._run = Session(exposed, plain_options(sides.options, "none")).run

    def read(self, sample: int, like: Tensors) -> Tensors:
        """The real values of the judged tensors that are in `like`, and in its shapes where they can be."""
        results, found = self._run(self._candidate.feed(sample)), {}
        for name, reference in like.items():
            held = self._names[name]
            real = self._params[held].dequantize(results[held]) if held in self._params else results[held]
            aligned = align_to_shape(real, reference.shape, self._orders.get(name))
            found[name] = real if aligned is None else aligned
        return found


def start_cpu_run(sides: Sides, setup: ComparisonSetup) -> CpuRun | None:
    """None unless the candidate ran on a device, and the CPU can run its model too."""
    model, info = sides.candidate_model, sides.candidate.info
    if not (model and info.device and setup.judged_tensors):
        return None
    try:
        (run := CpuRun(sides, setup, model)).read(0, {})
    except TracediffError as error:
        warn(
            "no-cpu-run",
            f"The CPU cannot run {model.path.name}, so its loss was not told from that of {info.device}. {error}",
        )
        return None
    return run
