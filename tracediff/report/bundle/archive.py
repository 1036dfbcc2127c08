"""One attachment for a bug ticket: the reports, without the samples' names, and a reproducer of one layer."""

import re
import shlex
import zipfile
from dataclasses import dataclass, field, replace
from importlib.resources import files
from pathlib import Path

from onnx import numpy_helper

from tracediff.backends.providers import find_plugin_module, provider_name, provider_options
from tracediff.base.arrays import Array, shape_text
from tracediff.base.atomic_write import write_atomically
from tracediff.base.errors import WarningRecord, pluralize
from tracediff.base.metrics import snr_between
from tracediff.data.inputs.files import SAMPLE_SUFFIXES
from tracediff.diagnosis.result import Report
from tracediff.diagnosis.toolchain.cuts import ToolchainCrash
from tracediff.report.bundle.reproducer import (
    NotIncluded,
    Reproducer,
    choose_layer,
    cut_candidate,
    cut_reproducer,
    describe_fidelity,
    widen_until_repeated,
)
from tracediff.report.csv_json import encode_text, to_csv, to_json
from tracediff.report.html import to_html
from tracediff.report.markdown import code, prose, to_markdown
from tracediff.report.privacy import hide_values, list_texts, rewrite_prose, shorten_path, without_folders

_DATA = "reproducer/test_data_set_0"
_HOW_TO_RUN = """## Reproducing it

    pip install onnxruntime numpy
    python reproducer/reproduce.py

The script prints each result's SNR against the expected output. With a `provider.json`, it runs that provider too.
To test another toolchain, compile `candidate.onnx` with it (or `model.onnx`, if there is no other or the toolchain
quantizes by itself), feed it the inputs, and compare its result with `output_0.pb`."""
_JOB_FILES = {
    "model.onnx": "the cut, in float, with its weights",
    "calibration.npz": "what the cut reads on your calibration samples, which may be those samples themselves",
    "inputs.npz": "the same for your inputs",
    "keep.json": "an empty list",
    "expected.npz": "the reference's outputs",
    "observed.npz": "the toolchain's outputs",
    "log.txt": "all that the command printed, without folders",
}
# A label that names nobody, and that could be taken for a word or a figure of the sentence around it.
_HARMLESS = re.compile(r".{0,2}|#\d+|\d{1,4}|random-\d+")
_SAMPLE_FILE = re.compile(rf"\S({'|'.join(map(re.escape, SAMPLE_SUFFIXES))})\b", re.IGNORECASE)
_LISTS_OTHER_FILES = ("unread-files", "unread-lines")
_WITHHELD = "Its text names files, so the bundle leaves it out."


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
    bundle, report = Bundle(), _hide_samples(report)
    bundle.add("report.md", to_markdown(report), "the summary, to paste into a ticket")
    bundle.add("report.html", to_html(report), "plots, and pictures in which your worst sample may show")
    bundle.add("report.json", to_json(report.to_dict()), "every layer's name, shape and figures")
    bundle.add("report.csv", to_csv(report), "the same layers, for a spreadsheet")
    try:
        if report.data and report.data.cut:
            _add_cut(bundle, report.data.cut)
        else:
            _add_reproducer(bundle, report, cut_reproducer(report))
    except NotIncluded as reason:
        bundle.notes.append(f"No reproducer, and no weights: {reason}.")
    names = {row.tensor for row in report.rows}
    bundle.notes = [without_folders(note, names) for note in bundle.notes]
    return _write_archive(path, bundle, report.verdict.summary)


def write_crash_bundle(path: Path, crash: ToolchainCrash) -> Bundle:
    _add_cut(bundle := Bundle(), crash.cut.files)
    return _write_archive(
        path, bundle, f"The smallest cut on which the toolchain fails is {crash.cut.describe()}."
    )


def _add_cut(bundle: Bundle, job: dict[str, bytes]) -> None:
    bundle.notes.append("The folder reproducer is a job: give it to the toolchain's command.")
    for name, content in job.items():
        if name == "log.txt":
            content = "\n".join(map(without_folders, content.decode(errors="replace").splitlines())).encode()
        bundle.add(f"reproducer/{name}", content, _JOB_FILES[name])


def _write_archive(path: Path, bundle: Bundle, summary: str) -> Bundle:
    bundle.add("README.md", _make_readme(bundle, summary), "this list")
    with write_atomically(path) as partial, zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED) as archive:
        for member in bundle.members:
            archive.writestr(member.name, member.content)
    return bundle


