"""Make a dump of a module's hooked values. Only one sample's are held; any other is computed again when read."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tracediff.base.arrays import Array
from tracediff.base.errors import TracediffError, collect_warnings, first_few, warn
from tracediff.base.progress import track
from tracediff.data.inputs.images import Preprocessing
from tracediff.data.inputs.samples import Inputs
from tracediff.graph.model import Model
from tracediff.pairing.dumps.dump import DumpFolder
from tracediff.pairing.eager.calls import find_calls
from tracediff.pairing.eager.hooks import Run, run_module
from tracediff.pairing.eager.recording import Readout, Recording
from tracediff.pairing.values.entries import Entry, TensorFile


@dataclass(frozen=True)
class _HookedValue(TensorFile):
    run: Callable[[], Run] = field(default=Run, compare=False)

    @property
    def is_raw(self) -> bool:
        return False

    def read(self, dtypes: Sequence[str]) -> list[Array]:
        if self.member not in (values := self.run().values):
            raise TracediffError(
                f"{self.path} does not repeat itself: a second run on one sample never gave {self.member}. "
                "Reset its state at the start of forward, or hold that state in buffers."
            )
        return [values[self.member]]


def record_module(
    module: Any, export: Model, given: Any, preprocessing: Preprocessing | None
) -> tuple[Recording, Inputs]:
    """Run the module on the `given` samples, and return them as the export's inputs too."""
    module = getattr(module, "_orig_mod", module)  # what torch.compile wraps
    path = Path(type(module).__name__)

    def run_sample(sample: int, as_given: bool = False) -> Run:
        arguments = call(sample)
        try:
            return run_module(module, arguments, as_given)
        except Exception as error:
            raise TracediffError(
                f"The module {path} fails on sample {inputs.labels[sample]} ({type(error).__name__}: {error}). "
                "Give each sample as a tuple of its arguments, as torch.onnx.export took them, and with no label."
            ) from error

    with collect_warnings() as warnings:
        inputs, call = find_calls(module, export.inputs, given, preprocessing)
        run = lru_cache(1)(run_sample)
        if any(part.training for part in module.modules()):
            _warn_if_training_matters(path, run(0), partial(run_sample, 0, as_given=True))
        firsts, readouts = _survey(map(run, track(range(len(inputs)), "Running the module")))
        first = run(0)
        outputs = _name_outputs(export, first, firsts)
        _warn_of_untested(readouts, export)
    given_names = {firsts.get(name) for name in first.inputs} - set(outputs.values())
    names = [name for name in dict.fromkeys(firsts.values()) if name not in given_names]
    samples = {
        f"{sample}": {("", n): Entry(n, _HookedValue(path, n, run=partial(run, sample))) for n in names}
        for sample in range(len(inputs))
    }
    recording = Recording(
        "pytorch",
        DumpFolder(path),
        samples,
        {},
        is_ordered=True,
        warnings=tuple(warnings),
        version=str(torch.__version__),
        modules=[name for name, _ in module.named_modules()],
        owners={name: first.owners[name] for name in names},
        outputs=outputs,
        readouts=readouts,
    )
    return recording, inputs


def _survey(runs: Iterable[Run]) -> tuple[dict[str, str], dict[Readout, Sequence[str]]]:
    """For each name that every run has, find the first that always has the same values. Also gather the readouts."""
    histories: dict[str, tuple[int, ...]] | None = None
    readouts = defaultdict[Readout, dict[str, None]](dict)
    for run in runs:
        known = dict.fromkeys(run.values, ()) if histories is None else histories
        histories = {n: (*past, id(run.values[n])) for n, past in known.items() if n in run.values}
        for readout, value in run.readouts:
            readouts[readout][value] = None
    first_with: dict[tuple[int, ...], str] = {}
    firsts = {name: first_with.setdefault(history, name) for name, history in (histories or {}).items()}
    return firsts, {readout: list(values) for readout, values in readouts.items()}


def _name_outputs(export: Model, run: Run, firsts: dict[str, str]) -> dict[str, str]:
    """Find each output's result. Exporters keep their order; where the count differs, only a dict's keys are sure."""
    outputs, results = export.topology.outputs, run.outputs
    if not results:
        raise TracediffError("The module returns no tensor. Return tensors, or tuples or dicts of them.")
    named = {name: results[f":{name}"] for name in outputs if f":{name}" in results}
    if len(named) < len(outputs) == len(results):
        named = dict(zip(outputs, results.values(), strict=True))
    return {name: firsts[entry] for name, entry in named.items() if entry in firsts}


def _warn_if_training_matters(path: Path, in_eval: Run, run_as_given: Callable[[], Run]) -> None:
    try:
        values = run_as_given().values
    except TracediffError:  # as a BatchNorm fails on one value per channel
        values = {}
    if not all(
        name in values and np.array_equal(values[name], in_eval.values[name], equal_nan=True)
        for name in in_eval.outputs.values()
    ):
        warn(
            "training-mode",
            f"{path} is in training mode, which changes its results. It was run in eval mode, and left as it was. "
            "Call .eval() before you export it or compare results yourself.",
        )


def _warn_of_untested(readouts: dict[Readout, Sequence[str]], export: Model) -> None:
    """Warn of a readout that always gave one value: an export that froze it is right on such samples."""
    same = [readout for readout, values in readouts.items() if len(values) == 1 and not readout.is_library]
    if same and not any(node.metadata_props for node in export.proto.graph.node):  # torch.export freezes none
        places = first_few((f"{readout.module or 'the top module'} {readout}" for readout in same), 3)
        warn(
            "untested-value",
            f"Tracing freezes a value that forward reads from a tensor: {places}. Every sample gave the same value "
            "there, so add samples that give another.",
        )
