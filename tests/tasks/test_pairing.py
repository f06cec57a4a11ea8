import pytest
import torch
import torch.nn.functional as F

from trimnorm.errors import UserError
from trimnorm.tasks.pairing import check_pairing

SHAPES = [((6, 1), (6,)), ((6,), (6, 1)), ((6, 1, 2, 2), (6, 2, 2)), ((6, 1, 1), (6, 1))]
WRONG = {
    "torch's": F.smooth_l1_loss,
    "torch's, which raises": F.binary_cross_entropy_with_logits,
    "torch's, without a warning": F.poisson_nll_loss,
    "squares": lambda o, t: (o - t).square().mean(),
    "logarithms": lambda o, t: -(t * o.log() + (1 - t) * (1 - o).log()).mean(),
    "logits counted": lambda o, t: ((o > 0) != t).sum(),
    "NumPy": lambda o, t: abs(o.numpy() - t.numpy()).mean(),
}
RIGHT = {
    "squeezed": lambda o, t: F.mse_loss(o.squeeze(1), t),
    "indexed": lambda o, t: (o[:, 0] - t).abs().mean(),
    "unsqueezed": lambda o, t: (o - t[:, None]).square().mean(),
    "viewed": lambda o, t: F.mse_loss(o, t.view_as(o)),
    "ranking": lambda o, t: ((t[:, None] > t) * F.softplus(o.T - o)).mean(),
    "bias": lambda o, t: o.mean() - t.mean(),
}


def samples(outputs, targets):
    labels = torch.tensor([1.0, 1, 1, 0, 1, 0]).view(-1, *[1] * (len(targets) - 1))
    return torch.rand(outputs), labels.expand(targets).clone()


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("name", WRONG)
def test_a_function_that_pairs_each_output_with_every_target_is_refused(name, shapes):
    with pytest.raises(UserError, match="would broadcast"):
        check_pairing("loss", WRONG[name], *samples(*shapes))


@pytest.mark.parametrize("name", RIGHT)
def test_a_function_that_minds_the_shapes_itself_is_taken(name):
    assert check_pairing("loss", RIGHT[name], *samples((6, 1), (6,)))


def test_equal_targets_settle_nothing():
    assert not check_pairing("loss", WRONG["squares"], torch.rand(6, 1), torch.ones(6))


def test_torch_s_warning_counts_for_outputs_of_any_form():
    outputs, targets = samples((6, 1), (6,))
    with pytest.raises(UserError, match=r"Size\(\[6, 1\]\)"):
        check_pairing("loss", lambda o, t: F.mse_loss(o["y"], t), {"y": outputs}, targets)


def test_trying_a_loss_leaves_its_state_and_the_generators_alone():
    class Counting:
        calls = 0

        def __call__(self, outputs, targets):
            self.calls += 1
            return F.mse_loss(outputs.squeeze(-1), targets) + torch.rand(())

    loss, given = Counting(), samples((6, 1), (6,))
    state = torch.get_rng_state()
    assert check_pairing("loss", loss, *given)
    assert loss.calls == 0
    assert torch.equal(state, torch.get_rng_state())
