import copy
import inspect
import io
import pickle
import threading
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from trimnorm.common.operations import has_replaced_forward, watch_operations
from trimnorm.errors import UserError

X = torch.arange(8.0).view(2, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.error = None

    def forward(self, x, shift=0):
        if self.error:
            raise self.error
        return self.body(x) + shift


def zeroed(model, block="simulate", **options):
    """Within the block, linear layers give zeros."""
    handlers = {F.linear: lambda operation, args, kwargs: operation(*args, **kwargs) * 0}
    return watch_operations(model, handlers, block=block, **options)


def test_only_the_models_own_operations_are_watched():
    model, other = Net(), Net()
    attributes = [set(vars(module)) for module in model.modules()]
    with zeroed(model):
        assert not model(X).any()
        assert not model.body[0](X).any()
        assert other(X).any()
        assert F.linear(X, model.body[0].weight).any()
        assert list(inspect.signature(model.forward).parameters) == ["x", "shift"]
        assert not has_replaced_forward(model)
    assert model(X).any()
    assert attributes == [set(vars(module)) for module in model.modules()]


def test_around_is_entered_for_each_module_and_otherwise_sees_the_rest():
    seen = []

    @contextmanager
    def around(name):
        seen.append(name)
        yield

    def otherwise(operation, args, kwargs):
        seen.append(operation.__name__)
        return operation(*args, **kwargs)

    with zeroed(model := Net(), around=around, otherwise=otherwise):
        model(X)
    assert seen == ["", "body", "body.0", "body.1", "tanh", "add"]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_leaves_the_mode_off_and_the_block_working(error):
    with zeroed(model := Net()):
        model.error = error
        with pytest.raises(error):
            model(X)
        assert not torch.overrides.has_torch_function((X,))
        model.error = None
        assert not model(X).any()


def test_copies_and_pickles_are_plain_models():
    model = Net()
    expected = model(X)
    with zeroed(model), zeroed(model, "compress"):
        torch.save(model, file := io.BytesIO())
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        assert all(torch.equal(each(X), expected) for each in copies)
    assert b"trimnorm" not in file.getvalue()
    assert all(set(vars(each)) == set(vars(model)) for each in copies)


def test_a_copy_of_a_parametrised_layer_uses_its_own_weight():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4, bias=False))
    expected = layer(X)
    with zeroed(layer):
        twin = copy.deepcopy(layer)
        twin.parametrizations.weight.original0.data *= 2
        torch.testing.assert_close(twin(X), 2 * expected)


def test_a_replica_is_watched_and_uses_its_own_weights():
    layer = nn.Linear(4, 4)
    add_one = {F.linear: lambda operation, args, kwargs: operation(*args, **kwargs) + 1}
    with watch_operations(layer, add_one, block="a"), watch_operations(layer, add_one, block="b"):
        replica = layer._replicate_for_data_parallel()
        replica.weight, replica.bias = torch.eye(4), None
        found = []
        thread = threading.Thread(target=lambda: found.append(replica(X)))
        thread.start()
        thread.join()
    assert torch.equal(found[0], X + 2)


def test_a_forward_that_a_tool_sets_before_or_in_the_block_stays():
    model = Net()
    expected, first = model(X), model.forward
    model.forward = earlier = lambda x: first(x) + 1
    with zeroed(model):
        assert has_replaced_forward(model)
        assert (model(X) == 1).all()
    assert model.forward is earlier
    with zeroed(model):
        watched = model.forward
        model.forward = lambda x: watched(x) * 2
    assert torch.equal(model(X), (expected + 1) * 2)


def test_checkpointings_second_pass_is_watched():
    with zeroed(model := Net()):
        checkpoint(model.body, X.clone().requires_grad_(), use_reentrant=True).sum().backward()
    assert not model.body[0].weight.grad.any()


def test_a_call_that_is_turned_down_runs_without_the_mode():
    model, seen = nn.Sequential(nn.Linear(4, 4), nn.Identity(), nn.Linear(4, 4)), []
    model[1].forward = lambda x: seen.append(torch.overrides.has_torch_function((x,))) or x + 1
    with zeroed(model, when=lambda module, args, kwargs: module is not model[1]):
        assert not model(X).any()
    assert seen == [False]


def test_two_watched_models_may_share_an_activation():
    first, second = Net(), Net()
    second.body[1] = first.body[1]
    with zeroed(first), zeroed(second):
        assert not second(X).any()
    assert "forward" not in vars(first.body[1])


def test_a_second_block_of_the_same_kind_is_refused():
    with zeroed(model := Net()):
        with pytest.raises(UserError, match=r"already inside trimnorm\.simulate"):
            zeroed(model.body).__enter__()
        assert not model(X).any()


@pytest.mark.parametrize("way", ["module", "stock module", "function", "in place", "forward"])
def test_only_the_watched_model_runs_eagerly(way):
    torch.compiler.reset()
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(1) or graph(*args)

    model = Net().body if way == "stock module" else Net()
    call = model
    if way == "in place":
        model.compile(backend=backend)
    elif way == "forward":
        model.forward = torch.compile(model.forward, backend=backend)
    else:
        call = torch.compile((lambda x: model(x)) if way == "function" else model, backend=backend)
    expected, other = call(X), torch.compile(Net(), backend=backend)
    with zeroed(model):
        assert not call(X).any()
        runs.clear()
        assert other(X).any()
        assert runs
    runs.clear()
    assert torch.equal(call(X), expected)
    assert runs
