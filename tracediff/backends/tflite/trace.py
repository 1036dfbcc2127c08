"""A .tflite file running in LiteRT, as a Trace.

Its samples were made for the model it was converted from. Conversion renames inputs, moves their channels last, and
may quantize them.
"""

import itertools
import math
import re
from bisect import bisect_left
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from tracediff.backends.live import Form, LiveTrace, warn_of_inner_state
from tracediff.backends.options import RunOptions, shorten_provider
from tracediff.backends.session import Run, describe_cpu
from tracediff.backends.tflite.flatbuffer import Flatbuffer
from tracediff.backends.tflite.interpreter import PROVIDERS, crashes, run_flatbuffer
from tracediff.backends.tflite.packing import compile_as_stored, compile_in_float, pack_as_stored
from tracediff.base.arrays import Array, Tensors
from tracediff.base.errors import TracediffError, collect_warnings, first_few, warn
from tracediff.base.progress import STDERR, silence
from tracediff.data.inputs.images import PRESETS, normalisation
from tracediff.data.inputs.samples import Inputs, ReferenceInput
from tracediff.data.traces.trace import TraceInfo
from tracediff.graph.ops import CONVERSIONS, LINEAR_OPS, QUANTIZE
from tracediff.graph.topology import Node, Topology

_probed: set[tuple[str | None, str]] = set()  # each file's hash, with the provider

_MOST_TRIED_FORMS = 64


