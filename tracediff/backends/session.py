"""An onnxruntime session that takes and returns plain numpy arrays, and what one tells of a model or of this CPU."""

import os
import platform
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.parser
from onnx import TensorProto, helper

from tracediff.backends.options import RunOptions
from tracediff.backends.providers import CPU, attach_provider, ort, provider_name
from tracediff.base.arrays import Tensors
from tracediff.base.errors import TracediffError
from tracediff.base.paths import PathLike
from tracediff.base.progress import STDERR, STDOUT, silence
from tracediff.graph.emulation import fix_noise, is_random, prevent_saturation, round_results, uses_float16
from tracediff.graph.model import Model
from tracediff.graph.ops import CONTRIB, DEQUANTIZE, FULL_OPSET, QUANTIZE
from tracediff.graph.rewrite import rebuild_model
from tracediff.graph.shapes import infer_types, is_complete

Run = Callable[[Tensors], Tensors]

VERSION: str = ort.__version__
_LEVELS = {"none": "DISABLE_ALL", "basic": "ENABLE_BASIC", "extended": "ENABLE_EXTENDED", "all": "ENABLE_ALL"}

WARNINGS, ERRORS = 2, 3  # levels of the log
_FATAL_ONLY = 4  # errors reach the user as exceptions

SEVEN_BIT_REACH = 64  # the widest codes at which two such products still fit

_FEATURES = ("AVX2", "AVX512F", "AVX512VNNI", "ASIMDDP")


class PlacedNode(NamedTuple):
    name: str
    op: str
    provider: str


def needs_rounding(model: Model, options: RunOptions) -> bool:
    """Whether this provider would hide a float16 model's precision."""
    return provider_name(options) == CPU and uses_float16(model)


class Session:
    def __init__(
        self, model: Model, options: RunOptions, is_plain: bool = False, disabled: Collection[str] = ()
    ) -> None:
        """Load the model with its noise fixed. Unless the session `is_plain`, compute float16 as its hardware would.

        `disabled` names graph optimizations to leave out.
        """
        self._path = model.path
        if is_random(model):
            model = fix_noise(model)
        if needs_rounding(model, options) and not is_plain:
            model = round_results(model)
        self._outputs = {value.name: value.name for value in model.proto.graph.output}
        try:
            self._session = create_session(model, options, disabled=disabled)
        except TracediffError as error:
            if is_plain or "ShapeInferenceError" not in str(error):
                raise
            # Optimizing a rewritten model can reveal a shape that the checks refuse, though the kernels take it.
            options = replace(options, opt_level="none")
            self._session = create_session(model, options, disabled=disabled)
        self._inputs = {value.name: value.name for value in self._session.get_inputs()}
        self._narrow = {
            value.name: kind
            for value in [*self._session.get_inputs(), *self._session.get_outputs()]
            if (kind := _narrow_type(value.type))
        }
        if self._narrow:
            self._session = create_session(self._widened(model), options, disabled=disabled)

    def run(self, feed: Mapping[str, Any]) -> Tensors:
        """Run the model. Extra entries in `feed` are ignored."""
        names = list(self._outputs)
        given = {
            actual: feed[name].astype(np.float32) if name in self._narrow else feed[name]
            for name, actual in self._inputs.items()
        }
        try:
            values = self._session.run([self._outputs[name] for name in names], given)
        except Exception as error:  # onnxruntime's exceptions have no common base
            problem = f"onnxruntime could not run {self._path} on these inputs"
            raise TracediffError(f"{problem}: {_brief(error)}") from error
        results = dict(zip(names, values, strict=True))
        # For an input that is also an output, onnxruntime 1.23 returns a view that outlives its memory.
        results |= {name: given[name] for name in names if name in given}
        for name in self._narrow.keys() & results.keys():
            if "INT" in TensorProto.DataType.Name(self._narrow[name]):
                results[name] = results[name].astype(np.int8)
        return results

    def is_converted(self, output: str) -> bool:
        """Whether `run` gives this output in another type than the model's."""
        return output in self._narrow

    def list_placed(self) -> list[PlacedNode] | None:
        """Where each node runs, for a provider other than the CPU. None if this onnxruntime does not tell."""
        if not hasattr(self._session, "get_provider_graph_assignment_info"):
            return None
        parts = self._session.get_provider_graph_assignment_info()
        return [
            PlacedNode(node.name, node.op_type, part.ep_name) for part in parts for node in part.get_nodes()
        ]

    def _widened(self, model: Model) -> Model:
        """Make bfloat16, float8 and 4-bit inputs and outputs float32, since `run` cannot pass them."""
        before, after, weights = [], [], list[TensorProto]()

        def convert(source: str, result: str, kind: int, to: int) -> onnx.NodeProto:
            if kind not in (TensorProto.INT4, TensorProto.UINT4) or model.opset >= FULL_OPSET:
                return helper.make_node("Cast", [source], [result], to=to)
            # Only onnxruntime's own Q/DQ know these types yet, and Cast does not.
            scale, zero = f"{result}::tracediff_scale", f"{result}::tracediff_zero"
            weights.append(helper.make_tensor(scale, TensorProto.FLOAT, [], [1]))
            weights.append(helper.make_tensor(zero, kind, [], [0]))
            op = QUANTIZE if to == kind else DEQUANTIZE
            return helper.make_node(op, [source, scale, zero], [result], domain=CONTRIB)

        for name, kind in self._narrow.items():
            if name in self._inputs:
                self._inputs[name] = f"{name}::tracediff_fed"
                before.append(convert(self._inputs[name], name, kind, kind))
            if name in self._outputs:
                self._outputs[name] = f"{name}::tracediff_fetched"
                after.append(convert(name, self._outputs[name], kind, TensorProto.FLOAT))
        fed = {self._inputs[name]: np.dtype(np.float32) for name in self._narrow if name in self._inputs}
        return rebuild_model(
            model, [*before, *model.proto.graph.node, *after], self._outputs.values(), fed, weights
        )


