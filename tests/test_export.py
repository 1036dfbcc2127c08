"""Exported settings merge into the user's own, and onnxruntime's quantizers accept the result."""

import json

import numpy as np
from onnxruntime.quantization import QuantFormat
from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig
from repairing import Case

from tracediff.export import load_settings


def test_the_advised_range_is_exported_and_works_in_qoperator(cli, tmp_path):
    case, path = Case(tmp_path, cli), tmp_path / "settings.json"
    model = case.quantized(ranges={"a": (0, 1)}, quant_format=QuantFormat.QOperator)
    cli("compare", case.float, model, "-i", tmp_path / "inputs", "--export", f"onnxruntime={path}")
    yours = {"TensorQuantOverrides": {"a": [{"rmin": np.float32(0), "rmax": np.float32(1)}]}}
    settings = load_settings(path, quant_format=QuantFormat.QOperator, extra_options=yours)
    assert settings["extra_options"]["TensorQuantOverrides"]["a"][0]["rmax"] > 3
    assert case.snr(case.quantized("again.onnx", **settings)) > case.snr(model) + 15


def test_a_block_size_reaches_the_algorithms_own_settings(tmp_path):
    (path := tmp_path / "settings.json").write_text(json.dumps({"nodes_to_exclude": [], "block_size": 16}))
    yours = DefaultWeightOnlyQuantConfig(block_size=128)
    assert (load_settings(path, algo_config=yours)["algo_config"].block_size, yours.block_size) == (16, 128)
