"""Judge every sample of a large set with both models untraced, and choose the few that are worth tracing."""

from dataclasses import dataclass, replace
from statistics import median

import numpy as np

from tracediff.backends.live import LiveTrace
from tracediff.base import thresholds
from tracediff.base.errors import first_few
from tracediff.base.progress import track
from tracediff.base.resources import map_in_threads
from tracediff.diagnosis.result import Verdict
from tracediff.judging.score import Score
from tracediff.measure.paired_traces import PairedTraces
from tracediff.measure.stats import ComparisonStats, measure_outputs


@dataclass(frozen=True)
class Survey:
    stats: ComparisonStats  # of all samples' outputs
    traced: list[int]
    failures: list[int]  # far worse than the usual sample; the worst first

    def complete(self, traced: ComparisonStats) -> ComparisonStats:
        """The layers of the traced samples, with the outputs of all."""
        whole = self.stats
        return replace(
            traced,
            outputs=whole.outputs,
            by_sample=whole.by_sample,
            nan_inputs=whole.nan_inputs,
            split=whole.split,
            masks=whole.masks,
            untraced=frozenset(whole.by_sample.keys() - self.traced),
        )

    def restate(self, verdict: Verdict, labels: list[str]) -> Verdict:
        """Where a few samples fail, the verdict is on the traced ones alone, since the rest would drown them."""
        scores, count = self.stats.by_sample, len(self.traced)
        if not self.failures:
            worst = first_few(labels[n] for n in sorted(scores, key=lambda n: scores[n].snr_db)[:3])
            scope = f"All {len(scores):,} samples were judged, and {count} of them traced layer by layer."
            return verdict.add({"confidence": f"{scope} The worst are {worst}."})
        failing = first_few((labels[sample] for sample in self.failures), 3)
        opening = (
            f"{len(self.failures):,} of {len(scores):,} samples {'fail' if len(self.failures) > 1 else 'fails'} "
            f"({failing}), with an SNR of {scores[self.failures[-1]].snr_db:.1f} dB or less where the usual one has "
            f"{_find_usual_db(scores):.1f} dB. In the {count} that were traced, which include the worst:"
        )
        snr = None if verdict.snr_db is None else self.stats.score.snr_db
        return replace(verdict.open_with(opening), snr_db=snr, agrees=self.stats.score.agrees)


def survey_samples(paired: PairedTraces, most_traced: int | None) -> Survey | None:
    """None if all are to be traced. By default, that holds for stored traces, whose layers are there already."""
    sides = paired.sides
    samples = range(len(sides.reference.samples))
    is_live = isinstance(sides.reference, LiveTrace) and isinstance(sides.candidate, LiveTrace)
    count = most_traced or (thresholds.MOST_TRACED_SAMPLES if is_live else len(samples))
    count = len(sides.candidate.traced_samples) or count
    if len(samples) <= count or not paired.setup.judged_tensors:
        return None
    stats, scores = ComparisonStats(), dict[int, Score]()
    # An untraced run holds only a few layers at a time.
    threads = sides.count_threads(max(paired.setup.sizes.values()))
    chunks = map_in_threads(paired.read_judged(), samples, threads)
    for _, chunk in zip(track(samples, "Judging"), chunks, strict=True):
        found = measure_outputs(paired, chunk)
        paired.expected.clear()  # few of these samples will be tried
        scores |= found.by_sample
        stats += replace(found, by_sample={})
    stats = replace(stats, by_sample=scores)
    ordered = sorted(scores, key=lambda sample: (scores[sample].snr_db, sample))
    limit = min(thresholds.POOR_DB, _find_usual_db(scores) - thresholds.FAILING_SAMPLE_DB)
    # The judge lets no failing sample pass. In a sound set, a low figure is that of a close call or a value near zero.
    failures = [] if stats.score.is_sound else [sample for sample in ordered if scores[sample].snr_db < limit]
    worst = failures[: max(1, count // 2)]
    rest = ordered[len(failures) :]
    spread = np.linspace(0, len(rest), min(count - len(worst), len(rest)), endpoint=False).astype(int)
    traced = sorted(sides.candidate.traced_samples or {*worst, *(rest[n] for n in spread)})
    return Survey(stats, traced, failures)


def _find_usual_db(scores: dict[int, Score]) -> float:
    return median(score.snr_db for score in scores.values())
