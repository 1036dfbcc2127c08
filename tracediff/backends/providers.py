"""onnxruntime's execution providers: those built in, and plugins that come in packages of their own."""

import os
import platform
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tracediff.backends.options import RunOptions, shorten_provider
from tracediff.base.errors import TracediffError, import_extra

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # users' models are confidential

import onnxruntime

ort: Any = onnxruntime

CPU = "CPUExecutionProvider"

_SNAPDRAGON_8_GEN_2 = "43"
_DEVICE_ORDER = ("NPU", "GPU", "CPU")
# TensorRT finds a cached engine by the graph's names, so it would serve one with other weights or outputs.
_ENGINE_CACHE, _ENGINE_CACHE_VARIABLE = "trt_engine_cache_enable", "ORT_TENSORRT_ENGINE_CACHE_ENABLE"

_first_chips: dict[str, str] = {}  # the soc_model that each provider was given


def _choose_qnn_defaults(given: Mapping[str, str]) -> dict[str, str]:
    defaults = {} if "backend_path" in given else {"backend_type": "htp"}
    # Told of no chip, the emulator computes floats in float32, which no NPU does, and fails on some models.
    is_open = _is_x86() and given.keys().isdisjoint(["soc_model", "htp_arch"])
    return defaults | ({"soc_model": _SNAPDRAGON_8_GEN_2} if is_open else {})


@dataclass(frozen=True)
class _Plugin:
    module: str
    extra: str = ""  # tracediff's, which installs it
    choose_defaults: Callable[[Mapping[str, str]], dict[str, str]] = lambda given: {}


# Any other plugin is found by onnxruntime's convention: the provider NAME is in the module onnxruntime_ep_NAME.
_PLUGINS = {"qnn": _Plugin("onnxruntime_qnn", "qnn", _choose_qnn_defaults)}


def provider_name(options: RunOptions) -> str:
    """The provider's full name, from any letter case and with or without "ExecutionProvider"."""
    wanted = shorten_provider(options.provider)
    if name := _find_available(wanted) or _register_plugin(wanted):
        return name
    plugins = ", ".join(f"{name.upper()} with the extra {plugin.extra}" for name, plugin in _PLUGINS.items())
    raise TracediffError(
        f"Unknown provider {options.provider!r}. This onnxruntime has {', '.join(ort.get_available_providers())}. "
        f"Others come as plugins: {plugins}, and NAME with a package onnxruntime-ep-NAME."
    )


def provider_options(options: RunOptions) -> dict[str, str]:
    """The options that the provider is really given."""
    given, short = dict(options.provider_options), shorten_provider(options.provider)
    plugin = _PLUGINS.get(short)
    if short == "tensorrt" and (_ENGINE_CACHE in given or os.environ.get(_ENGINE_CACHE_VARIABLE, "0") != "0"):
        given[_ENGINE_CACHE] = "False"
    return (plugin.choose_defaults(given) if plugin else {}) | given


def list_unknown_options(options: RunOptions) -> list[str]:
    """List the keys that a plugin would ignore without a word: its library holds the name of each that it reads."""
    if not (options.provider_options and (module := find_plugin_module(options))):
        return []
    library = Path(import_module(module).get_library_path()).read_bytes()
    # A linker stores a name that ends another only once, as it does QNN's backend_path.
    keys = (key for key in options.provider_options if key != "backend_path")
    return [key for key in keys if not re.search(rb"(?<!_)%b\0" % re.escape(str(key).encode()), library)]


def attach_provider(settings: Any, options: RunOptions) -> list[tuple[str, dict[str, str]]] | None:
    """Give InferenceSession's `providers`. A plugin goes into the `settings` instead."""
    name, chosen = provider_name(options), provider_options(options)
    if (chip := chosen.get("soc_model")) and _first_chips.setdefault(name, str(chip)) != str(chip):
        raise TracediffError(
            f"It keeps soc_model {_first_chips[name]} until this process ends, so it cannot take {chip}. "
            "Run each chip in a process of its own."
        )
    if device := _find_plugin_device(name):
        settings.add_provider_for_devices([device], {key: str(value) for key, value in chosen.items()})
        return None
    return [(name, chosen)] if name == CPU else [(name, chosen), (CPU, {})]


def describe_provider(options: RunOptions) -> dict[str, Any]:
    """What a trace records of the provider."""
    name = provider_name(options)
    record: dict[str, Any] = {"provider": name, "provider_options": provider_options(options)}
    if device := _find_plugin_device(name):
        is_emulated = shorten_provider(name) == "qnn" and _is_x86()
        record["device"] = "emulator" if is_emulated else device.device.type.name
    if module := find_plugin_module(options):
        record["plugin_version"] = getattr(import_module(module), "__version__", None)
    return record


def find_plugin_module(options: RunOptions) -> str | None:
    """Name the plugin's module. None for a provider that is built in, or whose library is in no package."""
    module = _find_plugin(shorten_provider(options.provider)).module
    return module if _find_plugin_device(provider_name(options)) and find_spec(module) else None


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def _find_available(short: str) -> str | None:
    return next((name for name in ort.get_available_providers() if shorten_provider(name) == short), None)


def _find_plugin(short: str) -> _Plugin:
    return _PLUGINS.get(short) or _Plugin("onnxruntime_ep_" + re.sub(r"\W", "_", short))


def _register_plugin(short: str) -> str | None:
    """Load the plugin's library, and give its provider's name. None if no such plugin is known or installed."""
    plugin = _find_plugin(short)
    if not plugin.extra and find_spec(plugin.module) is None:
        return None
    package = plugin.module.replace("_", "-")
    module = import_extra(
        plugin.module, f"The provider {short.upper()} needs {package}", plugin.extra, package
    )
    try:
        name: str = module.get_ep_names()[0]
        if name not in ort.get_available_providers():
            ort.register_execution_provider_library(name, module.get_library_path())
    except Exception as error:  # onnxruntime's exceptions have no common base
        raise TracediffError(
            f"onnxruntime {ort.__version__} could not load the plugin {plugin.module}: {error}. "
            "Install versions of the two that belong together."
        ) from error
    if _find_plugin_device(name) is None:
        raise TracediffError(f"{name} found no device on this machine. Check its drivers.")
    return name


def _find_plugin_device(name: str) -> Any:
    """The plugin's most specialised device; None for a provider that is built in."""
    devices = [] if name == CPU else ort.get_ep_devices()
    own = (device for device in devices if device.ep_name == name and "library_path" in device.ep_metadata)
    return min(own, key=lambda device: _DEVICE_ORDER.index(device.device.type.name), default=None)
