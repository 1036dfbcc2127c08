"""Read an export for onnxruntime as arguments for its quantizer. docs/fix.md has the recipe."""

import copy
import json
from typing import Any

import numpy as np

from tracediff.base.errors import TracediffError, explain_system_errors
from tracediff.base.paths import PathLike, to_path

_OPTIONS, _OVERRIDES = "extra_options", "TensorQuantOverrides"
_ENUMS = {"quant_type": "QuantType", "weight_type": "QuantType", "quant_format": "QuantFormat"}
_LISTS = ("nodes_to_exclude", "node_block_list")


def load_settings(path: PathLike, **yours: Any) -> dict[str, Any]:
    """Merge the settings in `path` into your own keyword arguments. Lists and `extra_options` keep your entries."""
    with explain_system_errors():
        text = to_path("path", path).read_bytes()
    try:
        exported = json.loads(text, parse_float=np.float32, object_hook=_restore_type)
    except ValueError:
        exported = None
    if not isinstance(exported, dict) or not exported.keys() & _LISTS:
        raise TracediffError(
            f"{path} holds no settings for onnxruntime. Write them with --export onnxruntime=FILE."
        )
    merged = yours | {key: value for key, value in exported.items() if key != "note"}
    merged |= _join_lists(yours, exported)
    if config := yours.get("algo_config"):  # the quantizer then ignores its own arguments of these names
        merged["algo_config"] = config = copy.copy(config)
        vars(config).update({key: exported[key] for key in exported.keys() & vars(config)})
    if _OPTIONS in exported:
        options = yours.get(_OPTIONS) or {}
        overrides = dict(options.get(_OVERRIDES) or {})
        for name, (entry,) in exported[_OPTIONS][_OVERRIDES].items():
            own = overrides.get(name, [{}])[0]
            # A scale of your own would win over the new range.
            overrides[name] = [{k: v for k, v in own.items() if k not in ("scale", "zero_point")} | entry]
        lists = _join_lists(options, exported[_OPTIONS])
        merged[_OPTIONS] = options | exported[_OPTIONS] | lists | {_OVERRIDES: overrides}
    return merged


def _join_lists(yours: dict[str, Any], exported: dict[str, Any]) -> dict[str, list[str]]:
    lists = {key: value for key, value in exported.items() if isinstance(value, list)}
    return {key: list(dict.fromkeys([*(yours.get(key) or ()), *value])) for key, value in lists.items()}


def _restore_type(entry: dict[str, Any]) -> dict[str, Any]:
    if not (keys := [key for key in _ENUMS if isinstance(entry.get(key), str)]):
        return entry
    from onnxruntime import quantization

    return entry | {key: getattr(quantization, _ENUMS[key])[entry[key]] for key in keys}
