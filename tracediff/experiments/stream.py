"""Try plans on a stream. A sample stands for the steps around it, and the candidate carries its own state."""

from collections.abc import Callable, Sequence

from tracediff.backends.stream import Feedback, Stream
from tracediff.base.errors import TracediffError
from tracediff.experiments.experiment import Candidate, Expected, Experiment, Record, Trial
from tracediff.experiments.plan import Plan
from tracediff.judging.judge import Judge
from tracediff.measure.stream import ReadStep, score_span

_MOST_TRIED_STEPS = 2000
_LEAST_TRIED_SPANS = 4


def choose_tried_spans(stream: Stream) -> list[int]:
    """Choose the start of the stream, since a later part can only be reached through it."""
    count = sum(span.stop <= _MOST_TRIED_STEPS for span in stream.spans)
    return list(range(len(stream.spans))[: max(count, _LEAST_TRIED_SPANS)])


class StreamExperiment(Experiment):
    def __init__(
        self,
        candidate: Candidate,
        expect: Callable[[int], Expected],
        judge: Judge,
        samples: Sequence[int],
        stream: Stream,
        reference: ReadStep,
    ) -> None:
        super().__init__(candidate, expect, judge, sorted(samples))
        self._stream, self._reference = stream, reference

    def _order(self, rival: Trial) -> tuple[list[int], int]:
        """Error may build up slowly, so a trial goes on at least until the rival is at its worst."""
        samples = sorted(rival.records)
        return samples, samples.index(rival.worst_samples[0]) + 1

    def _build(self, plan: Plan) -> tuple[Callable[[int], Record], int | None]:
        built, stream = self.candidate.apply(plan), self._stream
        if built.run_feed is None:
            raise TracediffError("Only an ONNX candidate can be changed and run as a stream.")
        run = Feedback(stream, built.run_feed).run
        return lambda n: Record(
            score_span(self._judge, stream, stream.spans[n], self._reference, run)
        ), built.file_bytes
