"""The flags that several commands share, in groups. `app.py` hands each group to a command as one parameter."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.text import Text
from typer import Option

from tracediff.base.errors import TracediffError
from tracediff.base.paths import to_path
from tracediff.cli.console import print_result, print_warnings, say, table_width
from tracediff.report.text import SORTS, indent, printable

if TYPE_CHECKING:
    from tracediff.backends.options import RunOptions
    from tracediff.backends.toolchain.builder import ToolchainOptions
    from tracediff.data.inputs.images import Preprocessing
    from tracediff.data.inputs.samples import Inputs
    from tracediff.diagnosis.result import Report
    from tracediff.experiments.settings import QuantizerSettings
    from tracediff.judging.user_metric import UserMetric
    from tracediff.pairing.dumps.dump import DumpOptions
    from tracediff.report.bundle.archive import Bundle

_input = partial(Option, rich_help_panel="Inputs", show_default=False)
_run = partial(Option, rich_help_panel="Running a model", show_default=False)
_toolchain = partial(Option, rich_help_panel="Your toolchain", show_default=False)
_dump = partial(Option, rich_help_panel="Vendor dumps", show_default=False)
_metric = partial(Option, rich_help_panel="Your metric", show_default=False)
_table = partial(Option, rich_help_panel="Terminal table")
_file = partial(Option, metavar="FILE", rich_help_panel="Report files")


@dataclass(frozen=True)
class InputFlags:
    inputs: Annotated[
        list[str] | None,
        _input(
            "--input", "-i", metavar="PATH", help="A sample, a folder or list of them, or NAME=PATH. Repeats."
        ),
    ] = None
    random: Annotated[int | None, _input(metavar="N", min=1, help="Use N seeded random samples.")] = None
    preprocess: Annotated[
        str | None,
        _input(metavar="NAME", help="For images: imagenet, tensorflow, kneron, yolo, caffe or raw."),
    ] = None
    mean: Annotated[str | None, _input(metavar="A,B,C", help="Subtracted from 0-255 pixels.")] = None
    std: Annotated[str | None, _input(metavar="A,B,C", help="Then divides them.")] = None
    scale: Annotated[str | None, _input(metavar="A,B,C", help="Or multiplies them.")] = None
    bgr: Annotated[bool, _input("--bgr", help="Feed images as BGR.")] = False
    resize: Annotated[
        str,
        _input(
            metavar="HOW",
            help="stretch (default), crop, letterbox, opencv, torchvision or ultralytics; HxW; "
            "or both, as crop:224x224.",
        ),
    ] = "stretch"
    tokenizer: Annotated[
        Path | None, _input(metavar="PATH", help="A tokenizer.json or its folder: -i is then lines of text.")
    ] = None
    sample_rate: Annotated[
        int | None, _input(metavar="HZ", help="The model's; sound is resampled to it.")
    ] = None
    frame: Annotated[str | None, _input(metavar="LENGTH[:HOP]", help="Cut sound into frames.")] = None

    def preprocessing(self) -> "Preprocessing":
        from tracediff.data.inputs.images import Preprocessing

        mean, std, scale = (_parse_numbers(flag, getattr(self, flag)) for flag in ("mean", "std", "scale"))
        return Preprocessing(
            preset=self.preprocess,
            mean=mean,
            std=std,
            scale=scale,
            bgr=self.bgr,
            resize=self.resize,
            tokenizer=self.tokenizer,
            sample_rate=self.sample_rate,
            frame=self.frame,
        )

    def with_preset(self, preset: str) -> "Preprocessing":
        return replace(self, preprocess=preset, mean=None, std=None, scale=None).preprocessing()

    def find(self) -> "Inputs | None":
        from tracediff.data.inputs.finding import find_inputs
        from tracediff.data.inputs.samples import random_inputs

        if self.inputs and self.random:
            raise TracediffError("Found both -i and --random. Give one of them.")
        if self.random:
            return random_inputs(self.random)
        return find_inputs(self.inputs, self.preprocessing()) if self.inputs else None

    def require(self) -> "Inputs":
        from tracediff.data.inputs.samples import NO_INPUTS

        if inputs := self.find():
            return inputs
        raise TracediffError(NO_INPUTS)


@dataclass(frozen=True)
class RunFlags:
    runtime: Annotated[str, _run(metavar="NAME", help="onnxruntime (default) or openvino.")] = "onnxruntime"
    provider: Annotated[str | None, _run(metavar="NAME", help="Execution provider, or OpenVINO device.")] = (
        None
    )
    provider_option: Annotated[list[str] | None, _run(metavar="K=V", help="An option for it. Repeats.")] = (
        None
    )
    opt_level: Annotated[str, _run(metavar="LEVEL", help="none, basic, extended or all (default).")] = "all"
    custom_ops: Annotated[list[str] | None, _run(metavar="LIB", help="A library of custom operators.")] = None
    max_memory: Annotated[
        str | None,
        _run(metavar="SIZE", help="A limit, as 2GB, apart from weights. Default: half of what is free."),
    ] = None

    def sources(self) -> list[Path]:
        return list(map(Path, self.custom_ops or ()))

    def options(self, target: str = "cpu") -> "RunOptions":
        from tracediff.backends.options import RunOptions
        from tracediff.backends.table import RUNNERS
        from tracediff.base.resources import parse_size

        return RunOptions(
            runtime=choice("--runtime", self.runtime, tuple(RUNNERS)),
            provider=self.provider,
            provider_options=dict(
                _key_value("--provider-option", text) for text in self.provider_option or ()
            ),
            opt_level=self.opt_level.lower(),
            custom_ops=self.custom_ops or (),
            max_memory=parse_size(self.max_memory) if self.max_memory else None,
            target=target.lower(),
        )


@dataclass(frozen=True)
class MetricFlags:
    metric: Annotated[
        str | None,
        _metric(metavar="FILE.py:NAME", help="NAME(outputs, expected) scores a sample; the mean decides."),
    ] = None
    labels: Annotated[
        Path | None,
        _metric(metavar="PATH", help="A table of sample and label, or class folders. Alone: top-1 accuracy."),
    ] = None
    evaluate: Annotated[
        str | None, _metric(metavar="COMMAND", help="Scores {model}; the last number that it prints counts.")
    ] = None
    max_drop: Annotated[
        str | None,
        _metric(metavar="X", help="What is still ok: as 0.02, or as 1% (default) of the reference's figure."),
    ] = None
    lower_is_better: Annotated[bool, _metric("--lower-is-better", help="As for an error rate.")] = False

    def load(self) -> "UserMetric | None":
        from tracediff.judging.user_metric import make_metric

        return make_metric(**vars(self))

    def sources(self) -> list[Path | None]:
        words = [*(self.evaluate or "").split(), (self.metric or "").rpartition(":")[0]]
        return [self.labels, *map(Path, filter(os.path.isfile, words))]


@dataclass(frozen=True)
class ToolchainFlags:
    toolchain: Annotated[
        str | None,
        _toolchain(metavar="COMMAND", help="Builds and runs the float model; `adapter` prints one."),
    ] = None
    calibration: Annotated[
        list[str] | None, _toolchain(metavar="PATH", help="Its calibration samples, as for -i. Repeats.")
    ] = None
    max_builds: Annotated[
        int | None, _toolchain(metavar="N", help="The most builds to ask for (default 30).")
    ] = None
    build_timeout: Annotated[
        float | None,
        _toolchain(metavar="SECONDS", help="For one build. Default: 20 times what the first takes."),
    ] = None

    def load(
        self, inputs: InputFlags, candidates: list[Path | None], reference: str | None = None
    ) -> "ToolchainOptions | None":
        from tracediff.backends.toolchain.builder import make_toolchain

        samples = replace(inputs, inputs=self.calibration, random=None).find()
        return make_toolchain(
            self.toolchain, samples, self.max_builds, self.build_timeout, reference, candidates
        )


@dataclass(frozen=True)
class VendorFlags:
    source_kind: Annotated[
        str | None,
        _dump(metavar="NAME", help="The reader to use, such as tidl or generic. Default: by content."),
    ] = None
    layer_info: Annotated[
        list[Path] | None, _dump(metavar="PATH", help="TIDL's layer_info.txt, or a folder above it. Repeats.")
    ] = None
    map: Annotated[
        Path | None, _dump(metavar="FILE.csv", help="Each file's tensor, dtype, shape, layout and scale.")
    ] = None
    write_map: Annotated[
        Path | None, _dump(metavar="FILE.csv", help="Write the best guess of that map, to correct.")
    ] = None

    def sources(self) -> list[Path | None]:
        return [self.map, *(self.layer_info or ())]

    def options(self) -> "DumpOptions":
        from tracediff.pairing.dumps.dump import DumpOptions

        kind = self.source_kind.lower() if self.source_kind else None
        return DumpOptions(kind, tuple(self.layer_info or ()), self.map, self.write_map)


def _key_value(flag: str, text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise TracediffError(f"{flag} takes NAME=VALUE, but found {text!r}.")
    return key.strip(), value.strip()


def choice(flag: str, value: str, known: tuple[str, ...]) -> str:
    if value.lower() not in known:
        raise TracediffError(f"Unknown {flag} {value!r}. Choose from {', '.join(known)}.")
    return value.lower()


def _parse_numbers(flag: str, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    words = re.split(r"[,;\s]+", text.strip("[]() ,"))
    if not all(re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", word) for word in words):
        raise TracediffError(f"--{flag} takes numbers such as 123.675,116.28,103.53, but found {text!r}.")
    return tuple(map(float, words))


@dataclass(frozen=True)
class TableFlags:
    sort: Annotated[str, _table(metavar="KEY", help="blame, snr, cosine, mae or graph.")] = "blame"
    top: Annotated[int, _table(metavar="N", min=0, help="Rows to show; 0 shows all.")] = 10

    def __post_init__(self) -> None:
        choice("--sort", self.sort, SORTS)

    def print(self, report: "Report", layer: str | None = None) -> None:
        from tracediff.report.terminal import render

        told = (
            report.verdict.summary if report.verdict.status == "input" else ""
        )  # then a warning is the verdict
        print_warnings(warning for warning in report.warnings if warning.message not in told)
        print_result(render(report, table_width(), self.sort.lower(), self.top))
        if layer:
            from tracediff.report.layer_detail import render_layer

            say("")
            print_result(render_layer(report, layer, table_width()))


@dataclass(frozen=True)
class TextFileFlags:
    """The files that a saved report has enough for."""

    csv: Annotated[Path | None, _file(help="Every layer, for a spreadsheet.")] = None
    markdown: Annotated[Path | None, _file(help="A summary to paste into a ticket.")] = None

    def paths(self) -> list[Path | None]:
        return list(vars(self).values())

    def write(self, report: "Report") -> None:
        from tracediff.report.csv_json import to_csv, write_text
        from tracediff.report.markdown import to_markdown
        from tracediff.report.privacy import remove_folders

        report = remove_folders(report)
        if self.csv:
            write_text(self.csv, to_csv(report))
        if self.markdown:
            write_text(self.markdown, to_markdown(report))


@dataclass(frozen=True)
class FileFlags(TextFileFlags):
    json: Annotated[Path | None, _file(help="The whole report; `show` reads it again.")] = None
    html: Annotated[Path | None, _file(help="One page with plots, which works offline.")] = None
    bundle: Annotated[Path | None, _file(help="A zip of the reports and the culprit's layer.")] = None

    def write(self, report: "Report") -> None:
        from tracediff.report.csv_json import write_json, write_text
        from tracediff.report.privacy import remove_folders

        report = remove_folders(report, sys.argv[1:])
        super().write(report)
        if self.json:
            write_json(self.json, report.to_dict())
        if self.html:
            from tracediff.report.html import to_html

            write_text(self.html, to_html(report))
        if self.bundle:
            from tracediff.report.bundle.archive import write_bundle

            _list_bundle(self.bundle, write_bundle(self.bundle, report))

    @contextmanager
    def bundling_crash(self) -> Iterator[None]:
        """A toolchain's crash gives no report, but its bundle is what the vendor needs."""
        from tracediff.diagnosis.toolchain.cuts import ToolchainCrash

        try:
            yield
        except ToolchainCrash as crash:
            if self.bundle:
                from tracediff.report.bundle.archive import write_crash_bundle

                _list_bundle(self.bundle, write_crash_bundle(self.bundle, crash))
            raise


