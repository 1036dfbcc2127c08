"""Name the module in which a layer of the export goes wrong, and say why."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tracediff.base import thresholds
from tracediff.base.arrays import Array, shape_text
from tracediff.base.errors import first_few
from tracediff.base.metrics import energy, snr_between
from tracediff.diagnosis.causes.catalogue import (
    GAIN,
    LAYOUT,
    OFFSET,
    OPERATOR,
    OTHER_WEIGHTS,
    OVERFLOW,
    ROUNDING,
    UNEXPLAINED,
    Cause,
    LayerCause,
)
from tracediff.experiments.exported import Results
from tracediff.graph.model import Model
from tracediff.graph.ops import LINEAR_OPS, MOVES, SELECTIONS
from tracediff.graph.topology import Node
from tracediff.pairing.eager.recording import Readout, is_inside, list_parents
from tracediff.pairing.eager.trace import HookedTrace

_WITH_WEIGHTS = LINEAR_OPS | {"Gather", "BatchNormalization", "LayerNormalization", "PRelu"}
_STEPS = SELECTIONS | {"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Round", "Floor", "Ceil", "Sign"}
_LOOK_FOR_FROZEN = (
    "Look there for a number that tracing froze: .item(), float(), int() or len() of a tensor or its size. "
    "Failing that, check that the module is set up as it was at the export."
)
OTHER_RESULT = replace(
    UNEXPLAINED,
    meaning="the export computes something else",
    advice="Check that its weights and settings are those of the export. Then look for what tracing gets wrong: a "
    "Python number, loop or branch that depends on a tensor or its size, or a write through a view or .data.",
)
FROZEN_SIZE = OPERATOR.narrow(
    "frozen size",
    "Look there for a size that tracing froze, as int(), len() and .item() do.",
    meaning="the export gives another shape",
)
EXTRA_STEP = OPERATOR.narrow(
    "extra step",
    "If you exported a wrapper around the module, give that wrapper as the reference.",
    meaning="the export goes on after its result",
)
CLOSE_CALLS = ROUNDING.narrow(
    "close calls",
    "Neither side is wrong in that. Use inputs with fewer ties, or judge the values before that step.",
    meaning="ties and close calls fall differently",
)
FROZEN_NUMBER = OPERATOR.narrow(
    "frozen number",
    "Keep that value a tensor, with no .item(), float(), int() or .numpy(), and export again.",
    meaning="the export froze a number",
)
FROZEN_BRANCH = OPERATOR.narrow(
    "frozen branch",
    "Tracing keeps only the branch that its example took. Use torch.where or torch.cond, and export again.",
    meaning="the export froze a branch",
)
TRAINING = OPERATOR.narrow(
    "training",
    "Call .eval() on the module, give any F.dropout training=self.training, and export again.",
    meaning="it was exported in training mode",
)
SKIPPED = OPERATOR.narrow(
    "skipped",
    "Look for a branch or a flag that was different at the export, or a write through .data.",
    meaning="the export leaves it out",
)
UNDEFINED = OVERFLOW.narrow(
    "undefined",
    "Look for a fully masked row, a division by zero, or values too large for the export's type.",
    meaning="values turn NaN or infinite",
)
OTHER_ORDER = LAYOUT.narrow(
    "order", "Check the permutes, reshapes and indices there for a frozen size or order."
)
STALE_WEIGHTS = OTHER_WEIGHTS.narrow(
    "other weights",
    "Export this very module again, after loading its checkpoint.",
    meaning="the export has other weights or settings",
)


@dataclass(frozen=True)
class ExportedLayer:
    trace: HookedTrace
    model: Model
    tensor: str
    nodes: list[Node]
    results: Results

    @property
    def samples(self) -> list[tuple[Array, Array]]:
        return list(self.results.values())

    @cached_property
    def modules(self) -> list[str]:
        trace = self.trace
        if resized := trace.find_resized(self.tensor):
            return [trace.hooks.resized[resized].name]
        if self.tensor in trace.hooks.skipped:
            return [trace.hooks.skipped[self.tensor]]
        return trace.list_untraced(self.tensor)[:1] or trace.list_modules(self.tensor)

    @cached_property
    def readouts(self) -> dict[Readout, Sequence[str]]:
        """The readouts in the layer's modules, or in the one that chooses among them."""
        parents = list_parents(self.modules[0] if self.modules else "")
        near = {*self.modules, next(p for p in parents if all(is_inside(m, p) for m in self.modules))}
        if self.tensor in self.trace.hooks.skipped:
            near.update(parents[:2])
        recorded = self.trace.recording.readouts if self.trace.recording else {}
        return {readout: values for readout, values in recorded.items() if readout.module in near}

    def list_constants(self) -> list[tuple[Node, Array]]:
        stored = ((node, self.model.constant(name)) for node in self.nodes for name in node.inputs)
        return [(node, values) for node, values in stored if values is not None]

    def describe_numbers(self) -> str:
        numbers = [
            f"{values.item():.6g} in {node.name or node.op}"
            for node, values in self.list_constants()
            if values.size == 1 and values.dtype.kind == "f"
        ]
        return f" The export has the constant {first_few(numbers, 3)}." if numbers else ""


