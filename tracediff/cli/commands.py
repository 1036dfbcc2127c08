"""The commands. Each imports its work when it runs, so that `--help` stays quick."""

import math
import shlex
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, NoReturn

from typer import Argument, Exit, Option

from tracediff.base.errors import TracediffError, collect_warnings, pluralize
from tracediff.base.paths import IS_WINDOWS
from tracediff.cli.console import complain, print_result, print_warnings, say, showing_work, table_width
from tracediff.cli.flags import (
    EncodingsFlag,
    Exclude,
    GenerateFlag,
    Include,
    InputFlags,
    JudgeFlag,
    MetricFlags,
    RunFlags,
    SearchFlags,
    StateFlag,
    TargetFlag,
    ToolchainFlags,
    VendorFlags,
    choice,
)
from tracediff.cli.interrupts import raise_on_interrupt, wait_for_program
from tracediff.cli.report_flags import ExportFlags, FileFlags, TableFlags, TextFileFlags
from tracediff.report.outputs import check_outputs

ADAPTERS = ("onnxruntime", "rknn", "esp-ppq", "quark", "tidl", "kneron")


def dump(
    model: Annotated[Path, Argument(help="An ONNX model, a .tflite file, or an OpenVINO .xml.")],
    output: Annotated[Path, Option("--output", "-o", metavar="TRACE", help="The folder to write.")],
    inputs: InputFlags,
    run: RunFlags,
    format: Annotated[str, Option(metavar="NAME", help="npy, bin or tidl-inspector.")] = "npy",
    include: Include = None,
    exclude: Exclude = None,
    force: Annotated[bool, Option("--force", help="Replace an earlier trace.")] = False,
    encodings: EncodingsFlag = None,
    state: StateFlag = None,
) -> None:
    """Run a model and save every tensor."""
    from tracediff import api
    from tracediff.backends.stream import Stream

    with showing_work():
        trace = api.dump(
            model,
            inputs.require(),
            output,
            format=format.lower(),
            include=include or (),
            exclude=exclude or (),
            force=force,
            options=run.options(),
            encodings=encodings,
            state=state,
        )
    print_warnings(trace.info.warnings)
    say(
        f"Wrote {pluralize(len(trace.names), 'tensor')} for {pluralize(len(trace.samples), 'sample')} to {output}."
    )
    if "stream" in trace.info.runtime:
        say(Stream.of_trace(trace).describe())
    if trace.info.untraced:
        say(f"Not traced: {len(trace.info.untraced)}; manifest.json gives each one's reason.")


def expose(
    model: Annotated[Path, Argument(help="An ONNX model.")],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT.onnx", help="The model to write.")],
    include: Include = None,
    exclude: Exclude = None,
) -> None:
    """Write a copy of a model with its tensors as outputs, to run on a board."""
    from tracediff.backends.session import infer_all_types
    from tracediff.graph.expose import save_exposed
    from tracediff.graph.model import load_model

    with showing_work():
        source = load_model(model)
        count = save_exposed(source, infer_all_types(source), include or (), exclude or (), output)
    say(f"Wrote {output} with {pluralize(count, 'output')}.")


