"""Groups of flags that several commands share."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from tracediff.base.errors import TracediffError
from tracediff.base.paths import to_path

if TYPE_CHECKING:
    from tracediff.backends.options import RunOptions
    from tracediff.data.inputs.images import Preprocessing
    from tracediff.data.inputs.samples import Inputs
    from tracediff.pairing.dumps.entries import DumpOptions

_input = functools.partial(Option, rich_help_panel="Inputs", show_default=False)
_run = functools.partial(Option, rich_help_panel="Running a model", show_default=False)
_dump = functools.partial(Option, rich_help_panel="Vendor dumps", show_default=False)


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass of flags as one parameter; typer sees the flags themselves."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [p for name in own for p in (members[name].values() if name in groups else [own[name]])]

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        # A shell leaves the ~ in --json=~/report.json as it is.
        flags |= {name: to_path(name, value) for name, value in flags.items() if isinstance(value, Path)}
        for name, group in groups.items():
            flags[name] = group(**{member: flags.pop(member) for member in members[name]})
        command(**flags)

    run.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in flat])  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in flat}
    return run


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
        )

    def with_preset(self, preset: str) -> "Preprocessing":
        return replace(self, preprocess=preset, mean=None, std=None, scale=None).preprocessing()

    def found(self) -> "Inputs | None":
        from tracediff.data.inputs.finding import find_inputs
        from tracediff.data.inputs.samples import random_inputs

        if self.inputs and self.random:
            raise TracediffError("Found both -i and --random. Give one of them.")
        if self.random:
            return random_inputs(self.random)
        return find_inputs(self.inputs, self.preprocessing()) if self.inputs else None

    def required(self) -> "Inputs":
        from tracediff.data.inputs.samples import NO_INPUTS

        if inputs := self.found():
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

    def options(self) -> "RunOptions":
        from tracediff.backends.options import RunOptions
        from tracediff.backends.table import RUNNERS
        from tracediff.base.resources import parse_size

        return RunOptions(
            runtime=choice("--runtime", self.runtime, tuple(RUNNERS)),
            provider=self.provider,
            provider_options=dict(
                key_value("--provider-option", text) for text in self.provider_option or ()
            ),
            opt_level=self.opt_level.lower(),
            custom_ops=self.custom_ops or (),
            max_memory=parse_size(self.max_memory) if self.max_memory else None,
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
        from tracediff.pairing.dumps.entries import DumpOptions

        kind = self.source_kind and self.source_kind.lower()
        return DumpOptions(kind, tuple(self.layer_info or ()), self.map, self.write_map)


def key_value(flag: str, text: str) -> tuple[str, str]:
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
