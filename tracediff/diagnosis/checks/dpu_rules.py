"""The shift rules of Xilinx's DPU. A tensor at position p holds integers that stand for steps of 2**-p."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf

from tracediff.base.errors import pluralize
from tracediff.diagnosis.checks.result import ERROR, NOT_CHECKED, WARNING, CheckResult, Finding

VITIS, QUARK = "Vitis AI", "Quark"  # two generations of quantizer, whose bounds differ
Bounds = Mapping[str, tuple[float, float]]  # inclusive, by quantizer


@dataclass(frozen=True)
class FixedLayer:
    name: str
    tensor: str | None
    kind: str  # a key of RULES
    inputs: tuple[int, ...]  # positions; for a layer with weights: input, weights, and bias if it has one
    output: int
    before_leaky_relu: bool = False
    caveat: str = ""  # why its kind or a position is uncertain
    is_guess: bool = False  # so uncertain that it cannot be an error


@dataclass(frozen=True)
class Shift:
    code: str
    arithmetic: str
    value: int
    bounds: Bounds
    remedy: str = ""


_CUT_TOO_LOW = (
    "A position is the number of fractional bits: at position p, one step is 2^-p. The DPU multiplies input "
    "by weights and can only shift the sum right, so the output cannot have a finer step than their product. "
    'The compiler aborts on this with "shift_cut >= 0". It happens when a layer\'s output was almost zero '
    "during calibration. Calibrate on real images with the preprocessing used in training, check that the "
    "model is trained, fold any stand-alone BatchNorm or Scale into a convolution, or set the position by hand."
)
_CUT_TOO_HIGH = (
    "The DPU can shift a layer's sum right by 16 bits at most, and these weights are tiny beside the output. "
    "Check that the layer is trained, and quantize with Vitis AI 1.3 or later, which repairs this."
)
_UNCONFIRMED = " The quantizers enforce this bound; a compiler may still accept the layer."
_ADVICE = {
    "shift_bias": "The bias is too far in size from the products that it is added to, so the DPU may round "
    "it away or overflow. Move the bias's position, or remove a bias that is almost zero.",
    "shift_read": "The inputs differ too much in size for the DPU to line them up. Give the finer input a "
    "lower position, or check why one branch is almost zero in calibration.",
    "shift_write": "The output's step is too far from the inputs' for the DPU to shift between them. Move "
    "the output's position, or calibrate on real images.",
    "shift_swish": "The output's step does not suit the DPU's hard swish. Move the output's position.",
    "hard_sigmoid": "The DPU's hard sigmoid works within fixed positions. Move the position named here.",
    "hard_swish": "The DPU's hard swish works within fixed positions. Move the position named here.",
    "alignment": "The DPU copies values through this layer without rescaling them. Give its inputs and its "
    "output one position, the lowest of them.",
}


def check_layers(read: Sequence[FixedLayer | Finding | None], quantizers: Sequence[str]) -> CheckResult:
    """Report each shift that is out of bounds for any of `quantizers`. A Finding stands for a skipped layer."""
    layers = [layer for layer in read if isinstance(layer, FixedLayer)]
    skipped = [layer for layer in read if isinstance(layer, Finding)]
    shifts = [(layer, shift) for layer in layers for shift in RULES[layer.kind](layer)]
    findings = [finding for layer, shift in shifts if (finding := _check_shift(layer, shift, quantizers))]
    cuts = [shift.value for _, shift in shifts if shift.code == "shift_cut"]
    scope = f"Checked {pluralize(len(layers), 'layer')} against the DPU's shift rules"
    scope += f"; shift_cut runs from {min(cuts)} to {max(cuts)}." if cuts else "."
    if skipped:
        scope += f" {pluralize(len(skipped), 'layer')} could not be checked."
    return CheckResult(findings + skipped, scope)


def not_checked(name: str, tensor: str | None, reason: str, advice: str) -> Finding:
    return Finding(NOT_CHECKED, WARNING, name, tensor, f"This layer was not checked: {reason}.", advice)


def _check_shift(layer: FixedLayer, shift: Shift, quantizers: Sequence[str]) -> Finding | None:
    bounds = {quantizer: shift.bounds.get(quantizer, (-inf, inf)) for quantizer in quantizers}
    broken = {name: (low, high) for name, (low, high) in bounds.items() if not low <= shift.value <= high}
    for quantizer, (low, high) in broken.items():
        allowed = _describe_bounds(low, high)
        who = "the DPU" if shift.bounds == _both(low, high) else quantizer
        evidence = f"{shift.arithmetic} = {shift.value}, and {who} allows {allowed}."
        if shift.code == "shift_cut":
            severity = WARNING if layer.is_guess or broken != bounds else ERROR
            advice = _CUT_TOO_LOW if shift.value < 0 else _CUT_TOO_HIGH
        else:
            severity, advice = WARNING, _ADVICE[shift.code] + _UNCONFIRMED
        evidence, advice = f"{evidence} {shift.remedy}".strip(), f"{advice} {layer.caveat}".strip()
        return Finding(shift.code, severity, layer.name, layer.tensor, evidence, advice)
    return None


def _describe_bounds(low: float, high: float) -> str:
    if low == -inf:
        return f"{high} or less"
    return f"{low} or more" if high == inf else f"only {low}" if high == low else f"{low} to {high}"


def _both(low: float, high: float) -> Bounds:
    return {VITIS: (low, high), QUARK: (low, high)}


def _format_terms(*positions: int) -> list[str]:
    return [f"({position})" if position < 0 else str(position) for position in positions]


def _list_weighted_shifts(layer: FixedLayer, quark: tuple[float, float] = (0, 16)) -> Iterator[Shift]:
    """List a weighted layer's shifts. `quark` is its bounds on shift_cut, the usual ones only for a convolution."""
    data, weights, *biases = layer.inputs
    i, w, o = _format_terms(data, weights, layer.output)
    cut = data + weights - layer.output
    remedy = f"Lower the weights' position to {weights - (cut - 16)}."
    if cut < 0:
        remedy = (
            f"Lower the output's position to {data + weights}, or raise the weights' to {weights - cut}, "
            "which can clip them."
        )
    arithmetic = f"shift_cut = input + weights - output = {i} + {w} - {o}"
    yield Shift("shift_cut", arithmetic, cut, {VITIS: (0, 16), QUARK: quark}, remedy)
    for bias in biases:
        low = min(0, cut - 16)
        bounds = {VITIS: (low, 16), QUARK: (0 if layer.before_leaky_relu else low, 15)}
        arithmetic = f"shift_bias = input + weights - bias = {i} + {w} - {_format_terms(bias)[0]}"
        yield Shift("shift_bias", arithmetic, data + weights - bias, bounds)


