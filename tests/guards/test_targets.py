import pytest
import torch
from torch import nn

import trimnorm
from trimnorm.errors import UserError


@pytest.fixture
def model():
    return nn.Linear(1, 1)


@pytest.fixture
def optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.1)


@pytest.fixture
def steps(model, optimizer):
    return trimnorm.StepGuard(model, optimizer)


def classes(n):
    return torch.eye(10)[torch.randint(10, (n,))]


def images(n):
    """Normalised, and all but a few dark ones reach white or nearly so."""
    brightest = torch.where(torch.rand(n) < 0.03, 150, 255 - torch.randint(3, (n,)))
    return (torch.randn(n, 144).clamp(0, 1) * brightest[:, None] - 80) / 80


SOUND = {
    "normal": lambda n: torch.randn(n),
    "far from zero": lambda n: 1.7e9 + torch.randn(n, dtype=torch.float64),
    "log-normal": lambda n: (1.5 * torch.randn(n, 1)).exp(),
    "mostly zero": lambda n: (torch.rand(n) < 0.2) * (5 + torch.randn(n)).exp(),
    "rare flags": lambda n: (torch.rand(n, 3) < 0.01).float(),
    "constant": lambda n: torch.ones(n),
    "mixed units": lambda n: torch.randn(n, 5) * torch.tensor([1e-3, 1, 1, 1, 1e6]),
    "maps": lambda n: torch.randn(n, 2, 8, 8).half(),
    "soft labels": lambda n: (12 * classes(n) + torch.randn(n, 10)).softmax(1),
    "mixup": lambda n: classes(n).lerp(classes(n), torch.distributions.Beta(0.2, 0.2).sample()),
    "images": images,
    "depths": lambda n: 80 * torch.randn(n, 12, 12).clamp(0, 1),
    "labels": lambda n: torch.randint(2, (n,)) * 9999,
}


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.parametrize("batch", [1, 64])
def test_sound_targets_pass_as_the_same_tensors(steps, name, batch):
    for _ in range(60):
        outputs, targets = torch.zeros(batch), SOUND[name](batch)
        kept = steps.sound(outputs, targets)
        assert kept[0] is outputs
        assert kept[1] is targets


@pytest.mark.parametrize(
    "name",
    ["normal", "far from zero", "log-normal", "mixed units", "maps", "depths", "soft labels"],
)
@pytest.mark.parametrize("value", [-9999, torch.nan, torch.inf])
def test_exactly_the_bad_rows_are_left_out_from_the_first_batch_on(steps, name, value):
    total = 0
    for _ in range(20):
        targets, bad = SOUND[name](64), torch.rand(64) < 0.1
        targets.view(64, -1)[bad, 0] = value
        rows, kept = steps.sound(torch.arange(64), targets)
        assert torch.equal(rows, torch.arange(64)[~bad])
        assert torch.equal(kept, targets[~bad])
        total += bad.sum()
    assert steps.dropped_rows == total
    assert f"{total} whose target" in str(steps)


def test_sentinel_among_binary_targets_is_left_out(steps):
    targets = torch.tensor([0.0] * 90 + [1.0] * 7 + [-9999.0] * 3)
    assert torch.equal(steps.sound(targets, targets)[1], targets[:97])


def test_lasting_change_is_accepted_and_validation_teaches_nothing(steps):
    def kept():
        return len(steps.sound(torch.zeros(64), 1e4 + torch.randn(64))[1])

    steps.sound(torch.zeros(640), torch.randn(640))
    with torch.no_grad():
        assert [kept() for _ in range(6)] == [0] * 6
    assert [kept() for _ in range(5)] == [0, 0, 0, 64, 64]


@pytest.mark.filterwarnings("ignore:StepGuard skipped")
def test_batches_without_a_target_are_skipped_and_do_not_go_on_for_ever(model, optimizer, steps):
    def step():
        pair = steps.sound(model(torch.ones(4, 1)), torch.full((4, 1), torch.nan))
        nn.functional.mse_loss(*pair).backward()
        optimizer.step()

    before = model.weight.item()
    for _ in range(99):
        step()
    assert model.weight.item() == before
    with pytest.raises(RuntimeError, match="every target held a value that is not finite"):
        step()


def test_rows_must_match(steps):
    with pytest.raises(UserError, match=r"shapes \(3, 1\) and \(4,\)"):
        steps.sound(torch.zeros(3, 1), torch.zeros(4))
    with pytest.raises(UserError, match="got dict and Tensor"):
        steps.sound({}, torch.zeros(4))