def _list_bundle(path: Path, bundle: "Bundle") -> None:
    """List what went in, since users may not be allowed to share their model."""
    from rich.filesize import decimal

    say("")
    say(f"{path} ({decimal(path.stat().st_size)}) holds:")
    for member in bundle.members:
        print_result(indent(f"{member.name}: {member.description}"))
    print_result(Text(printable(" ".join(bundle.notes))))


@dataclass(frozen=True)
class ExportFlags:
    export: Annotated[
        list[str] | None,
        _file(
            metavar="TOOLCHAIN=FILE",
            help="Settings for onnxruntime, nncf, tidl, vitis or keep, as JSON. Repeats.",
        ),
    ] = None

    def targets(self) -> list[tuple[str, Path]]:
        if not self.export:
            return []
        from tracediff.experiments.toolchains import TOOLCHAINS

        given = (_key_value("--export", text) for text in self.export)
        return [
            (choice("--export", name, tuple(TOOLCHAINS)), to_path("--export", file)) for name, file in given
        ]

    def paths(self) -> list[Path]:
        from tracediff.report.exports import find_prepared_copy

        return [own for _, path in self.targets() for own in (path, find_prepared_copy(path))]

    def write_repair(self, settings: "QuantizerSettings", float_model: Path, basis: str) -> None:
        from tracediff.report.exports import write_settings

        for toolchain, path in self.targets():
            print_warnings(write_settings(path, toolchain, settings, basis, float_model))

    def write_advice(self, report: "Report") -> None:
        from tracediff.report.exports import write_advice

        for toolchain, path in self.targets():
            print_warnings(write_advice(path, toolchain, report))
