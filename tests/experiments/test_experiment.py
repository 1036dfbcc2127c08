"""Plans are values, and trials are cached, stopped early, and set against each other across samples."""

import json

import numpy as np
import pytest

from tracediff.base.errors import TracediffError
from tracediff.experiments.experiment import Built, Expected, Experiment
from tracediff.experiments.formats import Format
from tracediff.experiments.plan import InFloat, Plan, Range, Weights
from tracediff.judging.judge import Judge
from tracediff.judging.metrics import OutputMetric
from tracediff.judging.padding import Padding

SAMPLES = range(16)
SIGNAL = np.ones(100, np.float32)


class NoisyCandidate:
    """Each plan has an error of its own size on each sample."""

    is_prediction = False

    def __init__(self, errors):
        self.errors, self.builds, self.runs = errors, 0, 0

    def apply(self, plan):
        if plan not in self.errors:
            raise TracediffError("It does not compile.")
        self.builds += 1

        def run(sample):
            self.runs += 1
            return {"y": SIGNAL + np.float32(np.broadcast_to(self.errors[plan], len(SAMPLES))[sample])}

        return Built(run)


def open_noisy(**errors):
    candidate = NoisyCandidate({Plan.in_float(name.strip("_")): size for name, size in errors.items()})
    judge = Judge({"y": "values"}, ("y",), (OutputMetric(("y",), "y", "y"),))
    experiment = Experiment(candidate, lambda _: Expected({"y": SIGNAL}, Padding(), ""), judge, SAMPLES)
    return candidate, experiment, experiment.run(Plan())


def test_plans_are_equal_by_value_and_the_later_edit_counts():
    edits = [InFloat("a"), Range("b", "uint8", 0.5, 3), Weights("c", 1, Format("int8", True, 0))]
    assert len({Plan(edits), Plan(reversed(edits)), Plan(edits[:1]) | Plan(edits[1:])}) == 1
    assert (Plan(edits) | Plan([Range("b")])).select(Range) == [Range("b")] != Plan(edits).select(Range)
    saved = json.loads(json.dumps(Plan(edits).to_list()))
    assert [edit["edit"] for edit in saved] == ["in_float", "range", "weights"]


def test_a_plan_is_built_and_run_once():
    candidate, experiment, _ = open_noisy(_=0.1, a=0.01)
    trials = [experiment.run(Plan.in_float("a")) for _ in range(2)]
    assert ([trial.snr_db for trial in trials], candidate.builds) == ([pytest.approx(40, abs=0.01)] * 2, 2)


def test_a_trial_that_cannot_win_is_stopped_and_one_that_mends_a_rare_sample_is_not():
    rare = np.where(np.arange(16) == 11, 1.0, 0.1)
    candidate, experiment, start = open_noisy(_=rare, a=2 * rare, b=0.1)
    worse, better = (experiment.run(Plan.in_float(name), rival=start, least_db=1) for name in "ab")
    assert (worse.is_stopped, len(worse.records) < 8, worse.beats(start, -10)) == (True, True, False)
    assert (better.is_stopped, better.beats(start, 1), candidate.runs) == (
        False,
        True,
        32 + len(worse.records),
    )


def test_a_small_gain_has_to_be_steady():
    lucky = np.where(np.arange(16) % 2, 0.001, 0.135)
    _, experiment, start = open_noisy(_=0.1, a=0.0955, b=lucky)
    steady, uneven = (experiment.run(Plan.in_float(name)) for name in "ab")
    assert steady.gain_db(start) == pytest.approx(uneven.gain_db(start), abs=0.05)
    assert (steady.beats(start, 0.3), uneven.beats(start, 0.3)) == (True, False)


def test_a_trial_that_cannot_run_keeps_its_reason():
    _, experiment, start = open_noisy(_=0.1)
    trial = experiment.run(Plan.in_float("a"))
    assert (trial.not_run, trial.beats(start, 0)) == ("It does not compile.", False)
