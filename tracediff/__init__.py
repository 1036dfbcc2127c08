"""Find the layer where a quantized or compiled ONNX model loses accuracy, and why.

Only the names in `__all__` are public. They load on first use, so that `tracediff --help` stays quick.
"""

from tracediff.version import __version__

# Until the program has started, Ctrl-C gives a traceback, so not even typing is imported.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from tracediff.api import compare, dump, fix, open_trace
    from tracediff.backends.options import RunOptions
    from tracediff.base.errors import TracediffError
    from tracediff.data.inputs.images import Preprocessing
    from tracediff.data.traces.trace import Trace
    from tracediff.diagnosis.result import Report

__all__ = [
    "Preprocessing",
    "Report",
    "RunOptions",
    "Trace",
    "TracediffError",
    "__version__",
    "compare",
    "dump",
    "fix",
    "open_trace",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'tracediff' has no attribute {name!r}")
    from importlib import import_module

    module = "tracediff.base.errors" if name == "TracediffError" else "tracediff.api"
    return getattr(import_module(module), name)
