"""Save a model with its tensors as outputs, to run elsewhere."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from tracediff.errors import Notice, TracediffError
from tracediff.graph.model import Model, external_tensors, location
from tracediff.graph.shapes import inferred_types
from tracediff.graph.surgery import exposed
from tracediff.staging import staged


def save_exposed(model: Model, tensors: Sequence[str], target: Path) -> list[Notice]:
    if target.exists() and any(target.samefile(file) for file in [model.path, *model.weight_files]):
        raise TracediffError(
            f"{target} is part of the model itself, which is never changed. Choose another -o."
        )
    proto = exposed(model, tensors).proto
    types = inferred_types(model, {})
    for output in proto.graph.output:
        if (
            not output.HasField("type") and output.name in types
        ):  # other tools want them, where they are known
            output.type.CopyFrom(types[output.name])
    notices = []
    with staged(target) as partial:
        home = partial.parent
        # A runtime reads weights only from within the model's folder.
        moved = {file: file for file in model.weight_files if file.is_relative_to(home)}
        for number, file in enumerate(sorted(set(model.weight_files) - moved.keys())):
            moved[file] = home / f"{target.name}.{number}.data"
            with staged(moved[file]) as copy:
                shutil.copyfile(file, copy)
            message = (
                f"Copied the weights to {moved[file].name}. To share them instead, write beside the model."
            )
            notices.append(Notice("weights-copied", message))
        for entry in map(location, external_tensors(proto.graph)):
            entry.value = moved[model.weights_folder / entry.value].relative_to(home).as_posix()
        partial.write_bytes(proto.SerializeToString())
    return notices
