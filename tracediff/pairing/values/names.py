"""Undo what toolchains do to tensors' names, and look up the tensor that a file's name means."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from tracediff.pairing.values.entries import Entry

# What quantizers append, and the stage of each: the next layer reads the dequantized value.
_CONVERSIONS = {"_DequantizeLinear_Output": 1, "_QuantizeLinear_Output": -1, "_QuantizeLinear_Input": -2}
_INPUT = re.compile(r"(input|data|image)s?([_.]?\d)?", re.IGNORECASE)
_PARAMETER = re.compile(r"[_./](weights?|bias(es)?|wquant)(_(Dequantize|Quantize)Linear_Output)?$")


def simplify_name(name: str) -> str:
    """Replace each run of punctuation with one underscore, since every toolchain mangles it differently."""
    return re.sub(r"[\W_]+", "_", name).strip("_") or name


def strip_suffixes(name: str, suffix: str) -> tuple[str, ...]:
    """List `name` with one match of the pattern `suffix` removed, then with two, and so on."""
    stems = []
    while (shorter := re.sub(f"(?:{suffix})$", "", name)) and shorter != name:
        stems.append(name := shorter)
    return tuple(stems)


def strip_quantizer_suffix(name: str) -> str:
    return re.sub(f"({'|'.join(_CONVERSIONS)})$", "", name)


def is_parameter(name: str) -> bool:
    return bool(_PARAMETER.search(name))


def add_usual_hints(entry: Entry) -> Entry:
    """Add the hints that hold in any toolchain: an ONNX quantizer's suffixes, and names that mean the input."""
    for suffix, stage in _CONVERSIONS.items():
        if entry.name.endswith(suffix):
            entry = replace(entry, stems=(entry.name.removesuffix(suffix), *entry.stems), stage=stage)
    is_input = any(_INPUT.fullmatch(name) for name in (entry.name, *entry.stems))
    return replace(entry, is_input=entry.is_input or is_input)


class NameIndex:
    def __init__(self, tensors: Iterable[str], nodes: Mapping[str, str] | None = None) -> None:
        """`nodes` gives each node's output. Some toolchains name a file after the node."""
        self._tables: list[dict[str, list[tuple[str, str]]]] = []
        for spellings in ({name: name for name in tensors}, nodes or {}):
            table = defaultdict(list)
            for spelling, tensor in spellings.items():
                table[simplify_name(spelling)].append((spelling, tensor))
            self._tables.append(table)

    def meant_by(self, entry: Entry) -> dict[str, int]:
        """Find the tensors that the entry's name means, each with how far it was mangled. Several are a collision."""
        return {entry.tensor: 0} if entry.tensor else self.look_up([entry.name, *entry.stems])

    def look_up(self, names: Iterable[str]) -> dict[str, int]:
        for name in names:
            for table in self._tables:
                if entries := table.get(simplify_name(name)):
                    return {tensor: _rate_mangling(spelling, name) for spelling, tensor in entries}
        return {}


def _rate_mangling(spelling: str, name: str) -> int:
    if name in (spelling, spelling.replace("/", "_")):
        return int(name != spelling)
    return 2 + (len(name) != len(spelling))