def _shift_read(layer: FixedLayer, bounds: Bounds) -> Shift:
    high, low = max(layer.inputs), min(layer.inputs)
    arithmetic = f"shift_read = highest input - lowest input = {' - '.join(_format_terms(high, low))}"
    return Shift("shift_read", arithmetic, high - low, bounds)


def _shift_write(layer: FixedLayer, bounds: Bounds) -> Shift:
    low = min(layer.inputs)
    arithmetic = f"shift_write = lowest input - output = {' - '.join(_format_terms(low, layer.output))}"
    return Shift("shift_write", arithmetic, low - layer.output, bounds)


def _shift_product(layer: FixedLayer, code: str, bounds: Bounds) -> Shift:
    *inputs, output = _format_terms(*layer.inputs, layer.output)
    arithmetic = f"{code} = both inputs - output = {' + '.join(inputs)} - {output}"
    return Shift(code, arithmetic, sum(layer.inputs) - layer.output, bounds)


def _list_hard_swish_shifts(layer: FixedLayer) -> Iterator[Shift]:
    data = layer.inputs[0]
    yield Shift("hard_swish", "The input's position", data, _both(0, inf))
    arithmetic = f"output - input = {' - '.join(_format_terms(layer.output, data))}"
    yield Shift("hard_swish", arithmetic, layer.output - data, _both(-inf, 7))


def _list_hard_sigmoid_shifts(layer: FixedLayer) -> Iterator[Shift]:
    data, output = layer.inputs[0], layer.output
    i, o = _format_terms(data, output)
    yield Shift("hard_sigmoid", "The input's position", data, _both(0, 15))
    yield Shift("hard_sigmoid", "The output's position", output, _both(7, inf))
    arithmetic = f"14 + input - output = 14 + {i} - {o}"
    yield Shift("hard_sigmoid", arithmetic, 14 + data - output, _both(0, 31))


def _shift_alignment(layer: FixedLayer, bounds: Bounds) -> Shift:
    positions, inputs = [*layer.inputs, layer.output], ", ".join(map(str, layer.inputs))
    arithmetic = f"With input positions {inputs} and output position {layer.output}, highest - lowest"
    return Shift("alignment", arithmetic, max(positions) - min(positions), bounds)


RULES: dict[str, Callable[[FixedLayer], Iterable[Shift]]] = {
    "weighted": _list_weighted_shifts,
    "scale": lambda layer: [
        *_list_weighted_shifts(layer, quark=(0, inf)),
        _shift_product(layer, "shift_write", {QUARK: (-inf, 32)}),
    ],
    "matmul": partial(_list_weighted_shifts, quark=(-inf, inf)),
    "add": lambda layer: [
        _shift_read(layer, {VITIS: (0, 15), QUARK: (0, 7)}),
        _shift_write(layer, {VITIS: (-15, 15), QUARK: (-7, 25)}),
    ],
    "subtract": lambda layer: [_shift_read(layer, {QUARK: (0, 7)})],
    "multiply": lambda layer: [
        _shift_read(layer, {VITIS: (0, 15)}),
        _shift_write(layer, {VITIS: (-15, 15)}),
        _shift_product(layer, "shift_write", {QUARK: (0, 32)}),
    ],
    "swish": lambda layer: [_shift_product(layer, "shift_swish", _both(0, 15))],
    "hard swish": _list_hard_swish_shifts,
    "hard sigmoid": _list_hard_sigmoid_shifts,
    "aligned": lambda layer: [_shift_alignment(layer, _both(0, 0))],
    "cut or padded": lambda layer: [_shift_alignment(layer, {QUARK: (0, 0)})],
}
