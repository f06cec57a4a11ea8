import json
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.study.studies import FAULTY, sweep, train, trials
from trimnorm.common.replica import Replica
from trimnorm.study.training.diagnostics import diagnose, is_due
from trimnorm.study.training.trainer import Trainer

ALL = "train.diagnostics=[gamma, activations, gradients, smoothness]"
SCALED = "arms.control.norm=scaled", "arms.control.target_std=4"
UNUSUAL_MODEL = """
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.head = nn.BatchNorm1d(10), nn.Linear(8, 10)
        self.first, self.hidden = nn.BatchNorm1d(8), nn.utils.weight_norm(nn.Linear(784, 8))

    def forward(self, x):
        return self.last(self.head(input=self.first(self.hidden(x.flatten(1)))))
"""


def measured(folder, *settings):
    trainer = Trainer(trials(folder, ALL, *settings)[0], Replica(torch.device("cpu")))
    batch = next(trainer.batches(0))
    return trainer.model, batch, diagnose(trainer, batch, 0)


def loss_and_gradient(model, batch):
    loss = F.cross_entropy(model(batch.inputs), batch.targets)
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return loss.item(), nn.utils.parameters_to_vector(gradients)


@pytest.mark.parametrize("total", [1, 2, 11, 1000])
def test_measurements_run_from_initialisation_to_the_last_step(total):
    due = [step for step in range(total) if is_due(step, total)]
    assert (due[0], due[-1], len(due)) == (0, total - 1, min(total, 11))


@pytest.mark.parametrize("arm", [SCALED, ["arms.control.norm=noisy"], FAULTY])
def test_measuring_leaves_the_training_as_it_was(tmp_path, arm):
    watched, plain = train(tmp_path, ALL, *arm), train(tmp_path, *arm)
    assert watched.weights_sha256 == plain.weights_sha256
    assert [line for line in watched.history if line["kind"] != "diagnostics"] == plain.history
    assert sum(line["kind"] == "diagnostics" for line in watched.history) == 8


@pytest.mark.parametrize(
    ("arm", "start"),
    [
        ([], 1),
        (SCALED, 4),
        ([*SCALED, "arms.control.norm=twin"], 4),
        ([*SCALED, "arms.control.compensate=true"], 1),
        ([*SCALED, "train.activation_format=float16", "train.round_before_affine=true"], 4),
    ],
)
def test_gamma_times_sigma_starts_where_the_arm_puts_it(tmp_path, arm, start):
    assert measured(tmp_path, *arm)[2]["gamma"] == {f"norm{n}": start for n in (1, 2, 3)}


def test_sizes_and_gradients_match_a_direct_computation(tmp_path):
    model, batch, found = measured(tmp_path)
    assert (
        list(found["gradients"]) == list(found["activations"]) == ["conv1", "conv2", "conv3", "fc"]
    )
    ratio = model[:4](batch.inputs).square().mean() / model.conv2.weight.square().mean()
    assert found["activations"]["conv2"] == pytest.approx(ratio.sqrt().item(), rel=1e-5)
    F.cross_entropy(model(batch.inputs), batch.targets).backward()
    assert found["gradients"]["conv1"] == pytest.approx(model.conv1.weight.grad.norm().item())


def test_smoothness_matches_a_walk_down_the_gradient(tmp_path):
    model, batch, found = measured(tmp_path, "train.precision=float64", "train.lr=0.1")
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    _, gradient = loss_and_gradient(model, batch)
    losses, changes, curvatures = [], [], []
    for rate in 0.05, 0.1, 0.2, 0.4:
        nn.utils.vector_to_parameters(start - rate * gradient, model.parameters())
        loss, there = loss_and_gradient(model, batch)
        losses.append(loss)
        changes.append((there - gradient).norm().item())
        curvatures.append(changes[-1] / (rate * gradient.norm().item()))
    expected = [max(losses) - min(losses), max(changes), max(curvatures)]
    assert list(found["smoothness"].values()) == pytest.approx(expected, rel=1e-8)


def test_a_twin_is_as_smooth_as_the_arm_that_it_stands_for(tmp_path):
    scaled = measured(tmp_path, *SCALED)[2]["smoothness"]
    twin = measured(tmp_path, *SCALED, "arms.control.norm=twin")[2]["smoothness"]
    assert twin == pytest.approx(scaled, rel=1e-6)


@pytest.mark.filterwarnings("ignore:.*weight_norm:FutureWarning")
def test_an_unusual_model_is_measured_in_the_order_that_it_runs(tmp_path):
    (tmp_path / "unusual.py").write_text(UNUSUAL_MODEL)
    found = measured(tmp_path, "model.name=unusual:Net", "model.width=")[2]
    assert list(found["gamma"]) == ["first", "last"]
    assert list(found["activations"]) == ["hidden", "head"]


def test_a_diverged_trial_writes_valid_json(tmp_path):
    record = train(tmp_path, ALL, "train.lr=1e30", "arms.control.norm=none")
    assert record.status == "diverged"
    assert None in record.history[0]["smoothness"].values()
    json.dumps(record.history, allow_nan=False)


def test_the_report_draws_diagnostics_and_the_formats_prediction(tmp_path):
    rounding = "train.activation_format=float4_e2m1fn", "train.round_before_affine=true"
    arms = "arms.s.norm=scaled", "arms.s.target_std=[0.25, 2]", "arms.bare.norm=none"
    assert sweep(tmp_path, ALL, "train.steps=2", *rounding, *arms)[0] == 0
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    for caption in "γ·σ at the end", "Gradient norm at initialisation", "Predicted signal-to-noise":
        assert f"<figcaption>{caption}" in page
    table = page[page.index("Predicted (dB)") :].partition("</table>")[0]
    predicted = [float(re.findall(r">([\d.]+)</td>", row)[2]) for row in table.split("<tr>")[1:]]
    # From ten million samples, rounded by ml_dtypes.
    assert predicted == pytest.approx([16.34, 4.81, 18.97], abs=0.02)
    assert "bare" not in table


def test_arms_that_differ_in_more_than_sigma_get_a_line_each(tmp_path):
    arms = "arms.s.norm=scaled", "arms.s.target_std=[0.25, 2]", "arms.s.lr=[0.1, 0.01]"
    assert sweep(tmp_path, "train.steps=1", "train.activation_format=float16", *arms)[0] == 0
    page = (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    section = page[page.index('id="predicted"') : page.index("Predicted (dB)")]
    assert all(f">s lr={lr}<" in section for lr in (0.1, 0.01))