def create_session(
    model: Model,
    options: RunOptions,
    save_to: Path | None = None,
    disabled: Collection[str] = (),
    log_level: int = _FATAL_ONLY,
) -> Any:
    settings = ort.SessionOptions()
    settings.log_severity_level = log_level
    level = f"ORT_{_LEVELS[options.opt_level]}"
    settings.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    # Idle threads would otherwise spin, and take the cores from numpy and from the other sessions.
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    settings.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", _encode_path(model.weights_folder)
    )
    if options.target == "npu" and probe_saturation():
        model = prevent_saturation(model)
    if save_to:
        settings.optimized_model_filepath = _encode_path(save_to)
        settings.add_session_config_entry("session.disable_prepacking", "1")
    provider = provider_name(options)
    if provider == CPU and not options.provider_options:
        _share_arena(settings)
    if provider != CPU:
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    try:
        for library in options.custom_ops:
            settings.register_custom_ops_library(_encode_path(library))
        with nullcontext() if provider == CPU else silence(STDOUT):  # compilers print into the report
            session = ort.InferenceSession(
                model.proto.SerializeToString(),
                settings,
                attach_provider(settings, options),
                enable_fallback=0,
                disabled_optimizers=set(disabled),
            )
    except Exception as error:
        who = f"onnxruntime {VERSION}" + ("" if provider == CPU else f" with {provider}")
        raise TracediffError(f"{who} could not load {model.path}: {_brief(error)}") from error
    if provider not in session.get_providers():
        raise TracediffError(f"{provider} did not start. Check its libraries and --provider-option values.")
    session._model_bytes = None  # kept only for a fallback that is switched off
    return session


def parse_probe(graph: str) -> Model:
    """Make a tiny model, from a graph in ONNX's text syntax, with which to ask the runtime something."""
    return Model(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 13]> {graph}'), Path(), Path())


@cache
def probe_saturation() -> bool:
    """Whether this CPU's integer kernels saturate."""
    model = parse_probe("g (uint8[8,8] x, int8[8,8] w) => (int32[8,8] y) { y = MatMulInteger(x, w) }")
    feed = {"x": np.full((8, 8), 255, np.uint8), "w": np.full((8, 8), 127, np.int8)}
    return bool(Session(model, RunOptions()).run(feed)["y"].min() < 8 * 255 * 127)


def _share_arena(settings: Any) -> None:
    """Use one pool of memory. With a pool each, sessions would keep their peaks, and pay again for fresh pages."""
    _register_arena()
    settings.add_session_config_entry("session.use_env_allocators", "1")
    settings.enable_mem_pattern = False  # which reserves one block for a whole run


