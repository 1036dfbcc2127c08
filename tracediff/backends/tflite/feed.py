"""Feed a .tflite file from samples that were made for the model it was converted from.

Conversion renames inputs, moves their channels last, and may quantize them.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tracediff.backends.live import Form
from tracediff.backends.tflite.flatbuffer import Flatbuffer
from tracediff.base.errors import TracediffError, collect_warnings
from tracediff.data.inputs.images import PRESETS, normalisation
from tracediff.data.inputs.samples import Inputs, ReferenceInput
from tracediff.graph.ops import CONVERSIONS

_MOST_TRIED_FORMS = 64


def choose_forms(file: Flatbuffer, inputs: Inputs) -> Sequence[Form]:
    """Find the likeliest forms under which the first sample can be read."""
    errors = []
    for forms in _list_forms(file, inputs):
        specs = [form.spec for form in forms]
        try:
            with collect_warnings():  # those of the chosen forms will come again
                inputs.adapt(specs).feed(0, specs)
            return forms
        except TracediffError as error:
            errors.append(error)
    # Under forms that get further, the complaint is not about a name or a shape.
    raise next((e for e in errors if not re.match("Wrong shape|The model's inputs", str(e))), errors[0])


def _list_forms(file: Flatbuffer, inputs: Inputs) -> Iterator[Sequence[Form]]:
    plain = [
        Form(file.spec(name), file.signature_names.get(name, name), params=file.params(name))
        for name in file.topology.inputs
    ]
    takes_pixels = inputs.has_image(0) and normalisation(inputs.preprocessing) in (None, PRESETS["raw"])
    plain = [replace(form, holds_codes=takes_pixels and form.own.dtype == np.uint8) for form in plain]
    followed = [_follow_reference(file, form, inputs.reference) for form in plain]
    for named in dict.fromkeys(map(tuple, (followed, plain, [replace(f, name=f.own.name) for f in plain]))):
        yield from itertools.islice(itertools.product(*map(_list_variants, named)), _MOST_TRIED_FORMS)


def _list_variants(form: Form) -> list[Form]:
    layouts = (
        [form.is_channels_first, not form.is_channels_first] if len(form.own.shape or ()) > 2 else [False]
    )
    types = [form.holds_codes, not form.holds_codes] if form.params else [False]
    return [replace(form, is_channels_first=a, holds_codes=b) for b in types for a in layouts]


def _follow_reference(file: Flatbuffer, form: Form, reference: Sequence[ReferenceInput]) -> Form:
    """Read an input as the reference reads its twin, which is known by its name or else by its shape."""
    turned = replace(form, is_channels_first=len(form.own.shape or ()) > 2)
    fitting = [other for other in reference if _fits(other, form) or _fits(other, turned)]
    names = {_simplify(form.name), _simplify(form.own.name)}
    if place := re.fullmatch(r"args_(\d+)", form.name):  # from PyTorch, by the place in forward's arguments
        names |= {_simplify(other.name) for other in reference[int(place[1]) :][:1]}
    twins = [other for other in fitting if _simplify(other.name) in names] or fitting
    if len(twins) != 1:
        return form
    # Where both layouts fit, the two graphs tell. A file that kept NCHW starts by transposing it.
    is_moved = twins[0].is_channels_first and not _is_transposed(file, form.own.name)
    is_turned = _fits(twins[0], turned) and (is_moved or not _fits(twins[0], form))
    return replace(turned if is_turned else form, name=twins[0].name)


def _fits(other: ReferenceInput, form: Form) -> bool:
    shape = form.spec.shape or ()
    return len(shape) == len(other.shape) and all(
        size in (held, None) for size, held in zip(shape[1:], other.shape[1:], strict=True)
    )


def _simplify(name: str) -> str:
    """Leave out what converters add or replace."""
    return re.sub(r"^serving_default_|:0$|_u?int\d+$|[\W_]", "", name).lower()


def _is_transposed(file: Flatbuffer, tensor: str) -> bool:
    return any(
        node.op == "Transpose" or (node.op in CONVERSIONS and _is_transposed(file, node.outputs[0]))
        for node in file.topology.consumers(tensor)
    )
