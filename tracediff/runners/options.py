"""How a model is run."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tracediff.errors import TracediffError

RUNTIMES = ("onnxruntime", "openvino")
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
        for flag, value, known in (
            ("runtime", self.runtime, RUNTIMES),
            ("opt-level", self.opt_level, OPT_LEVELS),
        ):
            if value not in known:
                raise TracediffError(f"Unknown --{flag} {value!r}. Choose from {', '.join(known)}.")


def describe_cpu() -> dict[str, object]:
    """Integer kernels differ between instruction sets, so a trace records them."""
    from numpy._core._multiarray_umath import __cpu_features__ as features  # type: ignore[import-not-found,unused-ignore]

    wanted = ("AVX2", "AVX512F", "AVX512VNNI", "ASIMDDP")
    return {"machine": platform.machine(), "features": [name for name in wanted if features.get(name)]}


def is_ir(path: Path) -> bool:
    """Whether a model file is OpenVINO's XML rather than ONNX."""
    if path.suffix.lower() == ".xml" or not path.is_file():
        return path.suffix.lower() == ".xml"
    with path.open("rb") as file:
        return file.read(5) == b"<?xml"
