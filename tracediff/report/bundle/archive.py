"""One attachment for a bug ticket: the reports, and a reproducer that holds one layer of the model."""

import zipfile
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path

from onnx import numpy_helper

from tracediff.backends.providers import find_plugin_module, provider_name, provider_options
from tracediff.base.arrays import Array, shape_text
from tracediff.base.atomic_write import write_atomically
from tracediff.base.errors import pluralize
from tracediff.base.metrics import snr_between
from tracediff.diagnosis.result import Report
from tracediff.report.bundle.anonymous import hide_samples
from tracediff.report.bundle.on_device import describe_on_device, widen_until_repeated
from tracediff.report.bundle.reproducer import (
    NotIncluded,
    Reproducer,
    choose_layer,
    cut_candidate,
    cut_reproducer,
    describe_fidelity,
)
from tracediff.report.csv_json import encode_text, to_csv, to_json
from tracediff.report.html import to_html
from tracediff.report.markdown import code, prose, to_markdown
from tracediff.report.privacy import shorten_path, without_folders

_DATA = "reproducer/test_data_set_0"
_HOW_TO_RUN = """## Reproducing it

    pip install onnxruntime numpy
    python reproducer/reproduce.py

The script prints each result's SNR against the expected output. With a `provider.json`, it runs that provider too.
To test another toolchain, compile `candidate.onnx` with it (or `model.onnx`, if there is no other or the toolchain
quantizes by itself), feed it the inputs, and compare its result with `output_0.pb`."""


@dataclass(frozen=True)
class Member:
    name: str
    content: bytes
    description: str


@dataclass
class Bundle:
    members: list[Member] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what the reproducer shows, and what is missing and why

    def add(self, name: str, content: str | bytes, description: str) -> None:
        data = encode_text(content) if isinstance(content, str) else content
        self.members.append(Member(name, data, description))


def write_bundle(path: Path, report: Report) -> Bundle:
    bundle, report = Bundle(), hide_samples(report)
    bundle.add("report.md", to_markdown(report), "the summary, to paste into a ticket")
    bundle.add("report.html", to_html(report), "plots, and pictures in which your worst sample may show")
    bundle.add("report.json", to_json(report.to_dict()), "every layer's name, shape and figures")
    bundle.add("report.csv", to_csv(report), "the same layers, for a spreadsheet")
    try:
        _add_reproducer(bundle, report, cut_reproducer(report))
    except NotIncluded as reason:
        bundle.notes.append(f"No reproducer, and no weights: {reason}.")
    names = {row.tensor for row in report.rows}
    bundle.notes = [without_folders(note, names) for note in bundle.notes]
    bundle.add("README.md", _make_readme(bundle, report), "this list")
    with write_atomically(path) as partial, zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
        for member in bundle.members:
            archive.writestr(member.name, member.content)
    return bundle


def _add_reproducer(bundle: Bundle, report: Report, found: Reproducer) -> None:
    layer = choose_layer(report)
    is_culprit = layer.tensor in report.run.get("culprits", ())
    role = "the culprit" if is_culprit else "the leading suspect (no culprit was named)"
    found = widen_until_repeated(report, found) if layer.cause == "kernel" else found
    neighbours = f", with the {pluralize(len(found.inner), 'layer')} beside it that the fault needs" * bool(
        found.inner
    )
    bundle.notes.append(
        f"The reproducer is {role}, {layer.tensor}{neighbours}. On this sample, its observed output reads "
        f"{snr_between(found.expected, found.observed):.1f} dB against the expected one."
    )
    nodes = pluralize(len(found.model.graph.node), "node")
    contents = f"{nodes}, with {found.weights:,} of the model's {found.all_weights:,} weights"
    bundle.add("reproducer/model.onnx", found.model.SerializeToString(), f"the float layer: {contents}")
    _add_candidate(bundle, report, found)
    for index, (name, values) in enumerate(found.inputs.items()):
        origin = "your own input data" if name in found.model_inputs else "what the layer read"
        _add_tensor(bundle, f"input_{index}.pb", name, values, origin)
    _add_tensor(bundle, "output_0.pb", found.tensor, found.expected, "expected: the float layer's result")
    _add_tensor(bundle, "observed_0.pb", found.tensor, found.observed, "observed: the candidate's result")
    script = files("tracediff.report.bundle").joinpath("reproduce.py").read_bytes()
    bundle.add("reproducer/reproduce.py", script, "runs them with onnxruntime and numpy")


def _add_candidate(bundle: Bundle, report: Report, found: Reproducer) -> None:
    device, run = (report.data.candidate.device, report.data.device_run) if report.data else (None, None)
    try:
        model = cut_candidate(report, found)
        fidelity = (
            describe_on_device(model, found, device, run) if device else describe_fidelity(model, found)
        )
    except NotIncluded as reason:
        bundle.notes.append(f"No candidate.onnx: {reason}.")
        return
    content = model.proto.SerializeToString()
    bundle.add("reproducer/candidate.onnx", content, "the candidate's version of that layer")
    bundle.notes.append(fidelity)
    if run:
        options = run.options
        settings = {
            "provider": provider_name(options),
            "options": {key: shorten_path(str(value)) for key, value in provider_options(options).items()},
            "plugin": find_plugin_module(options),
        }
        bundle.add(
            "reproducer/provider.json", to_json(settings), "the provider on which reproduce.py runs it"
        )


def _add_tensor(bundle: Bundle, file: str, name: str, values: Array, description: str) -> None:
    content = numpy_helper.from_array(values, name).SerializeToString()
    bundle.add(f"{_DATA}/{file}", content, f"{description}, {shape_text(values.shape)}")


def _make_readme(bundle: Bundle, report: Report) -> str:
    blocks = [
        "# A tracediff report",
        prose(report.verdict.summary),
        *map(prose, bundle.notes),
        "\n".join(f"- {code(member.name)}: {member.description}" for member in bundle.members),
    ]
    has_reproducer = any(member.name.startswith(_DATA) for member in bundle.members)
    return "\n\n".join(blocks + [_HOW_TO_RUN] * has_reproducer) + "\n"
