"""Integer saturation: x86 without VNNI adds pairs of uint8 x int8 products in 16 bits, which can overflow."""

import platform
from collections.abc import Mapping
from functools import cache
from typing import Any

from tracediff.backends.session import probe_saturation

SEVEN_BIT_REACH = 64  # the widest codes at which two such products still fit

_FEATURES = ("AVX2", "AVX512F", "AVX512VNNI", "ASIMDDP")


@cache
def describe_cpu() -> dict[str, Any]:
    """Describe the CPU for a trace, since integer kernels differ between instruction sets."""
    from numpy._core._multiarray_umath import __cpu_features__ as known  # type: ignore[import-not-found,unused-ignore]

    features = [name for name in _FEATURES if known.get(name)]
    if "AVX2" in features and "AVX512VNNI" not in features and not probe_saturation():
        features.append("AVXVNNI")  # numpy does not know this one
    return {"machine": platform.machine(), "features": features}


def can_saturate(runtime: Mapping[str, Any], is_left_to_cpu: bool = False) -> bool:
    """Whether a trace with this `runtime` record, or the nodes that its provider left, ran on such a CPU."""
    features = (runtime.get("cpu") or {}).get("features", ())
    has_vnni = any(str(name).endswith("VNNI") for name in features)
    is_on_cpu = is_left_to_cpu or str(runtime.get("provider")).startswith("CPU")
    return is_on_cpu and "AVX2" in features and not has_vnni and runtime.get("target") != "npu"
