"""The flags that say what to run. `app.py` hands each group of them to a command as one parameter."""

import os
import re
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tracediff.base.errors import TracediffError

if TYPE_CHECKING:
    from tracediff.backends.options import RunOptions
    from tracediff.backends.toolchain.builder import ToolchainOptions
    from tracediff.data.inputs.images import Preprocessing
    from tracediff.data.inputs.samples import Inputs
    from tracediff.judging.user_metric import UserMetric
    from tracediff.pairing.dumps.dump import DumpOptions

_input = partial(Option, rich_help_panel="Inputs", show_default=False)
_run = partial(Option, rich_help_panel="Running a model", show_default=False)
_toolchain = partial(Option, rich_help_panel="Your toolchain", show_default=False)
_dump = partial(Option, rich_help_panel="Vendor dumps", show_default=False)
_metric = partial(Option, rich_help_panel="Your metric", show_default=False)

Include = Annotated[list[str] | None, Option(metavar="GLOB", help="Only these tensors. Repeats.")]
Exclude = Annotated[list[str] | None, Option(metavar="GLOB", help="Not these tensors. Repeats.")]
JudgeFlag = Annotated[
    list[str] | None,
    Option(
        metavar="GLOB[=KIND]",
        help="The outputs that count: classes, mask, detections, heatmap, landmarks, embedding, sound, values or "
        "state. Repeats.",
    ),
]
StateFlag = Annotated[
    list[str] | None,
    Option(
        metavar="OUT=IN",
        help="The output that feeds an input at the next step, or none. Repeats.",
        rich_help_panel="Inputs",
    ),
]
GenerateFlag = Annotated[
    int | None,
    Option(
        metavar="N",
        min=1,
        help="Judge N tokens of greedy decoding after each prompt.",
        rich_help_panel="Inputs",
    ),
]
TargetFlag = Annotated[
    str,
    Option(
        metavar="cpu|npu",
        help="npu: exact integer arithmetic, and only integer remedies.",
        rich_help_panel="Running a model",
    ),
]
EncodingsFlag = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="AIMET's encodings, the QDQ model that a dump was made from, or none. Default: the file beside the model.",
    ),
]


@dataclass(frozen=True)
class InputFlags:
    inputs: Annotated[
        list[str] | None,
        _input(
            "--input", "-i", metavar="PATH", help="A sample, a folder or list of them, or NAME=PATH. Repeats."
        ),
    ] = None
    random: Annotated[int | None, _input(metavar="N", min=1, help="Use N seeded random samples.")] = None
    preset: Annotated[
        str | None,
        _input(
            "--preprocess",
            metavar="NAME",
            help="For images: imagenet, tensorflow, kneron, yolo, caffe or raw.",
        ),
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

        given = {field.name: getattr(self, field.name) for field in fields(Preprocessing)}
        for flag in ("mean", "std", "scale"):
            given[flag] = _parse_numbers(flag, given[flag])
        return Preprocessing(**given)

    def with_preset(self, preset: str) -> "Preprocessing":
        return replace(self, preset=preset, mean=None, std=None, scale=None).preprocessing()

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
                split_key_value("--provider-option", text) for text in self.provider_option or ()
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
class SearchFlags:
    target_snr: Annotated[
        float | None, Option(metavar="DB", help="Stop at this SNR; exit with status 1 if it is missed.")
    ] = None
    max_float: Annotated[
        float | None,
        Option(
            metavar="PERCENT",
            help="The share of layers that may get more bits (default 10). 0: integers only.",
        ),
    ] = None
    max_latency: Annotated[
        float | None, Option(metavar="R", help="The most latency, as a multiple of the candidate's.")
    ] = None
    max_size: Annotated[float | None, Option(metavar="R", help="The most size, likewise.")] = None
    plan: Annotated[
        Path | None, Option(metavar="REPORT.json", help="Apply a remedy from this report, with no search.")
    ] = None
    remedy: Annotated[int | None, Option(metavar="N", help="Its number. Default: the advised one.")] = None
    time_limit: Annotated[
        float | None, Option(metavar="SECONDS", help="Stop the search, and keep the best model so far.")
    ] = None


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


def split_key_value(flag: str, text: str) -> tuple[str, str]:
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