def diagnose(layer: ExportedLayer) -> LayerCause:
    return next(diagnosis for test in _TESTS if (diagnosis := test(layer)))


def _is_same(first: Array, second: Array) -> bool:
    return snr_between(first, second) >= thresholds.FLOAT_NOISE_DB


def _find_training(layer: ExportedLayer) -> LayerCause | None:
    model = layer.model
    for node in layer.nodes:
        is_dropping = node.op == "Dropout" and len(node.inputs) > 2 and np.any(model.constant(node.inputs[2]))
        if is_dropping or model.attributes(node).get("training_mode"):
            return LayerCause(TRAINING, f"The {node.op} {node.name} has training_mode set.")
    return None


def _find_readout(layer: ExportedLayer) -> LayerCause | None:
    # A check that every sample passes alike is the least likely.
    ranked = sorted(layer.readouts.items(), key=lambda item: (len(item[1]) == 1, item[0].is_branch))
    for readout, values in ranked:
        if len(values) > 1 or not (readout.is_library and readout.is_branch):
            gives = "" if " " in values[0] else f", which gives {first_few(values, 3)}"  # one number, or many
            evidence = f"{layer.trace.name_module(readout.module)} {readout}{gives}."
            if readout.is_branch:
                return LayerCause(FROZEN_BRANCH, evidence)
            return LayerCause(FROZEN_NUMBER, evidence + layer.describe_numbers())
    return None


def _find_other_shape(layer: ExportedLayer) -> LayerCause | None:
    trace = layer.trace
    if not (tensor := trace.find_resized(layer.tensor)):
        return None
    (wanted,) = trace.hooks.resized[tensor].file.read(["float32"])
    shape = shape_text(trace.reference.shapes[tensor])
    return LayerCause(FROZEN_SIZE, f"The module gives {shape_text(wanted.shape)}, but {tensor} is {shape}.")


def _find_extra_step(layer: ExportedLayer) -> LayerCause | None:
    reference = layer.trace.reference
    wanted = layer.trace.hooks.match.pairings[layer.tensor].sampled
    for node in layer.nodes[::-1] if layer.tensor in reference.topology.outputs else ():
        if (earlier := reference.sampled.get(node.inputs[0])) and earlier.size == wanted.size:
            last = reference.sampled[layer.tensor]
            if _is_same(wanted.values, earlier.values) and not _is_same(wanted.values, last.values):
                evidence = f"{node.inputs[0]} is the module's result, but a {node.op} follows."
                return LayerCause(EXTRA_STEP, evidence)
    return None


def _find_close_calls(layer: ExportedLayer) -> LayerCause | None:
    """Find ties, among which no order is promised, or a few values that rounding carried over a threshold."""
    read = layer.trace.reference.trace.read
    for node in (node for node in layer.nodes if node.op == "TopK"):
        axis = layer.model.attributes(node).get("axis", -1)
        scores = (np.moveaxis(read(node.outputs[0], sample), axis, 0) for sample in layer.results)
        if any(np.isclose(values[1:], values[:-1], rtol=1e-6, atol=0).any() for values in scores):
            return LayerCause(CLOSE_CALLS, f"The TopK {node.name} chooses among equal scores.")
    step = next((node for node in layer.nodes if node.op in _STEPS), None)
    share = np.mean([np.mean(~np.isclose(wanted, got, 1e-3, 1e-5)) for wanted, got in layer.samples])
    if step is None or not 0 < share <= thresholds.CLOSE_CALLS:
        return None
    return LayerCause(CLOSE_CALLS, f"Only {share:.3%} of the values differ after the {step.op} {step.name}.")


