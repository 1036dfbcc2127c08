"""Have a toolchain make the first builds, and open them as the sides of a comparison."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tracediff.backends.live import LiveTrace
from tracediff.backends.options import plain_options
from tracediff.backends.stream import pair_state
from tracediff.backends.table import NO_ENCODINGS, load_runnable
from tracediff.backends.toolchain.builder import Builder, BuildError, Command
from tracediff.backends.toolchain.jobs import Jobs
from tracediff.backends.toolchain.trace import BuiltTrace, compare_outputs, take_sample
from tracediff.base import progress, thresholds
from tracediff.base.arrays import Tensors
from tracediff.base.errors import TracediffError, first_few, warn
from tracediff.base.resources import find_budget
from tracediff.data.inputs.samples import NO_INPUTS, Inputs
from tracediff.diagnosis.toolchain.cuts import explain_crash
from tracediff.graph.model import Model
from tracediff.judging.user_metric import UserMetric
from tracediff.measure.setup import Sides
from tracediff.sources import OpenOptions, open_model

_MOST_EXPOSED_BYTES = 1 << 29


def open_float(
    path: Path,
    options: OpenOptions,
    metric: UserMetric | None = None,
    state: Sequence[str] = (),
    generate: int | None = None,
) -> LiveTrace:
    """Open the model that a toolchain is to build, and refuse the options that only another candidate could use."""
    plain = plain_options(options.run, options.run.opt_level)
    if options != OpenOptions(options.inputs, run=plain):
        raise TracediffError(
            "With --toolchain, the command decides how the model is quantized and run. Leave out --model, --encodings, "
            "--candidate-preprocess, and the options for runtimes, providers and dumps."
        )
    if metric and metric.command:
        raise TracediffError(
            "--evaluate needs a model's file, and a toolchain gives only outputs. Use --metric."
        )
    if generate is not None:
        raise TracediffError("--generate feeds tokens back, which a toolchain's job cannot do. Leave it out.")
    if options.inputs is None:
        raise TracediffError(NO_INPUTS)
    model = load_runnable(path)
    if not isinstance(model, Model) or model.topology.is_quantized:
        raise TracediffError(
            f"--toolchain builds from a float ONNX model, and {path} is none. Give that model."
        )
    if pairs := pair_state(model, state):
        raise TracediffError(
            f"The model has state ({first_few(pairs.values(), 3)}), which a toolchain's job cannot feed back. To judge "
            "single steps, give inputs that hold the states, as record writes them, and --state none."
        )
    return open_model(model, NO_ENCODINGS, options.inputs, plain)


def build_sides(
    trace: LiveTrace,
    builder: Builder,
    options: OpenOptions,
    samples: Sequence[int],
    most_traced: int | None = None,
) -> Sides:
    """Only these `samples` are exposed, or calibrate if no others were given for that."""
    toolchain = builder.options
    jobs = Jobs(trace, toolchain.calibration or _choose_calibration(trace.inputs, samples), options.run)
    commands = list(filter(None, [toolchain.reference, toolchain.command]))
    plain = [_build_plain(builder, command, jobs) for command in commands]
    size = sum(jobs.like[name].nbytes for name in jobs.list_exposable()) or 1
    room = min(_MOST_EXPOSED_BYTES, find_budget(options.run.max_memory) // 4)
    count = most_traced or int(np.clip(room // size, 1, thresholds.MOST_TRACED_SAMPLES))
    if count < len(samples):
        expected = plain[0] if toolchain.reference else jobs.run_in_float(jobs.nodes, {})
        samples = _choose_traced(samples, count, expected, plain[-1])
    built = [
        BuiltTrace(builder, command, jobs, own, samples) for command, own in zip(commands, plain, strict=True)
    ]
    if toolchain.reference:  # a layer's error against float then says nothing, since both may have it
        return Sides(built[0], built[1], options=options.run)
    return Sides(trace, built[0], jobs.model, options=options.run)


def _choose_calibration(inputs: Inputs, samples: Sequence[int]) -> Inputs:
    message = (
        "The toolchain calibrates on inputs that it is then run on, which hides ranges that are too narrow. Give the "
        "samples of your own build with --calibration."
    )
    warn("no-calibration", message)
    progress.tell(message)  # before the builds take their time
    return inputs.select(samples[:: -(-len(samples) // thresholds.MOST_TRACED_SAMPLES)])


def _build_plain(builder: Builder, command: Command, jobs: Jobs) -> Tensors:
    is_reference = command is builder.options.reference
    try:
        return builder.build(
            command, jobs.plain, "the reference" if is_reference else "the model as it is"
        ).outputs
    except BuildError as crash:
        raise explain_crash(builder, command, jobs, crash) from crash


def _choose_traced(samples: Sequence[int], count: int, expected: Tensors, found: Tensors) -> list[int]:
    """Choose the first sample, on which a comparison is set up, and others spread evenly from the worst."""
    first, *rest = samples
    rest.sort(key=lambda sample: compare_outputs(take_sample(expected, sample), take_sample(found, sample)))
    return sorted([first, *(rest[len(rest) * step // (count - 1)] for step in range(count - 1))])