class TfliteTrace(LiveTrace):
    """Runs a file. A QuantizeLinear is put before each integer input, so that the real values are traced too."""

    def __init__(self, path: Path, inputs: Inputs, options: RunOptions) -> None:
        self.file = file = Flatbuffer(path)
        self.read_stored = file.stored_operands
        self._provider = _choose_provider(options.provider)
        coded = {name: params for name in file.topology.activations if (params := file.params(name))}
        self._fed = {n: file.make_unique(f"{n}_real") if n in coded else n for n in file.topology.inputs}
        forms = [
            replace(form, own=replace(form.own, name=self._fed[form.own.name]))
            for form in choose_forms(file, inputs)
        ]
        quantizers = [Node(n, QUANTIZE, (real,), (n,)) for n, real in self._fed.items() if n in coded]
        topology = replace(
            file.topology, nodes=(*quantizers, *file.topology.nodes), inputs=tuple(self._fed.values())
        )
        untraced = {
            name: f"it holds {file.type_name(name)} values"
            for name in file.topology.activations
            if file.dtype(name) is None
        }
        if not topology.outputs or untraced.keys() & topology.outputs:
            raise TracediffError(
                f"{path} has outputs that are not numbers, or none. Convert it without them."
            )
        with collect_warnings() as warnings:
            _warn_of_unused(file, options)
            if file.keeps_state:
                warn_of_inner_state(path, "reset_all_variables")
        info = TraceInfo(
            kind="tflite",
            path=path,
            runtime={"version": version("ai-edge-litert"), "provider": self._provider, "cpu": describe_cpu()},
            warnings=tuple(warnings),
            topology=topology,
            quantizations=coded,
            untraced=untraced,
        )
        traced = [name for name in topology.activations if name not in untraced]
        super().__init__(traced, [form.own for form in forms], inputs, info, forms)
        feed = self.feed(0)
        self.specs = [replace(spec, dtype=feed[spec.name].dtype) for spec in self.specs]
        if file.is_quantized and (self.info.model_sha256, self._provider) not in _probed:
            self._refuse_if_crashing()
            _probed.add((self.info.model_sha256, self._provider))
        with silence(STDERR):  # the first delegate of a process announces itself
            self.compile(None)(feed)

    def compile(self, names: Sequence[str] | None, among: Sequence[str] = ()) -> Run:
        wanted = list(dict.fromkeys([*self.outputs, *(n for n in names or () if n not in self._fed)]))
        content = self.file.content if names is None else self.file.with_outputs(wanted)

        def run(feed: Tensors) -> Tensors:
            fed = self._quantize_inputs(feed)
            results = run_flatbuffer(content, list(fed.values()), self._provider, self.info.path)
            outputs = dict(zip(self.outputs if names is None else wanted, results, strict=True))
            return outputs if names is None else fed | outputs

        return run

    def sizes(self) -> dict[str, int]:
        """Estimate the sizes from the file's, which are for its default input, and grow with the one that is fed."""
        sizes = {name: math.prod(self.file.shape(name)) for name in self.file.names}
        feed = self.feed(self.largest_sample)
        growth = max((feed[real].size / (sizes[name] or 1) for name, real in self._fed.items()), default=1)
        grown = {name: int(sizes[name] * growth) for name in self.names if name in sizes}
        return grown | {name: values.size for name, values in feed.items()}

    def compile_layer(self, name: str, cuts: Container[str]) -> Run:
        """Compile the operators that compute `name` from the feed and from tensors among the `cuts`."""
        if name in self._fed:
            return lambda fed: {name: self.quantize(name, fed[self._fed[name]])}
        nodes, sources = self.file.topology.upstream([name], cuts)
        run = compile_as_stored(self.file, Topology(tuple(nodes), tuple(sources), (name,)), self._provider)
        if self._fed.keys().isdisjoint(sources):
            return run
        return lambda fed: run(self._quantize_inputs(fed) | fed)

    def compile_unfused(self, name: str, cuts: Container[str], rounded: Container[str] = ()) -> Run:
        """The same on real values: each operator runs in float32, on its stored weights.

        Only the `rounded` results are rounded, as the file says.
        """
        topology, steps = self.file.topology, list[tuple[Node, Run | None]]()
        for node in topology.upstream([name], cuts)[0]:
            part = Topology((node,), tuple(dict.fromkeys(topology.operands(node))), node.outputs)
            is_copy = node.op in CONVERSIONS
            steps.append((node, None if is_copy else compile_in_float(self.file, part, self.file.constant)))

        def run(given: Tensors) -> Tensors:
            uncut = {
                n: given[real]
                for n, real in self._fed.items()
                if real in given and (n == name or n not in cuts)
            }
            values = given | uncut
            for node, step in steps:
                results = step(values) if step else {node.outputs[0]: values[node.inputs[0]]}
                values |= {
                    n: self.real(n, self.quantize(n, v)) if n in rounded else v for n, v in results.items()
                }
            return values

        return run

    def run_unfused(self, name: str, feeds: Sequence[Tensors]) -> list[Array] | None:
        return self._run_in_float32(name, feeds, self.info.quantizations)

    def run_unrounded(self, name: str, feeds: Sequence[Tensors]) -> list[Array] | None:
        return self._run_in_float32(name, feeds, {name})

    def _run_in_float32(
        self, name: str, feeds: Sequence[Tensors], rounded: Container[str]
    ) -> list[Array] | None:
        coded, cuts = self.info.quantizations, feeds[0].keys() - {name}
        nodes = self.file.topology.upstream([name], cuts)[0]
        # With float activations, an operator rounds them by itself as it runs, and that is no fault.
        is_dynamic = any(node.outputs[0] not in coded and node.op in LINEAR_OPS for node in nodes)
        if not nodes or name not in coded or is_dynamic:
            return None
        try:
            run = self.compile_unfused(name, cuts, rounded)
            return [run({n: self.real(n, feed[n]) for n in cuts})[name] for feed in feeds]
        except (TracediffError, KeyError):
            return None  # an operator with no float kernel, or that reads a variable or an unpaired input

    def quantize(self, name: str, real: Array) -> Array:
        params = self.info.quantizations.get(name)
        return np.asarray(np.nan_to_num(params.quantize(real)), params.dtype) if params else real

    def _refuse_if_crashing(self) -> None:
        file, fed = self.file, list(self._quantize_inputs(self.feed(0)).values())
        if not crashes(file.content, fed, self._provider):
            return
        nodes = file.topology.nodes

        def crashes_by(last: int) -> bool:
            part = replace(file.topology, nodes=nodes[: last + 1], outputs=nodes[last].outputs)
            return crashes(pack_as_stored(file, part), fed, self._provider)

        where = ""
        if (first := bisect_left(range(len(nodes)), True, key=crashes_by)) < len(nodes):
            node = nodes[first]
            scales = [params.step for n in (*node.inputs, *node.outputs) if n and (params := file.params(n))]
            where = f" in the {file.builtin(file.operators[node.name])} that gives {node.name}"
            if any(scales):
                where += f", whose scales are {first_few(f'{s:.3g}' for s in scales if s)}"
        raise TracediffError(
            f"LiteRT itself crashes on {file.path}{where}. Its integer kernels abort on some "
            "scales: keep that operator in float or calibrate it again, or try another --provider "
            f"({first_few(name for name in PROVIDERS if name != self._provider)})."
        )

    def _quantize_inputs(self, feed: Tensors) -> Tensors:
        return {name: self.quantize(name, feed[real]) for name, real in self._fed.items()}


def _choose_provider(wanted: str | None) -> str:
    provider = shorten_provider(wanted).upper().replace("CPU", "XNNPACK")
    if provider not in PROVIDERS:
        raise TracediffError(f"LiteRT has no provider {wanted!r} here. It has {first_few(PROVIDERS)}.")
    return provider


def _warn_of_unused(file: Flatbuffer, options: RunOptions) -> None:
    given = {"--opt-level": options.opt_level != "all", "--provider-option": options.provider_options}
    for flag in filter(given.get, given):
        warn("unused-option", f"LiteRT has no such setting, so {flag} does not apply to {file.path.name}.")
    if len(file.model.signatureDefs or ()) > 1:
        warn(
            "unused-signatures", f"{file.path.name} has several signatures, and only the first graph was run."
        )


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
