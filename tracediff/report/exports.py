"""Write the file of `--export`: a toolchain's settings, with a note on how far they can be trusted."""

from dataclasses import replace
from pathlib import Path

from tracediff.base.errors import TracediffError, WarningRecord
from tracediff.diagnosis.result import Report
from tracediff.experiments.settings import QuantizerSettings
from tracediff.experiments.toolchains import TOOLCHAINS, save_with_names
from tracediff.graph.model import load_model
from tracediff.graph.ops import CONVERSIONS
from tracediff.report.csv_json import to_json, write_text


def find_prepared_copy(path: Path) -> Path:
    """Find where the float model goes, if it has to be changed or named first."""
    return path.with_suffix(".prepared.onnx")


def write_settings(
    path: Path, toolchain: str, settings: QuantizerSettings, basis: str, float_model: Path | None
) -> list[WarningRecord]:
    target = TOOLCHAINS[toolchain]
    gaps = target.describe_gaps(settings)
    warnings = [
        WarningRecord("export-incomplete", f"The export for {toolchain} is incomplete. {gap}") for gap in gaps
    ]
    if settings.prepared:
        save_with_names(settings.prepared, copy := find_prepared_copy(path))
        preparing = f"Quantize {copy.name}: it is the float model with the changes that no quantizer has a setting for."
        basis = f"{preparing} {basis}"
        warnings.append(WarningRecord("export-prepared", preparing))
    elif target.lacks_names(settings):
        naming = (
            "It selects nodes by name, and some have none. Name the float model's nodes and run this again."
        )
        if float_model:
            save_with_names(load_model(float_model), copy := find_prepared_copy(path))
            naming = f"Quantize {copy.name}: it is {float_model.name} with names for the nodes that had none."
        basis = f"{naming} {basis}"
        warnings.append(WarningRecord("export-names", naming))
    usage = ["Read this file with tracediff.export.load_settings."] if toolchain == "onnxruntime" else []
    write_text(path, to_json({"note": " ".join([basis, *gaps, *usage]), **target.write(settings)}))
    return warnings


def write_advice(path: Path, toolchain: str, report: Report) -> list[WarningRecord]:
    """Write the advised remedy or, where the toolchain has no setting for that, the best one that it has."""
    data = report.data
    topology = data and (data.float_model.topology if data.float_model else data.reference.topology)
    if not (data and topology) or any(node.op in CONVERSIONS for node in topology.nodes):
        raise TracediffError(
            "--export needs the float model's names. Give that model as the reference or --model."
        )
    source = data.float_model.path if data.float_model else None
    allowed = [tried for tried in data.exports if TOOLCHAINS[toolchain].allows(tried[1])]
    if not allowed:
        basis = (
            f"These lists are empty: the verdict is {report.verdict.status}, and no list was found to help."
        )
        empty = QuantizerSettings(topology, data.tool)
        return [
            *write_settings(path, toolchain, empty, basis, source),
            WarningRecord("unverified-export", basis),
        ]
    remedy, settings = allowed[0]
    opening = "Verified by a run" if remedy.verified else "Unverified, only predicted"
    figure = f"SNR is {remedy.snr_db:.1f} dB"
    if report.is_count and remedy.agreement is not None:
        figure = f"agreement is {remedy.agreement:.3f}"
    basis = f"{opening}: with these settings, the outputs' {figure}. They are: {remedy.action}."
    if allowed[0] is not data.exports[0]:
        basis += (
            f" This is not the advice, for which {toolchain} has no setting: {data.exports[0][0].action}."
        )
    # TIDL has a list for 16 bits too, since a layer that it leaves in float runs on a slow core.
    rows = [row for row in report.rows if row.tensor in (report.verdict.culprits or remedy.tensors)]
    if toolchain == "tidl" and not settings.wide_tensors:
        names = {row.tensor: row.candidate_tensor for row in rows if data.candidate.kind.startswith("tidl")}
        settings = replace(settings, wide_tensors={row.tensor: "uint16" for row in rows}, dump_names=names)
        basis += " The list for 16 bits is untried."
    warnings = write_settings(path, toolchain, settings, basis, source)
    return warnings if remedy.verified else [*warnings, WarningRecord("unverified-export", basis)]