def _add_reproducer(bundle: Bundle, report: Report, reproducer: Reproducer) -> None:
    layer = choose_layer(report)
    is_culprit = layer.tensor in report.run.get("culprits", ())
    role = "the culprit" if is_culprit else "the leading suspect (no culprit was named)"
    reproducer = widen_until_repeated(report, reproducer) if layer.cause == "kernel" else reproducer
    count = len(reproducer.inner)
    neighbours = f", with the {pluralize(count, 'layer')} beside it that the fault needs" if count else ""
    bundle.notes.append(
        f"The reproducer is {role}, {layer.tensor}{neighbours}. On this sample, its observed output reads "
        f"{snr_between(reproducer.expected, reproducer.observed):.1f} dB against the expected one."
    )
    nodes = pluralize(len(reproducer.model.graph.node), "node")
    contents = f"{nodes}, with {reproducer.weights:,} of the model's {reproducer.all_weights:,} weights"
    bundle.add("reproducer/model.onnx", reproducer.model.SerializeToString(), f"the float layer: {contents}")
    _add_candidate(bundle, report, reproducer)
    for index, (name, values) in enumerate(reproducer.values.inputs.items()):
        origin = "your own input data" if name in reproducer.model_inputs else "what the layer read"
        _add_tensor(bundle, f"input_{index}.pb", name, values, origin)
    _add_tensor(
        bundle, "output_0.pb", reproducer.tensor, reproducer.expected, "expected: the float layer's result"
    )
    _add_tensor(
        bundle, "observed_0.pb", reproducer.tensor, reproducer.observed, "observed: the candidate's result"
    )
    script = files("tracediff.report.bundle").joinpath("reproduce.py").read_bytes()
    bundle.add("reproducer/reproduce.py", script, "runs them with onnxruntime and numpy")


def _add_candidate(bundle: Bundle, report: Report, reproducer: Reproducer) -> None:
    device, run = (report.data.candidate.device, report.data.device_run) if report.data else (None, None)
    try:
        model = cut_candidate(report, reproducer)
        fidelity = describe_fidelity(model, reproducer, device, run)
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


def _make_readme(bundle: Bundle, summary: str) -> str:
    blocks = [
        "# A tracediff report",
        prose(summary),
        *map(prose, bundle.notes),
        "\n".join(f"- {code(member.name)}: {member.description}" for member in bundle.members),
    ]
    if any(member.name.startswith(_DATA) for member in bundle.members):
        blocks.append(_HOW_TO_RUN)
    return "\n\n".join(blocks) + "\n"


def _hide_samples(report: Report) -> Report:
    """Call each sample by its place, as "#3", and drop the paths given to -i and the warnings that name files.

    A file may be named after a patient or a customer.
    """
    if report.generation:  # an answer may repeat its prompt
        generation = replace(report.generation, texts=[])
        report = replace(report, verdict=report.verdict.rewrite({"texts": ()}), generation=generation)
    numbers = _number_labels(report)
    labels = "|".join(map(re.escape, sorted(numbers, key=len, reverse=True)))
    if labels:
        pattern = re.compile(rf"(?<![\w/])(?:{labels})(?!\w)")
        report = rewrite_prose(report, lambda text: pattern.sub(lambda match: numbers[match[0]], text))
    run = report.run.copy()
    if "command" in run:
        run["command"] = shlex.join(hide_values(shlex.split(run["command"]), ("-i", "--input"), "SAMPLES"))
    return replace(report, run=run, warnings=list(map(_hide_files, report.warnings)))


def _number_labels(report: Report) -> dict[str, str]:
    """Number the labels that the report mentions: as they are, and as they read without their folders."""
    prose, names = "\n".join(list_texts(report, in_prose=True)), list_texts(report)
    return {
        form: f"#{number}"
        for labels in (report.data.labels if report.data else ())
        for number, label in enumerate(labels)
        if label.rpartition("/")[2] in prose
        for form in (label, without_folders(label))
        if form not in names and not _HARMLESS.fullmatch(form)
    }


def _hide_files(warning: WarningRecord) -> WarningRecord:
    names_files = warning.code in _LISTS_OTHER_FILES or _SAMPLE_FILE.search(warning.message)
    return replace(warning, message=_WITHHELD) if names_files else warning
