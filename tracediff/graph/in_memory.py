"""Give a ModelProto a file, which runtimes, hashes and traces all need."""

import atexit
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx
from google.protobuf.message import EncodeError

from tracediff.base.arguments import PathLike, to_path
from tracediff.base.errors import TracediffError
from tracediff.graph.model import external_tensors

ModelSource = PathLike | onnx.ModelProto

# For a model that a returned Trace leads to.
UNTIL_EXIT = ExitStack()
atexit.register(UNTIL_EXIT.close)


def to_model_path(name: str, given: object, lifetime: ExitStack) -> Path:
    """Make a path of the argument `name`. A ModelProto is saved in a file that is deleted with `lifetime`."""
    given = getattr(given, "model_proto", given)  # of what torch.onnx.export returns
    if not isinstance(given, onnx.ModelProto):
        return to_path(name, given, "a path or an onnx.ModelProto")
    if not given.graph.output:
        raise TracediffError(f"The ModelProto given as {name} has no outputs. Load or build it again.")
    if any(external_tensors(given.graph)):
        raise TracediffError(
            f"The ModelProto given as {name} keeps its weights in other files. Give the path of the model instead."
        )
    path = Path(lifetime.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)), f"{name}.onnx")
    try:
        if given.ByteSize() > onnx.checker.MAXIMUM_PROTOBUF:
            raise EncodeError
        path.write_bytes(given.SerializeToString())
    except EncodeError as error:
        raise TracediffError(
            f"The ModelProto given as {name} is over protobuf's limit of 2 GB. Save it with "
            "onnx.save(model, path, save_as_external_data=True), and give that path."
        ) from error
    return path
