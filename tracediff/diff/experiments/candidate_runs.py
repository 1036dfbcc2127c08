"""Run the candidate again with a change, such as some layers in float, and score it as the first run was scored."""

import math
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from tracediff import thresholds
from tracediff.diff.causes.candidate_layer import CandidateLayer
from tracediff.diff.experiments.quantized_layers import QuantizedLayers
from tracediff.diff.paired_traces import PairedTraces
from tracediff.diff.setup import Sides
from tracediff.errors import TracediffError, collect_warnings
from tracediff.graph.expose import save_model
from tracediff.graph.model import Model
from tracediff.graph.ops import LINEAR_OPS
from tracediff.graph.requantize import set_activation_params, simulate_quantization
from tracediff.graph.rewrite import extract_part
from tracediff.graph.splice import Joint, Splice, convert_opset, share_weights_folder
from tracediff.judging.padding import Padding, find_padding
from tracediff.judging.score import Score, pool
from tracediff.numerics.levels import QuantParams
from tracediff.runners.float_model import FloatModel
from tracediff.runners.live import LiveTrace
from tracediff.runners.options import plain_options
from tracediff.runners.ort import OrtTrace
from tracediff.runners.session import Run, Session
from tracediff.runners.table import run_model
from tracediff.sources import find_recorded_inputs
from tracediff.support.arrays import Tensors

# onnxruntime quantizes float weights that it finds between Q/DQ. That would undo the setting that is simulated.
_REQUANTIZING = ("WeightBiasQuantization",)
_MOST_KEPT_BYTES = 1 << 30  # of the reference's results; for further samples it runs again each time


_MOST_EMBEDDED_WEIGHTS = 1 << 24  # values; each edit of a model copies those that are not in a file


class SampleRun(NamedTuple):
    """The judged tensors of both sides, and their score."""

    expected: Tensors
    found: Tensors
    score: Score


