"""Names that several toolchains use alike."""

import re
from dataclasses import replace

from tracediff.traces.vendors.dump import Entry

# What quantizers append, and the stage of each: the next layer reads the dequantized value.
_CONVERSIONS = {"_DequantizeLinear_Output": 1, "_QuantizeLinear_Output": -1, "_QuantizeLinear_Input": -2}
_INPUT = re.compile(r"(input|data|image)s?([_.]?\d)?", re.IGNORECASE)
_PARAMETER = re.compile(
    r"[_./](weights?|bias(es)?|wquant)(_DequantizeLinear_Output|_QuantizeLinear_Output)?$"
)


def plain(name: str) -> str:
    """What is left of a name under any toolchain's mangling."""
    return re.sub(r"[\W_]+", "_", name).strip("_") or name


def stripped(name: str, suffix: str) -> tuple[str, ...]:
    """`name` less one match of the pattern `suffix`, then less another, and so on."""
    stems = []
    while (shorter := re.sub(f"(?:{suffix})$", "", name)) and shorter != name:
        stems.append(name := shorter)
    return tuple(stems)


def is_parameter(name: str) -> bool:
    return bool(_PARAMETER.search(name))


def with_usual_hints(entry: Entry) -> Entry:
    """Reads the suffixes of an ONNX quantizer, and names that stand for the input."""
    for suffix, stage in _CONVERSIONS.items():
        if entry.name.endswith(suffix):
            entry = replace(entry, stems=(entry.name.removesuffix(suffix), *entry.stems), stage=stage)
    is_input = any(_INPUT.fullmatch(name) for name in (entry.name, *entry.stems))
    return replace(entry, is_input=entry.is_input or is_input)
