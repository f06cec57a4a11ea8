import copy
import inspect
import math
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import trimnorm
from trimnorm import add_guard
from trimnorm.errors import UserError
from trimnorm.guards.attach import attach_guard


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(3), nn.Linear(3, 1)

    def forward(self, ids, features, weights=None, *, scale=1):
        x = self.head(self.norm(features))
        return scale * (x if weights is None else x * weights)


def mlp():
    return nn.Sequential(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), nn.Linear(4, 1))


def table(size=64):
    return 100 + torch.randn(size, 3)


def spoiled():
    x = table(8)
    x[1, 0], x[2, 1] = -9999, math.nan
    return x


def ranked(size=64):
    return {"weights": torch.rand(size, 1), "features": table(size), "ids": torch.arange(size)}


def test_the_model_stays_as_it_was_and_an_earlier_checkpoint_loads():
    model = mlp()
    before, signature = copy.deepcopy(model.state_dict()), inspect.signature(model.forward)
    loader = DataLoader(TensorDataset(table(), torch.zeros(64)), 16, shuffle=True)
    random_state = torch.get_rng_state()
    guard = add_guard(model, loader)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (type(model), inspect.signature(model.forward)) == (nn.Sequential, signature)
    assert (len(model), len(model[0]), model.training, guard.training) == (2, 2, True, True)
    assert_close({key: model.state_dict()[key] for key in before}, before, rtol=0, atol=0)

    model.load_state_dict(before)
    plain, x = mlp().eval(), spoiled()
    plain.load_state_dict(before)
    y = model.eval()(x)
    assert guard.flagged.nonzero().flatten().tolist() == [1, 2]
    assert torch.equal(y[3:], plain(x)[3:])
    assert (y - y[0]).abs().max() < 10
    assert trimnorm.status(model).guards[0].samples == 8


def test_a_checkpoint_brings_what_its_guard_had_learnt():
    model, fresh = mlp(), mlp()
    add_guard(model, [table()])
    add_guard(fresh, [torch.randn(64, 3)])
    fresh.load_state_dict(model.state_dict())
    x = spoiled()
    assert torch.equal(fresh.eval()(x), model.eval()(x))


@pytest.mark.parametrize("input", [None, "features", 1])
def test_the_argument_is_guarded_by_name_and_by_position(input):
    model = Ranker().eval()
    add_guard(model, [ranked()], input)
    x = spoiled()
    y = model(None, x)
    assert (y - y[0]).abs().max() < 10
    assert torch.equal(model(weights=torch.ones(8, 1), features=x, ids=None, scale=2), 2 * y)


def test_each_input_may_have_one_guard():
    model = Ranker()
    add_guard(model, [ranked()])
    add_guard(model, [ranked()], "weights", limit=10)
    assert model(None, spoiled(), torch.full((8, 1), math.nan)).isfinite().all()
    assert model(None, spoiled()).isfinite().all()
    assert [guard.samples for guard in trimnorm.status(model).guards] == [16, 8]
    with pytest.raises(UserError, match="has a guard already"):
        add_guard(model, [ranked()], 1)


def test_a_list_of_images_is_guarded_through_forward():
    class Detector(nn.Module):
        def forward(self, images, targets=None):
            return max(image.max() for image in images)

    model = Detector().eval()
    batches = [{"images": [torch.rand(3, 4 + i, 5), torch.rand(3, 6, 6)]} for i in range(8)]
    add_guard(model, batches, forward=lambda model, batch: model(batch["images"], None))
    assert model([torch.rand(3, 5, 5), 255 * torch.rand(3, 7, 4)]) < 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_uses_its_own_guard(clone):
    model = mlp()
    add_guard(model, [table()])
    twin = clone(model)
    assert twin(spoiled()).isfinite().all()
    assert [trimnorm.status(each).guards[0].samples for each in (model, twin)] == [0, 8]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_compiled_exported_traced_and_converted_models_guard_too():
    torch.compiler.reset()
    model, x = mlp().eval(), spoiled()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    compiled(x)  # a graph without the guard, which must not be used again
    add_guard(compiled, [table()])
    expected = model(x)
    assert_close(compiled(x), expected)
    assert_close(torch.export.export(model, (table(8),)).module()(x), expected)
    assert_close(torch.jit.trace(model, table(8))(x), expected)
    assert_close(trimnorm.revert(trimnorm.convert(model, fuse=True))(x), expected)


def test_a_wrapped_layer_keeps_the_guard_and_a_replaced_one_says_that_it_is_gone():
    model = mlp()
    add_guard(model, [table()])
    model[0][0] = nn.Sequential(model[0][0])
    assert model(spoiled()).isfinite().all()
    model[0][0] = nn.Linear(3, 4)
    with pytest.raises(UserError, match="call add_guard last"):
        model(spoiled())


@pytest.mark.parametrize("validated", [False, True])
@pytest.mark.parametrize(
    "call", [lambda model, x: model.forward(None, x), lambda model, x: model.head(x)]
)
def test_training_that_goes_round_the_guard_warns_once(call, validated):
    model = Ranker()
    add_guard(model, [ranked()])
    if validated:  # as Lightning does before it trains
        model.eval()(None, table())
    with pytest.warns(UserWarning, match="Ranker is being trained, but its guard") as caught:
        call(model.train(), table()).sum().backward()
    assert len(caught) == 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("train", [False, True])
def test_training_through_the_guard_does_not_warn(train):
    model = Ranker().train(train)
    add_guard(model, [ranked()])
    model(None, spoiled()).sum().backward()
    assert model.head.weight.grad.isfinite().all()


def test_an_untaught_guard_learns_from_the_first_batch():
    model = Ranker()
    guard = attach_guard(model)
    model(None, torch.cat([spoiled(), table()]))
    assert guard.flagged.nonzero().flatten().tolist() == [1, 2]


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        ([], {}, "batches is empty"),
        (torch.ones(8, 3), {}, "got one tensor"),
        ([ranked()], {"input": "ids"}, r"input='ids' is not .* ids \(torch.int64\)"),
        ([ranked()], {"input": "feature"}, "input='feature' is not"),
        ([ranked()], {"input": 7}, "input=7 is not"),
        ([ranked()], {"input": 1.0}, "name or position"),
        ([ranked()], {"limit": 1}, "at least 2"),
        ([{"ids": torch.arange(3), "features": None}], {}, "no argument of the model is"),
        ([table()], {"forward": lambda model, x: model.head(x)}, "did not call the model itself"),
        ([{"ids": None, "features": torch.ones(4, 9, 3)}], {}, "channel_dim=-1"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_model_alone(batches, options, message):
    model = Ranker()
    with pytest.raises(UserError, match=message):
        add_guard(model, batches, **options)
    assert not trimnorm.status(model).guards
    assert not model._forward_pre_hooks
