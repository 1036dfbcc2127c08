"""One pool of memory for all of onnxruntime's sessions.

With a pool each, every session would keep its own peak, and pay again for touching fresh pages.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from onnx import TensorProto, helper

from tracediff.backends.providers import CPU, ort


def share_arena(settings: Any) -> None:
    _register()
    settings.add_session_config_entry("session.use_env_allocators", "1")
    settings.enable_mem_pattern = False  # which reserves one block for a whole run


@contextmanager
def releasing_arena() -> Iterator[None]:
    """Hand the pool's free memory back after the block. onnxruntime does that only at the end of a run."""
    try:
        yield
    finally:
        result = helper.make_tensor_value_info("y", TensorProto.FLOAT, [])
        graph = helper.make_graph(
            [helper.make_node("Constant", [], ["y"], value_float=0.0)], "g", [], [result]
        )
        model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
        share_arena(settings := ort.SessionOptions())
        settings.intra_op_num_threads, run = 1, ort.RunOptions()
        run.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        ort.InferenceSession(model.SerializeToString(), settings, [CPU]).run(None, {}, run)


@cache
def _register() -> None:
    place = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    try:
        ort.create_and_register_allocator(place, ort.OrtArenaCfg({}))
    except RuntimeError:  # the caller has registered one, which serves as well
        return
