"""Set a stream's figure beside that of single steps, and say where the two part."""

from tracediff.base import thresholds
from tracediff.base.errors import pluralize
from tracediff.diagnosis.result import StreamResult, Verdict
from tracediff.diagnosis.wording import describe_figure
from tracediff.judging.score import pool
from tracediff.measure.stats import ComparisonStats


def summarize_stream(stats: ComparisonStats, verdict: Verdict) -> StreamResult | None:
    if stats.stream is None:
        return None
    stream, scores, singles = stats.stream.stream, stats.stream.scores, stats.stream.single_scores
    curve = [
        [span.start, own.snr_db, singles[span].snr_db if singles else None] for span, own in scores.items()
    ]
    step_db, parts_at = pool(singles.values()).snr_db if singles else None, None
    if step_db is not None and (gap := step_db - stats.score.snr_db) >= thresholds.NOTABLE_LOSS_DB:
        parts_at = next((s.start for s in scores if scores[s].snr_db < singles[s].snr_db - gap / 2), None)
    snr = stats.score.snr_db if verdict.snr_db is None else verdict.snr_db
    return StreamResult(stream.list_pairs(), len(stream.labels), step_db, snr, parts_at, curve)


def add_stream(verdict: Verdict, stats: ComparisonStats) -> Verdict:
    if not (stats.stream and (result := summarize_stream(stats, verdict))):
        return verdict
    stream = stats.stream.stream
    streams = f" in {len(stream.starts)} streams" if len(stream.starts) > 1 else ""
    text = f"That is over {pluralize(result.steps, 'step')}{streams}"
    if result.step_snr_db is not None:
        single = pool(stats.stream.single_scores.values())
        text += (
            f"; a single step {describe_figure(single)}"
            if single.is_count
            else f"; with the reference's state, single steps have {result.step_snr_db:z.1f} dB"
        )
    text += "." if result.parts_at is None else f", and the stream is worse from step {result.parts_at:,} on."
    return verdict.add({"loss": text, "notes": stream.describe()})
