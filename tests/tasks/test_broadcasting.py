import numpy as np
import pytest
import torch
import torch.nn.functional as F

from trimnorm.errors import UserError
from trimnorm.tasks.broadcasting import call_unless_broadcasting, check_pairing

SHAPES = [((6, 1), (6,)), ((6,), (6, 1)), ((6, 1, 2, 2), (6, 2, 2)), ((6, 1, 1), (6, 1))]
WRONG = {
    "torch's": F.smooth_l1_loss,
    "torch's, which raises": F.binary_cross_entropy_with_logits,
    "torch's, without a warning": F.poisson_nll_loss,
    "squares": lambda o, t: (o - t).square().mean(),
    "logarithms": lambda o, t: -(t * o.log() + (1 - t) * (1 - o).log()).mean(),
    "logits counted": lambda o, t: ((o > 0) != t).sum(),
    "one term of two": lambda o, t: (o.flatten() - t.flatten()).abs().mean() + (o * t).mean(),
}
RIGHT = {
    "squeezed": lambda o, t: F.mse_loss(o.squeeze(1), t),
    "indexed": lambda o, t: (o[:, 0] - t).abs().mean(),
    "unsqueezed": lambda o, t: (o - t[:, None]).square().mean(),
    "viewed": lambda o, t: F.mse_loss(o, t.view_as(o)),
    "ranking": lambda o, t: ((t[:, None] > t) * F.softplus(o.T - o)).mean(),
    "cast": lambda o, t: F.mse_loss(o[:, 0], t.type_as(o).to(o)),
    "masked": lambda o, t: o[t > 0].mean(),
    "NumPy": lambda o, t: abs(o[:, 0].numpy() - t.numpy()).mean(),
    "NumPy, flattened there": lambda o, t: abs(o.numpy().ravel() - t.numpy()).mean(),
    "NumPy, a column": lambda o, t: ((o.numpy() > 0.5) == t.numpy()[:, None]).mean(),
    "NumPy, bias": lambda o, t: o.numpy().mean() - t.numpy().mean(),
    "lists": lambda o, t: sum(abs(a - b) for (a,), b in zip(o.tolist(), t.tolist(), strict=True)),
    "sorted": lambda o, t: o.index_select(0, t.argsort(stable=True)).diff(dim=0).relu().sum(),
    "weighted": lambda o, t: torch.ones_like(o).index_put_((t > 0,), torch.tensor(5.0)).sum(),
    "bias": lambda o, t: o.mean() - t.mean(),
}


def samples(outputs, targets):
    torch.manual_seed(0)
    labels = torch.tensor([1.0, 1, 1, 0, 1, 0]).view(-1, *[1] * (len(targets) - 1))
    return torch.rand(outputs), labels.expand(targets).clone()


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("name", WRONG)
def test_a_function_that_pairs_each_output_with_every_target_is_refused(name, shapes):
    with pytest.raises(UserError, match="would broadcast"):
        call_unless_broadcasting(WRONG[name], *samples(*shapes), "loss")


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("export", [torch.Tensor.numpy, np.asarray, torch.Tensor.tolist])
def test_so_is_a_metric_that_does_it_in_numpy(export, shapes):
    with pytest.raises(UserError, match="would broadcast"):
        check_pairing(
            lambda o, t: abs(np.subtract(export(o), export(t))).mean(), *samples(*shapes), "metric"
        )


@pytest.mark.parametrize("name", RIGHT)
def test_a_function_that_minds_the_shapes_itself_is_taken(name):
    given = samples((6, 1), (6,))
    check_pairing(RIGHT[name], *given, "metric")
    assert call_unless_broadcasting(RIGHT[name], *given, "loss") == RIGHT[name](*given)


def test_outputs_of_any_form_are_followed():
    outputs, targets = samples((6, 1), (6,))
    with pytest.raises(UserError, match=r"shape \(6, 1\)"):
        call_unless_broadcasting(lambda o, t: (o["y"] - t).mean(), {"y": outputs}, targets, "loss")


def test_torch_s_own_losses_need_equal_shapes():
    with pytest.raises(UserError, match=r"shape \(6, 3\)"):
        call_unless_broadcasting(F.mse_loss, *samples((6, 3), (6, 1)), "loss")


def test_class_scores_meet_their_labels_and_give_a_gradient():
    outputs = torch.zeros(3, 3, requires_grad=True)
    call_unless_broadcasting(F.cross_entropy, outputs, torch.arange(3), "loss").backward()
    torch.testing.assert_close(outputs.grad, (1 / 3 - torch.eye(3)) / 3)