def compare(
    reference: Annotated[Path, Argument(help="The float model, or its trace.")],
    candidate: Annotated[
        Path | None, Argument(help="A model, a trace or a vendor's dump. With --toolchain, none.")
    ] = None,
    *,
    inputs: InputFlags,
    run: RunFlags,
    task: MetricFlags,
    building: ToolchainFlags,
    vendor: VendorFlags,
    table: TableFlags,
    files: FileFlags,
    exports: ExportFlags,
    model: Annotated[
        Path | None, Option(metavar="FLOAT.onnx", help="The float model, if neither side leads to it.")
    ] = None,
    baseline: Annotated[
        Path | None,
        Option(metavar="SOURCE", help="An earlier candidate: rank layers by how much worse they got."),
    ] = None,
    candidate_preprocess: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The preset for a candidate that preprocesses.", rich_help_panel="Inputs"
        ),
    ] = None,
    layer: Annotated[str | None, Option(metavar="TENSOR", help="Show one layer in detail.")] = None,
    fast: Annotated[bool, Option("--fast", help="Accumulated error only: no blame or causes.")] = False,
    diagnose: Annotated[
        int | None, Option(metavar="N", min=1, help="Of many samples, trace N (default 64). All are judged.")
    ] = None,
    fail_under: Annotated[
        float | None,
        Option(metavar="DB", help="Exit with status 1 if the judged SNR is lower, or labels change."),
    ] = None,
    fail_unless_ok: Annotated[
        bool, Option("--fail-unless-ok", help="Exit with status 1 for any other verdict.")
    ] = False,
    judge: JudgeFlag = None,
    generate: GenerateFlag = None,
    target: TargetFlag = "cpu",
    encodings: EncodingsFlag = None,
    state: StateFlag = None,
    reference_provider: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Run the reference there, and not on the CPU.",
            rich_help_panel="Running a model",
        ),
    ] = None,
    reference_toolchain: Annotated[
        str | None,
        Option(
            metavar="COMMAND",
            help="Builds the reference: a simulator, or an old SDK.",
            rich_help_panel="Your toolchain",
        ),
    ] = None,
) -> None:
    """Rank layers by blame, and say where accuracy breaks and why."""
    from tracediff.diagnosis.comparison import compare_with_toolchain, run_comparison
    from tracediff.diagnosis.run import CompareOptions
    from tracediff.judging.kinds import parse_choices
    from tracediff.report.exports import write_advice
    from tracediff.report.findings import describe_shortfall
    from tracediff.sources import OpenOptions

    if fail_under is not None and not math.isfinite(fail_under):
        raise TracediffError(f"--fail-under takes decibels, such as 30, but found {fail_under}.")
    toolchain = building.load(inputs, [candidate, baseline], reference_toolchain)
    wanted = CompareOptions(
        fast,
        [layer] if layer else [],
        parse_choices(judge),
        diagnose=diagnose,
        generate=generate,
        keeps_values=bool(files.html or files.bundle),
        metric=task.load(),
        state=state or (),
    )
    preprocessing = inputs.with_preset(candidate_preprocess) if candidate_preprocess else None
    options = OpenOptions(
        inputs.find(),
        model,
        run.options(target),
        vendor.options(),
        preprocessing,
        reference_provider,
        encodings,
    )
    sources = [reference, candidate, model, baseline, encodings, *vendor.sources(), *run.sources()]
    sources += [*task.sources(), *(toolchain.list_sources() if toolchain else ())]
    check_outputs([*files.paths(), *exports.paths(), vendor.write_map], sources, options.inputs)
    with files.bundling_crash(), showing_work():
        if toolchain:
            report = compare_with_toolchain(reference, toolchain, options, wanted)
        else:
            assert candidate
            report = run_comparison(reference, candidate, baseline, options, wanted)
    table.print(report, layer)
    files.write(report)
    exports.write(partial(write_advice, report=report))
    snr, status = report.verdict.snr_db, report.verdict.status
    if fail_under is not None and (snr is None or snr < fail_under):
        _fail(describe_shortfall(report, fail_under))
    if fail_under is not None and report.verdict.agrees is False:
        _fail("The SNR is high enough for --fail-under, but the task loses too much, as the verdict says.")
    if fail_unless_ok and status != "ok":
        _fail(f"The verdict is {status}, and --fail-unless-ok asks for ok.")


def _fail(reason: str) -> NoReturn:
    complain("failed", "red", reason)
    raise Exit(1)


def inspect(
    source: Annotated[Path, Argument(help="A model, a trace or a vendor's dump.")],
    inputs: InputFlags,
    run: RunFlags,
    vendor: VendorFlags,
    model: Annotated[
        Path | None, Option(metavar="FLOAT.onnx", help="Gives a dump its names, shapes, input and outputs.")
    ] = None,
    json: Annotated[Path | None, Option(metavar="FILE", help="Write every figure.")] = None,
    encodings: EncodingsFlag = None,
) -> None:
    """Show one trace's ranges, steps and zeros, and how its input was normalised.

    A model runs on the inputs. For a trace or a dump, -i names the original image.
    """
    from tracediff.diagnosis.inspection import inspect_source
    from tracediff.report.csv_json import write_json
    from tracediff.report.terminal import render_inspection
    from tracediff.sources import OpenOptions

    samples = inputs.find()
    check_outputs(
        [json, vendor.write_map], [source, model, encodings, *vendor.sources(), *run.sources()], samples
    )
    with showing_work():
        inspection = inspect_source(
            source, OpenOptions(samples, model, run.options(), vendor.options(), encodings=encodings)
        )
    print_warnings(inspection.warnings)
    print_result(render_inspection(inspection, table_width()))
    if json:
        write_json(json, inspection.to_dict())


def check(
    file: Annotated[Path, Argument(help="An ONNX model, deploy.caffemodel, or quantize_info.txt.")],
    inputs: InputFlags,
    run: RunFlags,
    target: Annotated[
        str | None, Option("--for", metavar="TARGET", help="dpu: Xilinx's shift rules. fp16: overflow.")
    ] = None,
    json: Annotated[Path | None, Option(metavar="FILE", help="Write every finding.")] = None,
    encodings: EncodingsFlag = None,
) -> None:
    """Find hazards in one model. Exits with status 1 if something will surely fail."""
    from tracediff.diagnosis.checks.result import ERROR
    from tracediff.diagnosis.checks.run import check_file
    from tracediff.report.csv_json import write_json
    from tracediff.report.terminal import render_check_result

    target = None if target is None else choice("--for", target, ("dpu", "fp16"))
    samples = inputs.find()
    check_outputs([json], [file, encodings, *run.sources()], samples)
    with showing_work():
        result = check_file(file, target, samples, run.options(), encodings)
    print_result(render_check_result(result))
    if json:
        write_json(json, result.to_dict())
    if result.count(ERROR):
        raise Exit(1)