def _find_skipped(layer: ExportedLayer) -> LayerCause | None:
    if layer.tensor not in layer.trace.hooks.skipped or layer.trace.has_nodes(layer.modules[0]):
        return None
    return LayerCause(
        SKIPPED,
        f"No tensor of the export holds the result of {layer.trace.name_module(layer.modules[0])}. "
        f"Given that result, {layer.tensor} is right.",
    )


def _find_non_finite(layer: ExportedLayer) -> LayerCause | None:
    count = sum(np.count_nonzero(np.isfinite(wanted) & ~np.isfinite(got)) for wanted, got in layer.samples)
    evidence = f"{count:,} values are NaN or infinite where the module's are not."
    return LayerCause(UNDEFINED, evidence) if count else None


def _find_other_order(layer: ExportedLayer) -> LayerCause | None:
    wanted, got = (np.sort(values, axis=None) for values in layer.samples[0])
    if wanted.dtype.kind != "f" or not _is_same(wanted, got):
        return None
    return LayerCause(OTHER_ORDER, "The export has the module's values, but in other places.")


def _find_one_number(layer: ExportedLayer) -> LayerCause | None:
    """Fit one factor, or else one constant, to each sample."""
    samples = [(wanted.astype(np.float64), got.astype(np.float64)) for wanted, got in layer.samples]
    gains = [float(np.sum(wanted * got)) / (energy(wanted) or 1) for wanted, got in samples]
    offsets = [float(np.mean(got - wanted)) for wanted, got in samples]
    fits: list[tuple[Cause, str, list[float], Callable[[Array, float], Array]]] = [
        (GAIN, "is {} times the module's", gains, np.multiply),
        (OFFSET, "is off by {}", offsets, np.add),
    ]
    for cause, wording, numbers, apply in fits:
        fitted = zip(samples, numbers, strict=True)
        if all(wanted.size > 1 and _is_same(got, apply(wanted, number)) for (wanted, got), number in fitted):
            low, high = f"{min(numbers):.4g}", f"{max(numbers):.4g}"
            evidence = f"Every value {wording.format(low if low == high else f'{low} to {high}')}"
            evidence += "." if low == high else ", depending on the sample."
            meaning = FROZEN_NUMBER.meaning if low != high else cause.meaning.partition(",")[0]
            narrowed = cause.narrow("one number", _LOOK_FOR_FROZEN, meaning=meaning)
            return LayerCause(narrowed, evidence + layer.describe_numbers())
    return None


def _find_other_weights(layer: ExportedLayer) -> LayerCause | None:
    """Find a layer of operators that exporters copy one to one, so that only what they store can differ."""
    weighted = [
        node for node, values in layer.list_constants() if node.op in _WITH_WEIGHTS and values.size > 1
    ]
    if not weighted or any(node.op not in _WITH_WEIGHTS | MOVES | {"Add", "Relu"} for node in layer.nodes):
        return None
    return LayerCause(STALE_WEIGHTS, f"{weighted[0].name} gives another result on the module's own inputs.")


def _describe_unexplained(layer: ExportedLayer) -> LayerCause:
    ops = first_few(dict.fromkeys(node.op for node in layer.nodes))
    evidence = (
        f"On the module's own inputs, the nodes {ops} have an SNR of {snr_between(*layer.samples[0]):.1f} dB."
    )
    evidence = evidence if layer.nodes else f"{layer.tensor} is a constant in the export."
    recording, trace = layer.trace.recording, layer.trace
    for readout in recording.readouts if recording else ():
        if not readout.is_library and any(is_inside(module, readout.module) for module in layer.modules):
            evidence += f" Further out, {trace.name_module(readout.module)} {readout}, which tracing freezes."
            break
    return LayerCause(OTHER_RESULT, evidence + layer.describe_numbers())


_TESTS: tuple[Callable[[ExportedLayer], LayerCause | None], ...] = (
    _find_training,
    _find_extra_step,
    _find_readout,
    _find_other_shape,
    _find_skipped,
    _find_non_finite,
    _find_close_calls,
    _find_other_order,
    _find_one_number,
    _find_other_weights,
    _describe_unexplained,
)
