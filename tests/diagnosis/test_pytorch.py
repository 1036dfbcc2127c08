"""A real PyTorch module as the reference for its own export."""

import copy
import json
import warnings

import numpy as np
import pytest
from support import leading_case, naive_snr, plain_outputs, warning_codes

import tracediff
from tracediff import TracediffError

torch = pytest.importorskip("torch")
nn = torch.nn


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Net(nn.Module):
    """Has what hooks get wrong: a folded BatchNorm, work in place, and a module that is called twice."""

    def __init__(self, step=torch.tanh):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8))
        self.relu = nn.ReLU(inplace=True)
        self.norm = Step(step)
        self.conv = nn.Conv2d(8, 8, 3, padding=1)
        self.drop = nn.Dropout()
        self.head = nn.Linear(8, 5)
        nn.init.normal_(self.stem[1].running_mean)
        self.eval()

    def forward(self, x):
        x = self.norm(self.relu(self.stem(x)))
        y = self.conv(x)
        y += x
        return self.head(self.drop(self.relu(y)).mean((2, 3)))


def pictures(count=3):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(1, 3, 10, 10, generator=generator) * (n + 2) for n in range(count)]


EXAMPLE = pictures(1)[0] / 8


@pytest.fixture
def export(tmp_path):
    def run(module, *example, dynamo=False, **options):
        with warnings.catch_warnings(action="ignore"):
            path = tmp_path / "export.onnx"
            torch.onnx.export(module, example or (EXAMPLE,), path, dynamo=dynamo, verbose=False, **options)
        return path

    return run


def blamed(report):
    """The verdict, and each culprit's module and cause."""
    rows = [row for row in report.rows if row.tensor in report.verdict.culprits]
    return report.verdict.status, *(f"{row.module}: {row.cause}" for row in rows)


def test_a_sound_export_is_ok_and_each_tensor_has_its_module(export):
    report = tracediff.compare(net := Net(), export(net), pictures())
    assert (blamed(report), warning_codes(report)) == (("ok",), set())
    rows = report.layers.set_index("tensor")
    assert rows.snr_db.min() > 100
    assert rows.module["/stem/stem.0/Conv_output_0"] == "stem.0, stem.1"
    assert (rows.module["/relu_1/Relu_output_0"], rows.module["/Add_output_0"]) == ("relu", "Net")


def test_a_frozen_number_is_named_with_its_line_and_plain_runs_give_the_figure(export):
    net = Net(lambda x: x / x.abs().max().item())
    report = tracediff.compare(net, path := export(net, input_names=["x"]), pictures())
    assert blamed(report) == ("localized", "norm: operator")
    line = net.norm.function.__code__.co_firstlineno
    assert f"norm reads a tensor with .item() at test_pytorch.py:{line}" in report.verdict.summary
    wanted = np.concatenate([net(x).detach().numpy().ravel() for x in pictures()])
    (got,) = plain_outputs(path, [{"x": x.numpy()} for x in pictures()])
    assert report.to_dict()["outputs"][0]["snr_db"] == pytest.approx(naive_snr(wanted, got), abs=0.01)


def test_on_the_example_alone_a_frozen_number_is_a_warning(export):
    net = Net(lambda x: x / float(x.abs().max()))
    report = tracediff.compare(net, export(net), EXAMPLE)
    assert (blamed(report), warning_codes(report)) == (("ok",), {"untested-value"})
    assert "add samples" in report.verdict.summary


def test_a_frozen_branch_is_named(export):
    net = Net(lambda x: x.tanh() if x.max() > 3 else x.sigmoid())
    report = tracediff.compare(net, export(net), pictures())
    assert blamed(report) == ("localized", "norm: operator")
    assert leading_case(report) == ("operator", "frozen branch")


def test_a_frozen_branch_that_left_no_node_is_named_and_not_the_weights_around_it(export):
    net = Net()
    net.stem.insert(1, Step(lambda x: x.tanh() if x.max() > 3 else x).eval())
    assert blamed(tracediff.compare(net, export(net), pictures())) == ("localized", "stem.1: operator")


@pytest.mark.parametrize("first", [[], [EXAMPLE]])
def test_a_frozen_size_is_named_although_the_outputs_keep_their_shape(export, first):
    net = Net(lambda x: x[:, :, : int(x.shape[2]) - 1])
    path = export(net, input_names=["x"], dynamic_axes={"x": {2: "height"}})
    report = tracediff.compare(net, path, [*first, torch.randn(1, 3, 16, 10)])
    assert report.verdict.status == "localized"
    assert all(words in report.verdict.summary for words in ("the module norm", "1x8x13x8", "1x8x7x8"))


def test_an_export_that_cannot_run_is_refused_with_its_module(export):
    net = Net(lambda x: x.flatten(2).tanh().reshape(1, 8, int(x.shape[2]), 8))
    path = export(net, input_names=["x"], dynamic_axes={"x": {2: "height"}})
    with pytest.raises(TracediffError, match=r"its export fails in norm\. "):
        tracediff.compare(net, path, torch.randn(1, 3, 16, 10))


def test_a_module_that_was_folded_into_a_constant_is_named(export):
    net = Net(lambda x: torch.from_numpy(np.sort(x.detach().numpy())))
    assert blamed(tracediff.compare(net, export(net), pictures())) == ("localized", "norm: operator")


def test_ties_blame_nothing(export):
    net = nn.Sequential(Net(), nn.ReLU(), Step(lambda x: x.repeat(1, 9).topk(40)[1])).eval()
    report = tracediff.compare(net, export(net), pictures())
    assert blamed(report) in [("ok",), ("inconclusive",)]


