"""Run ONNX's own operator tests through `dump` and `compare`.

Wherever plain onnxruntime gives a test's expected outputs, the trace must hold what onnxruntime gave, and
`compare` must find no difference between that trace and the model.
Usage: python -m scripts.benchmarks.onnx_node_tests [PART_OF_A_NAME]
"""

import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase
from onnx.reference import ReferenceEvaluator

import tracediff
from tracediff.backends.session import ort
from tracediff.base.metrics import SNR_LIMIT_DB

SAME, UNSUPPORTED = "same in the trace", "not passed by plain onnxruntime"
NO_NUMBERS = "same in the trace, but with no numbers to compare"


def all_cases() -> list[TestCase]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the cases overflow on purpose
        return sorted(collect_testcases(None), key=lambda case: case.name)


def outcome(case: TestCase, folder: Path, file_format: str = "npy") -> str:
    """SAME, NO_NUMBERS, UNSUPPORTED, or what went wrong."""
    model = case.model
    # A new onnx stamps models with an IR version that the runtime may not know yet.
    model.ir_version = min(model.ir_version, 13)
    onnx.save(model, folder / "model.onnx")
    inputs, expected = ([_plain(value) for value in values] for values in case.data_sets[0])
    feed = {value.name: given for value, given in zip(model.graph.input, inputs, strict=False)}
    try:
        results = ort.InferenceSession(folder / "model.onnx").run(None, feed)
    except Exception:
        return UNSUPPORTED
    if not all(_agree(*pair, case.rtol, case.atol) for pair in zip(results, expected, strict=True)):
        return UNSUPPORTED
    try:
        trace = tracediff.dump(
            folder / "model.onnx", [feed], folder / "trace", format=file_format, force=True
        )
        # A trace rounds every float16 result, as ONNX's evaluator does and onnxruntime's CPU does not.
        if not _holds(trace, case, results) and not (
            trace.info.rounds_float16 and _holds(trace, case, ReferenceEvaluator(model).run(None, feed))
        ):
            return "the trace holds other outputs"
        report = tracediff.compare(trace, folder / "model.onnx")
        if report.verdict.culprits or (report.layers.snr_db < SNR_LIMIT_DB).any():
            return f"compare finds a difference: {report.verdict.status}"
    except Exception as error:
        return NO_NUMBERS if "No paired tensor holds numbers" in str(error) else f"{error!r}"
    return SAME


def _holds(trace: tracediff.Trace, case: TestCase, results: list[Any]) -> bool:
    return all(
        (result is None and output.name in trace.info.untraced)
        or _agree(trace.read(output.name), result, case.rtol, case.atol)
        for output, result in zip(case.model.graph.output, results, strict=True)
    )


def _plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _agree(actual: Any, expected: Any, rtol: float, atol: float) -> bool:
    if actual is None or expected is None:
        return actual is expected
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(
            _agree(*pair, rtol, atol) for pair in zip(actual, expected, strict=True)
        )
    actual, expected = np.asarray(actual), np.asarray(expected)
    if expected.dtype.kind in "OU":
        return actual.tolist() == expected.tolist()
    is_alike = (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    return is_alike and np.allclose(actual, expected, rtol, atol, equal_nan=True)


def main() -> None:
    ort.set_default_logger_severity(4)
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        for case in all_cases():
            if "".join(sys.argv[1:]) in case.name:
                result = outcome(case, Path(scratch))
                if result not in (SAME, NO_NUMBERS, UNSUPPORTED):
                    print(f"{case.name}: {result}", flush=True)
                    result = "FAILED"
                counts[result] += 1
    for result, count in counts.items():
        print(f"{count:5} {result}")
    sys.exit(1 if counts["FAILED"] else 0)


if __name__ == "__main__":
    main()
