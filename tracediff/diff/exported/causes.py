"""Name the module in which a layer of the export goes wrong, and say why."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tracediff import thresholds
from tracediff.diff.causes.catalogue import (
    GAIN,
    LAYOUT,
    OFFSET,
    OPERATOR,
    OTHER_WEIGHTS,
    OVERFLOW,
    UNEXPLAINED,
    Cause,
    Diagnosis,
)
from tracediff.eager.recording import Readout
from tracediff.eager.scopes import is_inside, list_parents
from tracediff.eager.trace import HookedTrace
from tracediff.errors import first_few
from tracediff.graph.model import Model
from tracediff.graph.ops import LINEAR_OPS, MOVES
from tracediff.graph.topology import Node
from tracediff.numerics.metrics import energy, snr_between
from tracediff.support.arrays import Array

_WITH_WEIGHTS = LINEAR_OPS | {"Gather", "BatchNormalization", "LayerNormalization", "PRelu"}
_LOOK_FOR_FROZEN = (
    "Look there for a number that tracing froze: .item(), float(), int() or len() of a tensor or its size. "
    "Failing that, check that the module is set up as it was at the export."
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
    "training", "Call .eval() on the module, and export again.", meaning="it was exported in training mode"
)
SKIPPED = OPERATOR.narrow(
    "skipped",
    "Look for a branch or a flag that was different at the export.",
    meaning="the export leaves it out",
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
    samples: Sequence[tuple[Array, Array]]  # the module's result and the layer's, on the same inputs

    @cached_property
    def modules(self) -> list[str]:
        skipped = self.trace.found.skipped.get(self.tensor)
        return self.trace.list_modules(self.tensor) if skipped is None else [skipped]

    @cached_property
    def readouts(self) -> dict[Readout, Sequence[str]]:
        """Those in the layer's modules, or in the one that chooses among them."""
        parents = list_parents(self.modules[0] if self.modules else "")
        near = {*self.modules, next(p for p in parents if all(is_inside(m, p) for m in self.modules))}
        if self.tensor in self.trace.found.skipped:
            near.update(parents[:2])
        found = self.trace.recording.readouts if self.trace.recording else {}
        return {readout: values for readout, values in found.items() if readout.module in near}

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


def diagnose(layer: ExportedLayer) -> Diagnosis:
    return next(found for test in _TESTS if (found := test(layer)))


def _find_training(layer: ExportedLayer) -> Diagnosis | None:
    model = layer.model
    for node in layer.nodes:
        is_dropping = node.op == "Dropout" and node.inputs[2:] and np.any(model.constant(node.inputs[2]))
        if is_dropping or model.attributes(node).get("training_mode"):
            return Diagnosis(TRAINING, f"The {node.op} {node.name} has training_mode set.")
    return None


def _find_readout(layer: ExportedLayer) -> Diagnosis | None:
    # A check that every sample passes alike is the least likely.
    for readout, values in sorted(
        layer.readouts.items(), key=lambda item: (not item[1][1:], item[0].is_branch)
    ):
        if values[1:] or not (readout.is_library and readout.is_branch):
            evidence = (
                f"{layer.trace.name_module(readout.module)} {readout}, which gives {first_few(values, 3)}."
            )
            if readout.is_branch:
                return Diagnosis(FROZEN_BRANCH, evidence)
            return Diagnosis(FROZEN_NUMBER, evidence + layer.describe_numbers())
    return None


def _find_skipped(layer: ExportedLayer) -> Diagnosis | None:
    if layer.tensor not in layer.trace.found.skipped:
        return None
    return Diagnosis(
        SKIPPED,
        f"No tensor of the export holds the result of {layer.trace.name_module(layer.modules[0])}. "
        f"Given that result, {layer.tensor} is right.",
    )