@contextmanager
def releasing_arena() -> Iterator[None]:
    """Hand the pool's free memory back after the block. onnxruntime does that only at the end of a run."""
    try:
        yield
    finally:
        model = parse_probe("g () => (float y) { y = Constant<value_float = 0.0>() }")
        _share_arena(settings := ort.SessionOptions())
        settings.intra_op_num_threads, run = 1, ort.RunOptions()
        run.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        ort.InferenceSession(model.proto.SerializeToString(), settings, [CPU]).run(None, {}, run)


@cache
def _register_arena() -> None:
    place = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
    with suppress(RuntimeError):  # the caller has registered one, which serves as well
        ort.create_and_register_allocator(place, ort.OrtArenaCfg({}))


def read_log(model: Model, options: RunOptions, level: int) -> list[str]:
    """Read what is logged as the model loads. A provider that fails, or ignores an option, may say so nowhere else."""
    with silence(STDERR) as lines, suppress(TracediffError):
        create_session(model, options, log_level=level)
    matches = (re.search(r"\[[WE]:onnxruntime[^]]*\] ([^\x1b]*)", line) for line in lines)
    return [match[1].removesuffix(".") for match in matches if match]


def optimize_model(model: Model, options: RunOptions, scratch: Path) -> Model:
    """The graph that onnxruntime makes of `model`."""
    create_session(model, options, scratch / "optimized.onnx")
    return replace(model, proto=onnx.load_model_from_string((scratch / "optimized.onnx").read_bytes()))


def infer_all_types(model: Model) -> dict[str, onnx.TypeProto]:
    """Infer each tensor's type. ONNX stops at a contrib operator such as QLinearAdd, so onnxruntime goes on."""
    types = infer_types(model, {})
    computed = (name for node in model.topology.nodes for name in node.outputs if name)
    if unknown := [name for name in computed if name not in types or not is_complete(types[name])]:
        with suppress(TracediffError):  # a vendor's operator may not load
            types |= _ask_runtime(model, unknown)
    return types


def _ask_runtime(model: Model, names: list[str]) -> dict[str, onnx.TypeProto]:
    """Take what a session declares. Where that has no rank, as behind a computed Reshape, run it on zeros."""
    # A session declares a scalar and a tensor of unknown rank alike. The length of their Shape tells them apart.
    shapes = {name: f"{name}::tracediff_shape" for name in names}
    nodes = [helper.make_node("Shape", [name], [shape]) for name, shape in shapes.items()]
    probe = rebuild_model(model, [*model.proto.graph.node, *nodes], [*names, *shapes.values()])
    session = create_session(probe, RunOptions(opt_level="none"))
    outputs = {output.name: output for output in session.get_outputs()}
    sizes = {n: outputs[n].shape for n in names if outputs[shapes[n]].shape == [len(outputs[n].shape)]}
    if unranked := [name for name in names if name not in sizes]:
        # Zeros may not suit the model, and onnxruntime's errors have no common base.
        with suppress(Exception):
            feed = {s.name: np.zeros([size or 1 for size in s.shape or ()], s.dtype) for s in probe.inputs}
            measured = session.run([shapes[name] for name in unranked], feed)
            sizes |= {name: [None] * len(shape) for name, shape in zip(unranked, measured, strict=True)}
    kinds = {name: TensorProto.DataType.Value(_name_type(outputs[name].type)) for name in names}
    return {name: helper.make_tensor_type_proto(kind, sizes.get(name)) for name, kind in kinds.items()}


def _encode_path(path: PathLike) -> str | bytes:
    """Give a path as text, which onnxruntime needs on Windows; or as bytes, if a POSIX name is not UTF-8."""
    try:
        return os.fspath(path).encode().decode()
    except UnicodeEncodeError:
        return os.fsencode(path)


def _name_type(description: str) -> str:
    return description.removeprefix("tensor(").removesuffix(")").upper()


def _narrow_type(description: str) -> int | None:
    name = _name_type(description)
    is_narrow = name.startswith(("BFLOAT", "FLOAT8", "FLOAT4")) or name in ("INT4", "UINT4", "INT2", "UINT2")
    return TensorProto.DataType.Value(name) if is_narrow else None


def _brief(error: Exception) -> str:
    """Give the message without the codes that onnxruntime puts first, and again for each error that it wraps."""
    return " ".join(str(error).rpartition("[ONNXRuntimeError]")[2].split(" : ", 3)[-1].split())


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
