"""Feed a model whose converter renamed its inputs, or moved their channels last, from the reference's samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracediff.base.arrays import Array
from tracediff.base.errors import warn
from tracediff.data.inputs.fit import fits_input
from tracediff.data.inputs.samples import ReferenceInput
from tracediff.graph.model import InputSpec


@dataclass(frozen=True)
class ConvertedInput:
    name: str  # the model's own
    given: InputSpec  # as the samples hold it
    is_moved: bool = False

    def convert(self, values: Array) -> Array:
        return np.ascontiguousarray(np.moveaxis(values, 1, -1)) if self.is_moved else values


def follow_reference(specs: Sequence[InputSpec], reference: Sequence[ReferenceInput]) -> list[ConvertedInput]:
    """Inputs that the reference has no name for are taken in order."""
    twins = {other.name: other for other in reference}
    renamed = [spec.name for spec in specs if spec.name not in twins]
    left = [other for other in reference if all(other.name != spec.name for spec in specs)]
    if len(renamed) == len(left):
        twins |= dict(zip(renamed, left, strict=True))
        if renamed[1:]:
            order = ", ".join(f"{twins[name].name} to {name}" for name in renamed)
            warn(
                "inputs-by-position",
                f"The candidate's inputs have other names, so they were fed in order: {order}.",
            )
    return [_follow(spec, twins.get(spec.name)) for spec in specs]


def _follow(spec: InputSpec, twin: ReferenceInput | None) -> ConvertedInput:
    given = replace(spec, name=twin.name) if twin else spec
    if twin and spec.shape and len(spec.shape) > 2 and not fits_input(twin.shape, spec):
        turned = replace(given, shape=(spec.shape[0], spec.shape[-1], *spec.shape[1:-1]))
        if fits_input(twin.shape, turned):
            return ConvertedInput(spec.name, turned, is_moved=True)
    return ConvertedInput(spec.name, given)