def _find_non_finite(layer: ExportedLayer) -> Diagnosis | None:
    count = sum(np.count_nonzero(np.isfinite(wanted) & ~np.isfinite(got)) for wanted, got in layer.samples)
    cause = OVERFLOW.narrow(
        "undefined",
        "Look for a fully masked row, a division by zero, or values too large for the export's type.",
        meaning="values turn NaN or infinite",
    )
    return (
        Diagnosis(cause, f"{count:,} values are NaN or infinite where the module's are not.")
        if count
        else None
    )


def _find_other_order(layer: ExportedLayer) -> Diagnosis | None:
    wanted, got = (np.sort(values, axis=None) for values in layer.samples[0])
    if wanted.dtype.kind != "f" or snr_between(wanted, got) < thresholds.FLOAT_NOISE_DB:
        return None
    cause = LAYOUT.narrow(
        "order", "Check the permutes, reshapes and indices there for a frozen size or order."
    )
    return Diagnosis(cause, "The export has the module's values, but in other places.")


def _find_one_number(layer: ExportedLayer) -> Diagnosis | None:
    """Fit one factor, or else one constant, to each sample."""
    samples = [(wanted.astype(np.float64), got.astype(np.float64)) for wanted, got in layer.samples]
    gains = [float(np.sum(wanted * got)) / (energy(wanted) or 1) for wanted, got in samples]
    offsets = [float(np.mean(got - wanted)) for wanted, got in samples]
    fits: list[tuple[Cause, str, list[float], Callable[[Array, float], Array]]] = [
        (GAIN, "is {} times the module's", gains, np.multiply),
        (OFFSET, "is off by {}", offsets, np.add),
    ]
    for cause, wording, numbers, apply in fits:
        if all(
            wanted.size > 1 and snr_between(got, apply(wanted, number)) >= thresholds.FLOAT_NOISE_DB
            for (wanted, got), number in zip(samples, numbers, strict=True)
        ):
            low, high = f"{min(numbers):.4g}", f"{max(numbers):.4g}"
            evidence = f"Every value {wording.format(low if low == high else f'{low} to {high}')}"
            evidence += "." if low == high else ", depending on the sample."
            meaning = FROZEN_NUMBER.meaning if low != high else cause.meaning.partition(",")[0]
            return Diagnosis(
                cause.narrow("one number", _LOOK_FOR_FROZEN, meaning=meaning),
                evidence + layer.describe_numbers(),
            )
    return None


def _find_other_weights(layer: ExportedLayer) -> Diagnosis | None:
    """Exporters copy these operators one to one, so only what they store can differ."""
    weighted = [
        node for node, values in layer.list_constants() if node.op in _WITH_WEIGHTS and values.size > 1
    ]
    if not weighted or any(node.op not in _WITH_WEIGHTS | MOVES | {"Add", "Relu"} for node in layer.nodes):
        return None
    return Diagnosis(STALE_WEIGHTS, f"{weighted[0].name} gives another result on the module's own inputs.")


def _describe_unexplained(layer: ExportedLayer) -> Diagnosis:
    ops = first_few(dict.fromkeys(node.op for node in layer.nodes))
    evidence = f"On the module's own inputs, the nodes {ops} read {snr_between(*layer.samples[0]):.1f} dB."
    recording, trace = layer.trace.recording, layer.trace
    for readout in recording.readouts if recording else ():
        if not readout.is_library and any(is_inside(module, readout.module) for module in layer.modules):
            evidence += f" Further out, {trace.name_module(readout.module)} {readout}, which tracing freezes."
            break
    cause = replace(UNEXPLAINED, meaning="the export computes something else", advice=_LOOK_FOR_FROZEN)
    return Diagnosis(cause, evidence + layer.describe_numbers())


_TESTS: tuple[Callable[[ExportedLayer], Diagnosis | None], ...] = (
    _find_training,
    _find_readout,
    _find_skipped,
    _find_non_finite,
    _find_other_order,
    _find_one_number,
    _find_other_weights,
    _describe_unexplained,
)
