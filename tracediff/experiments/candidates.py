"""Open an experiment on the two sides of a comparison. This is the one place that asks what the candidate is."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property

from tracediff.backends.float_model import FloatModel
from tracediff.backends.live import LiveTrace
from tracediff.backends.options import RunOptions, plain_options
from tracediff.backends.session import Run, Session
from tracediff.backends.table import run_loaded
from tracediff.backends.tflite.trace import TfliteTrace
from tracediff.backends.toolchain.trace import BuiltTrace
from tracediff.base import thresholds
from tracediff.base.arrays import Tensors
from tracediff.base.errors import TracediffError
from tracediff.base.metrics import snr_between
from tracediff.experiments.building import build_model
from tracediff.experiments.built import BuiltCandidate, BuiltLayers
from tracediff.experiments.experiment import Built, Candidate, Expected, Experiment
from tracediff.experiments.layers import Layers
from tracediff.experiments.onnx_layers import OnnxLayers
from tracediff.experiments.pieces import PiecewiseRuns, choose_cuts
from tracediff.experiments.plan import Plan
from tracediff.experiments.stream import StreamExperiment
from tracediff.experiments.tflite import TfliteCandidate, TfliteLayers
from tracediff.graph.model import Model, count_bytes
from tracediff.graph.rewrite import extract_part
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.stream import open_side
from tracediff.sources import find_recorded_inputs

_LEAST_SPLIT_WORK = 5_000_000  # values and bytes of weights; a smaller model compiles as fast as it is cut
_MOST_KEPT_BYTES = 1 << 29  # of feeds, and as much of the reference's results; further samples are read again


def open_candidate(
    paired: PairedTraces, model: FloatModel, samples: Sequence[int], watched: Sequence[str] = ()
) -> tuple[Layers, Candidate | None]:
    """Read how the candidate is quantized, and make it runnable unless it is only a dump."""
    sides = paired.sides
    if isinstance(sides.candidate, BuiltTrace):
        built = BuiltLayers(paired, model.model, samples)
        return built, BuiltCandidate(built, sides.candidate)
    if sides.candidate_model and (inputs := find_recorded_inputs(sides.candidate)):
        layers = OnnxLayers(paired, model.model, sides.candidate_model, inputs, samples)
        return layers, OnnxCandidate(layers, watched)
    if isinstance(sides.candidate, TfliteTrace):
        converted = TfliteLayers(paired, model, sides.candidate, samples)
        return converted, TfliteCandidate(converted, model)
    return Layers(paired, model.model, samples), None


def open_experiment(
    paired: PairedTraces, candidate: Candidate, samples: Sequence[int], watched: Sequence[str] = ()
) -> Experiment:
    expect, judge = _Reference(paired, samples, watched), paired.setup.judge
    if stream := paired.sides.stream:
        reference = _keep_samples(open_side(paired, stream, 0).run, paired.sides.options)
        return StreamExperiment(candidate, expect, judge, samples, stream, reference)
    return Experiment(candidate, expect, judge, samples, watched)


class OnnxCandidate:
    """Runs as the candidate first did: in the same runtime, on the same device."""

    is_prediction = False

    def __init__(self, layers: OnnxLayers, watched: Sequence[str] = (), is_whole: bool = False) -> None:
        """Unless it `is_whole`, a large model runs in pieces where that gives the same results."""
        setup, sides = layers.setup, layers.paired.sides
        judged = [*setup.judge.tensors, *(sides.stream.pairs if sides.stream else ())]
        self._layers = layers
        self._exposed = [*dict.fromkeys(n for n in judged if n in setup.types), *watched]
        self._convert = sides.candidate.convert if isinstance(sides.candidate, LiveTrace) else dict
        level = sides.candidate.info.runtime.get("opt_level", "all")
        self._options = (
            sides.options if isinstance(sides.candidate, LiveTrace) else plain_options(sides.options, level)
        )
        self._feed = _keep_samples(sides.candidate.feed, sides.options)
        work = sum(setup.sizes.values()) + sum(map(count_bytes, layers.model.stored.values()))
        self._may_split = (
            not (is_whole or sides.candidate.info.device or sides.stream) and work >= _LEAST_SPLIT_WORK
        )

    def apply(self, plan: Plan) -> Built:
        if apart := self._layers.setup.reshaped.intersection(self._exposed):
            raise TracediffError(f"The candidate holds {min(apart)} in another shape.")
        model, outputs = build_model(self._layers, plan, self._exposed)
        run_model = self._pieces.compile(model) if self._pieces else self._compile(model)

        def run(sample: int, feed: Tensors) -> Tensors:
            results = run_model(sample, feed)
            return {name: results[held] for name, held in outputs.items()}

        nodes = (node for node in model.proto.graph.node if node.op_type != "Constant")
        size = sum(map(count_bytes, model.stored.values())) + sum(node.ByteSize() for node in nodes)
        return Built(lambda n: run(n, self._feed(n)), size, lambda feed: run(-1, self._convert(feed)))

    def trace(self, plan: Plan) -> LiveTrace:
        """Trace the changed model, to compare it afresh."""
        return run_loaded(build_model(self._layers, plan)[0], self._layers.inputs, self._options)

    def _compile(self, model: Model) -> Callable[[int, Tensors], Tensors]:
        run: Run
        if self._options.runtime == RunOptions.runtime:
            run = Session(model, self._options).run
        else:
            run = run_loaded(model, self._layers.inputs, self._options).compile(None)
        return lambda _, feed: run(feed)

    @cached_property
    def _pieces(self) -> PiecewiseRuns | None:
        """A cut can change what the runtime fuses, so the pieces must first give what the whole model gave."""
        layers, options = self._layers, self._options
        for sample, observed in layers.paired.observed.items() if self._may_split else ():
            pieces = PiecewiseRuns(choose_cuts(layers.setup), options, _find_room(options))
            with suppress(TracediffError, KeyError):  # something that is no array crosses a cut
                model, outputs = build_model(layers, Plan(), self._exposed)
                results = pieces.compile(model)(sample, self._feed(sample))
                both = [(observed[name], results[outputs[name]]) for name in observed.keys() & outputs.keys()]
                if both and all(
                    a.shape == b.shape and snr_between(a, b) >= thresholds.FLOAT_NOISE_DB for a, b in both
                ):
                    return pieces
        return None


class _Reference:
    """Gives each sample's expected results: those that the comparison kept, or else from a run of the float model."""

    def __init__(self, paired: PairedTraces, samples: Sequence[int], watched: Sequence[str]) -> None:
        setup = paired.setup
        self._paired, self._samples = paired, samples
        self._names = [*(name for name in setup.judge.tensors if name in setup.types), *watched]
        self._compile, self._read = cache(self._compile_model), _keep_samples(self._run, paired.sides.options)
        self._find_padding = cache(lambda sample: setup.find_padding(paired.feed(sample)))
        self._is_ready = False

    def __call__(self, sample: int) -> Expected:
        if not self._is_ready:  # so that the float model's session is gone before the candidate's is made
            self._is_ready = all(self._read(other) is not None for other in self._samples)
            self._compile.cache_clear()
        return Expected(
            self._read(sample), self._find_padding(sample), self._paired.sides.reference.samples[sample]
        )

    def _run(self, sample: int) -> Tensors:
        if (kept := self._paired.expected.get(sample, {})).keys() >= set(self._names):
            return {name: kept[name] for name in self._names}
        return self._compile()(self._paired.feed(sample))

    def _compile_model(self) -> Run:
        model = self._paired.float_model
        assert model
        return model.compile(extract_part(model.model, self._names, {}))


def _find_room(options: RunOptions) -> int:
    return min(options.max_memory // 4, _MOST_KEPT_BYTES) if options.max_memory else _MOST_KEPT_BYTES


def _keep_samples(read: Callable[[int], Tensors], options: RunOptions) -> Callable[[int], Tensors]:
    """Cache what `read` gives, as far as there is room."""
    kept, room = dict[int, Tensors](), _find_room(options)

    def read_kept(sample: int) -> Tensors:
        nonlocal room
        if sample in kept:
            return kept[sample]
        tensors = read(sample)
        if (size := sum(getattr(values, "nbytes", 0) for values in tensors.values())) <= room:
            kept[sample], room = tensors, room - size
        return tensors

    return read_kept
