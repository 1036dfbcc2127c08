"""Start a comparison from the reference's answers, and head its verdict with what generation step by step keeps."""

from collections.abc import Sequence
from dataclasses import replace

from tracediff.backends.live import LiveTrace
from tracediff.base.errors import TracediffError
from tracediff.data.traces.trace import Trace
from tracediff.diagnosis.result import Report
from tracediff.judging.agreement import Generation
from tracediff.judging.padding import AnswerLengths
from tracediff.measure.generation import Decoder, answer_prompts

_SHOWN_TEXTS = 3


def generate(traces: Sequence[Trace], most: int) -> tuple[AnswerLengths, Generation]:
    """Measure the first candidate. From here on, every side's samples are the prompts with their answers."""
    live = [trace for trace in traces if isinstance(trace, LiveTrace)]
    if len(live) < len(traces):
        raise TracediffError(
            "--generate runs each side step by step, which a trace or a dump cannot. Give the models."
        )
    answers = answer_prompts(Decoder(live[0].compile(None), live[0].specs), live[0].inputs, most)
    for trace in live:
        trace.inputs = replace(trace.inputs, samples=answers.inputs.samples)
    candidate = Decoder(live[1].compile(None), live[1].specs)
    return answers.lengths, answers.follow(candidate, answers.inputs)


def head_with_generation(report: Report, result: Generation) -> Report:
    verdict, status = report.verdict, report.verdict.status
    texts = [
        line
        for own in result.texts[:_SHOWN_TEXTS]
        for line in (
            f"{own.sample} parts at token {own.token + 1}.",
            f"reference: {own.reference!r}",
            f"candidate: {own.candidate!r}",
        )
    ]
    prompts = (
        "went through the chat template"
        if result.has_template
        else "were fed as they are, with no chat template"
    )
    confidence = [f"The prompts {prompts}."]
    loss = [result.describe(), "In one run over each answer:", *verdict.answers["loss"]]
    is_contradicted = not result.is_sound if status == "ok" else result.is_sound and result.depends_on_steps
    if result.depends_on_steps:
        confidence.append(
            f"The layers and remedies were measured in one run over prompt and answer, which keeps "
            f"{result.kept_at_once:.1%} of the tokens at a KL of {result.kl_at_once:.2g}. So they may mislead about "
            "generation, as with ranges that are chosen at run time, or a quantized cache."
        )
    if is_contradicted and report.metric is None:
        status = "inconclusive"
        verdict = verdict.rewrite({"advice": "To trace single steps, save them with tracediff record."})
    verdict = verdict.rewrite({"loss": loss}).add({"texts": texts, "confidence": confidence})
    return replace(report, verdict=replace(verdict, status=status), generation=result)