def test_a_module_in_bfloat16_hides_no_fault_and_is_none(export):
    path, samples = export(net := Net()), [x.bfloat16() for x in pictures()]
    assert blamed(tracediff.compare(net.bfloat16(), path, samples)) == ("ok",)
    net.conv.weight.data[:2] *= -1
    assert blamed(tracediff.compare(net, path, samples)) == ("localized", "conv: weights")


def test_the_export_of_a_wrapper_is_pointed_out(export):
    path = export(nn.Sequential(net := Net(), nn.Softmax(1)).eval())
    assert leading_case(tracediff.compare(net, path, pictures())) == ("operator", "extra step")


def test_another_model_blames_no_module(export):
    other = nn.Sequential(nn.Flatten(), nn.Linear(300, 9), nn.Linear(9, 5)).eval()
    assert blamed(tracediff.compare(Net(), export(other), pictures())) == ("inconclusive",)


def test_an_export_in_training_mode_is_named(export):
    path = export(net := Net(), training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False)
    report = tracediff.compare(net, path, pictures())
    assert report.verdict.status == "localized"
    training = [row.module for row in report.rows if report.data.cause_details.get(row.tensor) == "training"]
    assert {"stem.1"} <= set(training)


@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_weights_that_changed_after_the_export_are_named(export, dynamo):
    path = export(net := Net(), dynamo=dynamo)
    assert blamed(tracediff.compare(net, path, pictures())) == ("ok",)
    net.conv.weight.data[:2] *= -1
    net.stem[0].weight.data[:2] *= -1
    found = set(blamed(tracediff.compare(net, path, pictures())))
    assert found == {"localized", "conv: weights", "stem.0, stem.1: weights"}


def test_statistics_that_changed_after_the_export_are_one_fault(export):
    path = export(net := Net())
    net.stem[1].running_mean += 3 * torch.randn(8)
    assert blamed(tracediff.compare(net, path, pictures())) == ("localized", "stem.0, stem.1: weights")


def test_another_checkpoint_blames_no_module(export):
    path = export(net := Net())
    for weight in net.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    report = tracediff.compare(net, path, pictures())
    assert blamed(report) == ("inconclusive",)
    assert "another checkpoint" in report.verdict.summary


def test_the_module_and_the_inputs_are_left_as_they_were(export):
    path = export(net := nn.Sequential(nn.ReLU(inplace=True), Net()).eval(), EXAMPLE.clone())
    state, samples, seed = copy.deepcopy(net.train().state_dict()), pictures(), torch.get_rng_state()
    report = tracediff.compare(net, path, samples)
    assert (blamed(report), warning_codes(report)) == (("ok",), {"training-mode"})
    assert all(
        part.training and not (part._forward_hooks or part._forward_pre_hooks) for part in net.modules()
    )
    assert all(torch.equal(state[name], values) for name, values in net.state_dict().items())
    assert all(map(torch.equal, samples, pictures()))
    assert torch.equal(seed, torch.get_rng_state())


class TwoWays(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(4, 4)

    def forward(self, x, gate):
        return {"sum": self.cell(x) + gate, "product": self.cell(x) * gate}


@pytest.mark.parametrize(
    "form",
    [
        lambda x, gate: (x, gate),
        lambda x, gate: [(x, gate), (gate, x)],
        lambda x, gate: {"gate": gate, "x": x},
        lambda x, gate: {"a": x.numpy(), "b": gate.numpy()},
        lambda x, gate: ((x * n, gate) for n in (1, 2)),
    ],
)
def test_a_sample_is_the_modules_arguments_or_the_exports_feed(export, form):
    x, gate = torch.randn(2, 2, 4)
    path = export(net := TwoWays().eval(), x, gate, input_names=["a", "b"])
    report = tracediff.compare(net, path, form(x, gate))
    assert blamed(report) == ("ok",)
    assert [output["snr_db"] > 100 for output in report.to_dict()["outputs"]] == [True, True]


def test_outputs_in_another_order_are_paired_by_value(export):
    net = Step(lambda x: (x.tanh(), x.exp())).eval()
    report = tracediff.compare(net, export(Step(lambda x: net.function(x)[::-1]).eval()), pictures())
    assert (blamed(report), warning_codes(report)) == (("ok",), {"output-order"})


@pytest.mark.slow
def test_what_the_exporter_returns_serves_as_the_candidate():
    program = torch.onnx.export(net := Net(), (EXAMPLE,), verbose=False)
    assert blamed(tracediff.compare(net, program, pictures())) == ("ok",)


def test_a_saved_report_keeps_the_modules(export, cli, tmp_path):
    net = Net(lambda x: x - x.max().item())
    report = tracediff.compare(net, export(net), pictures())
    (tmp_path / "report.json").write_text(json.dumps(report.to_dict()))
    assert "/norm/Sub_output_0 norm " in cli("show", tmp_path / "report.json").prose


def test_mistakes_in_the_call_are_explained(export, tmp_path):
    path = export(net := Net())
    for arguments, words in [
        ((net, path), "needs inputs"),
        ((net, path, (EXAMPLE, EXAMPLE)), "given 2 tensors"),
        ((net, tmp_path, EXAMPLE), "through its ONNX export"),
        ((nn.Linear(2, 2), path, EXAMPLE), "Linear fails on sample"),
        ((path, net, EXAMPLE), "first"),
    ]:
        with pytest.raises(TracediffError, match=words):
            tracediff.compare(*arguments)