class CandidateRuns:
    """Each method raises a TracediffError where this candidate cannot be changed so."""

    def __init__(
        self,
        paired: PairedTraces,
        model: FloatModel,
        candidate: Model,
        samples: list[int],
        watched: Sequence[str] = (),
    ) -> None:
        """The reference's values of the `watched` tensors are kept beside the judged ones."""
        self._paired, self._setup, self.samples = paired, paired.setup, samples
        if (inputs := find_recorded_inputs(paired.sides.candidate)) is None:
            raise TracediffError("The candidate's trace lacks its inputs.")
        self._reference, self._inputs = model, inputs
        self.float_model, self.model = share_weights_folder(model.model, candidate)
        if apart := paired.setup.reshaped & paired.setup.judged_tensors:
            raise TracediffError(f"The candidate holds {min(apart)} in another shape.")
        self._regrouped = paired.setup.reshaped.difference(paired.setup.transposes)
        self.quantization = QuantizedLayers(paired.setup, self.model)
        runtime, given = paired.sides.candidate.info.runtime, paired.sides.options
        is_live = isinstance(paired.sides.candidate, LiveTrace)
        self._options = given if is_live else plain_options(given, runtime.get("opt_level", "all"))
        self._expected: dict[int, tuple[Tensors, Tensors, Padding]] = {}
        self._room = min(given.max_memory // 2, _MOST_KEPT_BYTES) if given.max_memory else _MOST_KEPT_BYTES
        self.judged = [name for name in self._setup.judge.tensors if name in self._setup.types]
        self.watched = watched

    def run_in_float(self, layers: Collection[str]) -> Score:
        """As if the quantizer had been told to leave these layers' nodes out."""
        self._check_separable(layers)
        return self._run(*self.splice(layers, self.judged))

    def run_with_weights(self, steps: Mapping[str, QuantParams], layers: Collection[str]) -> Score:
        """Round the float weights of these layers to other `steps`, or not at all. Activations stay quantized."""
        self._check_separable(layers)
        dynamic = [
            n
            for name in layers
            if self.quantization.is_dynamic(name)
            for n in self._setup.nodes(name)
            if n.op in LINEAR_OPS and self._setup.topology.has_weights(n)
        ]
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            float_model, model, file = self.converted, self.model, None
            count = sum(
                math.prod(float_model.stored[name].dims) for name in steps.keys() & float_model.stored
            )
            if count > _MOST_EMBEDDED_WEIGHTS and Path(scratch).anchor == model.weights_folder.anchor:
                file = Path(scratch, "rounded.data").resolve()
                float_model, model = share_weights_folder(float_model, model, file.parent)
            rounded = simulate_quantization(float_model, steps, dynamic, file)
            splice = Splice(rounded, model, self.joints, self.add_inseparable(layers), ())
            return self._run(*splice.build(self.judged), _REQUANTIZING)

    def run_with_params(self, changed: Mapping[str, QuantParams]) -> Score:
        """Quantize some paired tensors with other scales, zero points or types."""
        codes = {
            name: params
            for tensor, params in changed.items()
            for name in self.quantization.list_codes(tensor)
        }
        changed_model = set_activation_params(self.model, codes, self.float_model)
        return self._run(
            *Splice(self.converted, changed_model, self.joints, (), ()).build(self.judged), _REQUANTIZING
        )

    def read_layer(self, tensor: str) -> CandidateLayer:
        return CandidateLayer(self._paired, self.float_model, self.model, tensor)

    def trace_in_float(self, layers: Collection[str]) -> Sides:
        """The sides of a second comparison, in which these layers are mended."""
        sides, (model, _) = self._paired.sides, self.splice(layers)
        return replace(sides, candidate=self._open(model), candidate_model=model)

    def splice(self, layers: Collection[str], exposed: Collection[str] = ()) -> tuple[Model, dict[str, str]]:
        whole = self.add_inseparable(layers)
        return Splice(self.converted, self.model, self.joints, whole, self.find_unrounded(whole)).build(
            exposed
        )

    def find_unrounded(self, layers: set[str]) -> set[str]:
        return self.quantization.find_unrounded(layers) | (self._setup.rescaled & layers)

    def add_inseparable(self, layers: Collection[str]) -> set[str]:
        return self._setup.add_inseparable(layers, self._setup.rescaled | self._regrouped)

    def run_samples(
        self, model: Model, outputs: Mapping[str, str], samples: Sequence[int], disabled: Collection[str] = ()
    ) -> Iterator[SampleRun]:
        """`outputs` names the model's output for each judged tensor."""
        self._keep_expected(samples)
        run = self._compile(model, disabled)
        for expected, feed, padding in self._run_reference(samples):
            results = run(feed)
            found = {name: results[held] for name, held in outputs.items()}
            yield SampleRun(expected, found, self._setup.judge.score(expected, found, padding))

    @cached_property
    def converted(self) -> Model:
        return convert_opset(self.float_model, self.model.opset)

    @cached_property
    def joints(self) -> dict[str, Joint]:
        setup = self._setup
        return {
            name: Joint(setup.pairs[name].candidate_tensor, *types, transpose=setup.transposes.get(name))
            for name, types in setup.types.items()
            if name in setup.cuts and name in setup.pairs and name not in self._regrouped
        }

    def _check_separable(self, layers: Collection[str]) -> None:
        """A run with much more in float than was asked for would prove any layer guilty."""
        setup = self._setup
        added = setup.add_inseparable(layers, self._regrouped).difference(layers)
        count = sum(setup.topology.has_weights(node) for name in added for node in setup.nodes(name))
        if count > max(thresholds.LONGEST_LAYER, len(layers)):
            raise TracediffError("the candidate holds the tensors around these layers in other shapes")

    def _keep_expected(self, samples: Sequence[int]) -> None:
        missing = [sample for sample in samples if sample not in self._expected] if self._room > 0 else []
        for sample, known in zip(missing, self._run_reference(missing), strict=True):
            self._room -= sum(getattr(values, "nbytes", 0) for part in known[:2] for values in part.values())
            if self._room < 0:
                return
            self._expected[sample] = known

    def _run_reference(self, samples: Sequence[int]) -> Iterator[tuple[Tensors, Tensors, Padding]]:
        """Give each sample's judged tensors, with the candidate's feed and the padding."""
        sides, run = self._paired.sides, None
        for sample in samples:
            if sample in self._expected:
                yield self._expected[sample]
                continue
            feed, kept = sides.reference.feed(sample), self._paired.expected.get(sample, {})
            if kept.keys() >= set(wanted := [*self.judged, *self.watched]):
                expected = {name: kept[name] for name in wanted}
            else:
                run = run or self._reference.compile(extract_part(self._reference.model, wanted, {}))
                expected = run(feed)
            yield expected, sides.candidate.feed(sample), find_padding(feed)

    def _compile(self, model: Model, disabled: Collection[str]) -> Run:
        if self._options.runtime == "onnxruntime":
            return Session(model, self._options, disabled=disabled).run
        return self._open(model).compile(None)

    def _open(self, model: Model) -> LiveTrace:
        if self._options.runtime == "onnxruntime":
            return OrtTrace(model, self._inputs, self._options)
        with tempfile.TemporaryDirectory() as scratch, collect_warnings():  # other runtimes read a file
            save_model(model, path := Path(scratch, "changed.onnx"))
            return run_model(path, self._inputs, self._options)

    def _run(self, model: Model, outputs: dict[str, str], disabled: Collection[str] = ()) -> Score:
        score = pool(run.score for run in self.run_samples(model, outputs, self.samples, disabled))
        if score.snr_db < thresholds.FLOAT_NOISE_DB or not self._paired.expected:
            return score
        # All that is left is that the reference was traced, and this run is not.
        self._paired.expected.clear()
        self._expected.clear()
        return self._run(model, outputs, disabled)
