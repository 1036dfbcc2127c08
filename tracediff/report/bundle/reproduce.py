"""Reproduce one layer's error. Needs only onnxruntime and numpy."""

import json
import os
from importlib import import_module
from pathlib import Path
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime as ort

HERE = Path(__file__).parent


def session(name: str, optimize: bool = True) -> Any:
    options = ort.SessionOptions()
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(str(HERE / name), options, ["CPUExecutionProvider"])


def provider_session(provider: str, options: dict[str, str], plugin: str | None) -> Any:
    settings, path = ort.SessionOptions(), str(HERE / "candidate.onnx")
    settings.log_severity_level = 3  # errors only
    if plugin is None:
        if provider not in ort.get_available_providers():
            raise ImportError("this onnxruntime was built without it")
        return ort.InferenceSession(path, settings, [(provider, options)])
    if not plugin.startswith("onnxruntime_"):
        raise ImportError(f"{plugin} is no plugin of onnxruntime")
    ort.register_execution_provider_library(provider, import_module(plugin).get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == provider]
    devices.sort(key=lambda device: ["NPU", "GPU", "CPU"].index(device.device.type.name))
    settings.add_provider_for_devices(devices[:1], options)
    return ort.InferenceSession(path, settings)


def read(name: str, like: Any) -> Any:
    """These TensorProto files end with their raw data, and the model declares its type and shape."""
    kind = like.type.removeprefix("tensor(").removesuffix(")")
    dtype = np.dtype("float32" if kind == "float" else kind)
    data = (HERE / "test_data_set_0" / name).read_bytes()
    start = len(data) - dtype.itemsize * int(np.prod(like.shape))
    return np.frombuffer(data[start:], dtype).reshape(like.shape)


def snr(expected: Any, result: Any) -> str:
    expected, result = expected.astype(np.float64), result.astype(np.float64)
    differs = (expected != result) & ~(np.isnan(expected) & np.isnan(result))
    error = np.sum((result[differs] - expected[differs]) ** 2)
    if error == 0 or not np.isfinite(error):
        return "identical" if error == 0 else "NaN or infinity"
    with np.errstate(divide="ignore"):
        return f"{10 * np.log10(np.sum(expected[np.isfinite(expected)] ** 2) / error):.1f} dB"


def main() -> None:
    layer = session("model.onnx")
    feed = {spec.name: read(f"input_{index}.pb", spec) for index, spec in enumerate(layer.get_inputs())}
    expected, observed = (read(name, layer.get_outputs()[0]) for name in ("output_0.pb", "observed_0.pb"))
    results = {"model.onnx, run here": layer.run(None, feed)[0], "observed by the sender": observed}
    if (HERE / "candidate.onnx").exists():
        results["candidate.onnx, run here"] = session("candidate.onnx").run(None, feed)[0]
        results["candidate.onnx, not fused"] = session("candidate.onnx", optimize=False).run(None, feed)[0]
    if (HERE / "provider.json").exists():
        device = json.loads((HERE / "provider.json").read_bytes())
        name = device["provider"].removesuffix("ExecutionProvider")
        try:
            results[f"candidate.onnx, on {name}"] = provider_session(**device).run(None, feed)[0]
        except ImportError as error:
            print(f"{name} is not installed ({error}), so only the CPU is run.")
    print(f"{'onnxruntime ' + ort.__version__:28}{'against expected':>18}{'against observed':>18}")
    for label, result in results.items():
        print(f"{label:28}{snr(expected, result):>18}{snr(observed, result):>18}")


if __name__ == "__main__":
    main()
