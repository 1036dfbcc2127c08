"""A trial that starts at the first changed piece gives what a whole run gives."""

import pytest
from support import CLASSIFIER, feeds

from tracediff.data.inputs.finding import find_inputs
from tracediff.experiments import candidates
from tracediff.experiments.plan import Plan
from tracediff.graph.model import load_model
from tracediff.repair.goal import RepairOptions
from tracediff.repair.run import pair_models


def test_pieces_give_the_figures_of_a_whole_run(monkeypatch, random):
    monkeypatch.setattr(candidates, "_LEAST_SPLIT_WORK", 0)
    models = (load_model(CLASSIFIER / name) for name in ("float.onnx", "int8_broken.onnx"))
    layers, _ = pair_models(*models, find_inputs(feeds(CLASSIFIER)), RepairOptions())
    both = [candidates.OnnxCandidate(layers, is_whole=is_whole) for is_whole in (False, True)]
    split, whole = (candidates.open_experiment(layers.paired, own, layers.samples) for own in both)
    for count in (0, 1, 1, 2, 5):
        plan = Plan.in_float(random.choice(list(layers.setup.pairs), count, replace=False).tolist())
        assert split.measure(plan).snr_db == pytest.approx(whole.measure(plan).snr_db, abs=0.01)
    assert both[0]._pieces is not None
