"""How a model is run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tracediff.errors import TracediffError

OPT_LEVELS = ("none", "basic", "extended", "all")


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The defaults are those of a plain InferenceSession. `max_memory` is in bytes."""

    runtime: str = "onnxruntime"
    provider: str | None = None
    provider_options: Mapping[str, str] = field(default_factory=dict)
    opt_level: str = "all"
    custom_ops: Sequence[str] = ()
    max_memory: int | None = None

    def __post_init__(self) -> None:
        if self.opt_level not in OPT_LEVELS:
            raise TracediffError(
                f"Unknown --opt-level {self.opt_level!r}. Choose from {', '.join(OPT_LEVELS)}."
            )


def plain_options(options: RunOptions, opt_level: str = "all") -> RunOptions:
    """Options for onnxruntime's CPU provider, with only the user's operator libraries and memory limit."""
    return RunOptions(opt_level=opt_level, custom_ops=options.custom_ops, max_memory=options.max_memory)