def fix(
    float_model: Annotated[Path, Argument(metavar="FLOAT.onnx", help="The float model.")],
    quantized: Annotated[
        Path | None, Argument(metavar="[QUANT.onnx]", help="Its quantized, float16 or converted model.")
    ] = None,
    *,
    output: Annotated[
        Path,
        Option(
            "--output", "-o", metavar="FIXED.onnx", help="The model to write; with --toolchain, the list."
        ),
    ],
    inputs: InputFlags,
    run: RunFlags,
    task: MetricFlags,
    building: ToolchainFlags,
    exports: ExportFlags,
    search: SearchFlags,
    judge: JudgeFlag = None,
    generate: GenerateFlag = None,
    target: TargetFlag = "cpu",
    json: Annotated[
        Path | None, Option(metavar="FILE", help="The steps and figures.", rich_help_panel="Report files")
    ] = None,
    encodings: EncodingsFlag = None,
    state: StateFlag = None,
) -> None:
    """Repair a quantized model, and prove the repair on held-out samples."""
    from tracediff import api
    from tracediff.report.csv_json import write_json
    from tracediff.report.exports import write_settings
    from tracediff.report.repair import describe_failure, render

    toolchain, samples = building.load(inputs, [quantized]), inputs.require()
    sources = [float_model, quantized, encodings, search.plan, *run.sources(), *task.sources()]
    sources += toolchain.list_sources() if toolchain else ()
    check_outputs([output, json, *exports.paths()], sources, samples)
    keywords = vars(search) | vars(task) | vars(building)
    keywords |= {"judge": judge, "generate": generate, "encodings": encodings, "state": state}
    keywords["calibration"] = toolchain and toolchain.calibration  # as samples, read with the flags of -i
    with showing_work():
        result = api.fix(float_model, quantized, samples, output, options=run.options(target), **keywords)
    print_warnings(result.warnings)
    print_result(render(result, output, table_width()))
    if json:
        write_json(json, result.to_dict())
    exports.write(
        partial(write_settings, settings=result.settings, basis=result.basis, float_model=float_model)
    )
    if getattr(result, "stopped_by", None) == "interrupt":
        raise KeyboardInterrupt
    if failure := describe_failure(result):
        _fail(failure)


def adapter(name: Annotated[str, Argument(help=f"{', '.join(ADAPTERS)}.")]) -> None:
    """Print a script for --toolchain, to save and edit."""
    from importlib.resources import files

    script = f"{choice('adapter', name, ADAPTERS).replace('-', '_')}_adapter.py"
    print(files("tracediff").joinpath("adapters", script).read_text(encoding="utf-8"), end="")


def show(
    report: Annotated[Path, Argument(metavar="REPORT.json", help="A report saved by `compare --json`.")],
    table: TableFlags,
    files: TextFileFlags,
) -> None:
    """Show a saved report again, as a table, CSV or Markdown, without running anything."""
    from tracediff.report.csv_json import load_report

    check_outputs(files.paths(), [report])
    saved = load_report(report)
    table.print(saved)
    raise_on_interrupt()
    files.write(saved)


def record(
    command: Annotated[list[str], Argument(metavar="-- COMMAND", help="As in: -- python app.py a.wav")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    limit: Annotated[str, Option(metavar="SIZE", help="The most to save for each model.")] = "1GB",
) -> None:
    """Run your Python program, and save what it feeds to each model in onnxruntime."""
    from tracediff.base.resources import parse_size
    from tracediff.data.recording.run import record_command

    raise_on_interrupt()
    with collect_warnings() as warnings:
        status, recorded = record_command(command, output, parse_size(limit), wait_for_program)
    print_warnings(warnings)
    # All is said on stderr, and after the program, whose output stays its own.
    join = subprocess.list2cmdline if IS_WINDOWS else shlex.join
    for own in recorded:
        complain("recorded", "green", f"{pluralize(own.steps, 'step')} of {own.model.name}")
        words = ["tracediff", "compare", *_name_sides(own.model), "-i", str(own.feeds)]
        complain("  next", "dim", join(words))
    raise Exit(status)


def _name_sides(model: Path) -> list[str]:
    from tracediff.graph.mapped_weights import load_mapped

    path = str(model.relative_to(Path.cwd()) if model.is_relative_to(Path.cwd()) else model)
    with suppress(TracediffError, OSError):  # compare will say what is wrong with it
        if load_mapped(model).topology.is_quantized:
            return ["FLOAT.onnx", path]
    return [path, "QUANTIZED.onnx"]
