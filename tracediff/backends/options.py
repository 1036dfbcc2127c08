"""How a model is run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from tracediff.base.errors import TracediffError, check_type, to_list
from tracediff.base.resources import to_bytes

OPT_LEVELS = ("none", "basic", "extended", "all")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How to run a model; by default, as a plain InferenceSession. `max_memory` is in bytes, or text such as "2GB"."""

    runtime: str = "onnxruntime"
    provider: str | None = None
    provider_options: Mapping[str, str] = field(default_factory=dict)
    opt_level: str = "all"
    custom_ops: Sequence[str] = ()
    max_memory: int | None = None
    target: str = "cpu"  # or "npu", whose integer arithmetic is exact, and which has no other

    def __post_init__(self) -> None:
        for name, kind in (("runtime", str), ("opt_level", str), ("target", str), ("provider", str | None)):
            check_type(name, getattr(self, name), kind, "a name")
        check_type("provider_options", self.provider_options, Mapping, "a dict")
        libraries = to_list("custom_ops", self.custom_ops, str | os.PathLike, "paths")
        object.__setattr__(self, "custom_ops", tuple(map(os.path.expanduser, libraries)))
        object.__setattr__(self, "max_memory", to_bytes("max_memory", self.max_memory))
        if self.target not in ("cpu", "npu"):
            raise TracediffError(f"Unknown --target {self.target!r}. Choose from cpu, npu.")
        if self.opt_level not in OPT_LEVELS:
            raise TracediffError(
                f"Unknown --opt-level {self.opt_level!r}. Choose from {', '.join(OPT_LEVELS)}."
            )


def shorten_provider(name: str | None) -> str:
    """Write a provider's name in lower case and without "ExecutionProvider". The default is "cpu"."""
    return (name or "cpu").lower().removesuffix("executionprovider")


def plain_options(options: RunOptions, opt_level: str = "all") -> RunOptions:
    """Options for onnxruntime's CPU provider, with only the user's operator libraries, memory limit and target."""
    return replace(
        options, runtime=RunOptions.runtime, provider=None, provider_options={}, opt_level=opt_level
    )
