import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

import trimnorm
from trimnorm.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore:StepGuard skipped")

OPTIMIZERS = {
    "sgd": lambda p: torch.optim.SGD(p, 0.02, momentum=0.9, weight_decay=1e-3),
    "adam": lambda p: torch.optim.AdamW(p, 0.01),
    "fused": lambda p: torch.optim.Adam(p, 0.01, fused=True),
}


class Run:
    """A small regression, whose batches depend on the step alone."""

    def __init__(self, optimizer="sgd", guard=True, scaler=False, norm=nn.BatchNorm1d):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), norm(8), nn.ReLU(), nn.Linear(8, 1))
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())
        self.steps = trimnorm.StepGuard(self.model, self.optimizer) if guard else None
        self.scaler = torch.amp.GradScaler("cpu", enabled=scaler)
        self.taken = 0

    def loss(self, inputs=1, targets=1):
        self.taken += 1
        x = torch.randn(32, 4, generator=torch.Generator().manual_seed(self.taken))
        return mse_loss(self.model(x * inputs), x.sum(1, True).sin() * targets)

    def train(self, count=1, loss=1, parts=1, **faults):
        for _ in range(count):
            self.optimizer.zero_grad()
            for _ in range(parts):
                self.scaler.scale(self.loss(**faults) * loss / parts).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        return self

    def state(self):
        return copy.deepcopy([self.model.state_dict(), self.optimizer.state_dict()["state"]])


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("scaler", "parts"), [(False, 1), (True, 3)])
def test_sound_run_is_bit_for_bit_the_unguarded_one(optimizer, scaler, parts):
    guarded, plain = (Run(optimizer, g, scaler).train(40, parts=parts) for g in (True, False))
    assert_same(guarded.state(), plain.state())
    assert str(guarded.steps) == "StepGuard: 40 steps, 0 clipped, 0 skipped."


def test_hard_batches_of_a_classifier_that_has_converged_are_sound():
    x = torch.randn(1000, 4)
    labels = (x[:, 0] > 0).long()
    model = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    steps, norms = trimnorm.StepGuard(model, optimizer), []
    for rows in torch.randint(1000, (800, 8)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), labels[rows]).backward()
        norms.append(nn.utils.get_total_norm([p.grad for p in model.parameters()]))
        optimizer.step()
    late = torch.stack(norms[-100:])
    assert late.max() > 30 * late.median()  # so the median alone would call them wild
    assert (steps.clipped, steps.skipped) == (0, 0)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("scaler", [False, True])
@pytest.mark.parametrize(
    "fault",
    [{"loss": 1e6}, {"inputs": 255}, {"inputs": torch.nan}, {"targets": torch.nan}],
    ids=str,
)
def test_bad_steps_leave_weights_and_optimizer_as_they_were(optimizer, scaler, fault):
    run = Run(optimizer, scaler=scaler).train(8)
    before = run.state()
    after = run.train(3, **fault).state()
    if scaler and "targets" in fault:  # the scaler's own skip, on statistics that are sound
        for state in before, after:
            state[0] = {k: v for k, v in state[0].items() if k.endswith(("weight", "bias"))}
    assert_same(after, before)
    assert not torch.equal(run.train().model[0].weight, before[0]["0.weight"])


def test_gradient_between_the_limits_is_clipped_to_30_times_the_usual():
    weight = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(weight.parameters(), 1)
    steps = trimnorm.StepGuard(weight, optimizer)
    for gradient in [2.0] * 5 + [150.0]:
        before, weight.weight.grad = weight.weight.item(), torch.tensor([[gradient]])
        optimizer.step()
    assert before - weight.weight.item() == pytest.approx(60)
    assert str(steps).endswith("step 6 clipped: the gradient was 75 times the usual")


@pytest.mark.parametrize("fault", [{"loss": 1e4}, {"inputs": 255}], ids=str)
@pytest.mark.parametrize("momentum", [0.1, 0.01, None])
def test_forty_bad_batches_are_outlasted_and_a_lasting_change_is_followed(fault, momentum):
    run = Run("adam", norm=lambda c: nn.BatchNorm1d(c, momentum=momentum)).train(10)
    assert run.train(40, **fault).steps.skipped == 40
    assert 50 <= run.train(60, **fault).steps.skipped <= 60


def test_first_skip_warns_and_all_are_listed():
    run = Run().train(10)
    with pytest.warns(UserWarning, match="skipped step 11: the batch's variance") as caught:
        run.train(3, inputs=255).train(2).train(targets=torch.nan)
    assert len(caught) == 1
    first, second, third = str(run.steps).splitlines()
    assert first == "StepGuard: 16 steps, 0 clipped, 4 skipped."
    assert second.startswith("  steps 11 to 13 skipped: the batch's variance was")
    assert third == "  step 16 skipped: the gradient was not finite"


@pytest.mark.parametrize(("optimizer", "scaler"), [("sgd", False), ("sgd", True), ("fused", True)])
@pytest.mark.parametrize("cause", ["inputs", "outputs", "gradients"])
def test_broken_run_raises_and_names_what_is_at_fault(optimizer, scaler, cause):
    run = Run(optimizer, scaler=scaler).train(2)
    if cause == "outputs":
        run.model[3].register_forward_hook(lambda layer, args, y: y * 1e30 * 1e30)
    fault = {"inputs": {"inputs": torch.nan}, "gradients": {"targets": torch.nan}}.get(cause, {})
    run.train(99, **fault)
    with pytest.raises(RuntimeError, match=f"100 steps in a row .*[Tt]he {cause}"):
        run.train(2, **fault)
    assert not run.model._forward_hooks


def test_broken_run_raises_under_a_scaler_though_the_first_parameter_is_unused():
    run = Run(guard=False, scaler=True)
    run.model.mask_token = nn.Parameter(torch.zeros(4))
    run.optimizer = OPTIMIZERS["sgd"](run.model.parameters())
    steps = trimnorm.StepGuard(run.model, run.optimizer)
    run.train(100, targets=torch.nan)
    assert str(steps).startswith("StepGuard: 99 steps")
    with pytest.raises(RuntimeError, match="100 steps in a row"):
        run.train(targets=torch.nan)


@pytest.mark.parametrize("closure", [None, lambda: 0])
def test_optimizer_that_calls_its_parents_step_is_judged_once(closure):
    class Subclass(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    run = Run(guard=False)  # making an SGD gives that class's step the hooks too
    optimizer = Subclass(run.model.parameters())
    trimnorm.StepGuard(run.model, optimizer)
    for _ in range(99):
        run.loss(targets=torch.nan).backward()
        optimizer.step(closure)
    run.loss(targets=torch.nan).backward()
    with pytest.raises(RuntimeError, match="StepGuard: 100 steps, 0 clipped, 100 skipped"):
        optimizer.step(closure)


def test_closure_is_judged_after_it_has_run():
    run = Run("adam").train(8)
    before = run.state()

    def closure():
        run.optimizer.zero_grad()
        loss = run.loss(inputs=255)
        loss.backward()
        return loss

    assert run.optimizer.step(closure) > 0
    run.optimizer.step(closure=closure)
    assert_same(run.state(), before)


def test_lbfgs_is_left_to_its_line_search():
    def fit(guard):
        run = Run(guard=False)
        optimizer = torch.optim.LBFGS(run.model.parameters(), 1, 3, line_search_fn="strong_wolfe")
        if guard:
            trimnorm.StepGuard(run.model, optimizer)

        def closure():
            optimizer.zero_grad()
            run.taken, loss = 0, run.loss()
            loss.backward()
            return loss

        for _ in range(8):
            optimizer.step(closure)
        return run.state()

    assert_same(fit(True), fit(False))


def test_resumed_run_makes_the_same_decisions_and_restores_the_loaded_statistics():
    run, file = Run().train(10).train(loss=1e6), io.BytesIO()
    run.steps.sound(torch.zeros(64), torch.randn(64))
    torch.save([part.state_dict() for part in (run.steps, run.model, run.optimizer)], file)
    resumed = Run()
    resumed.taken = run.taken
    states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for part, state in zip((resumed.steps, resumed.model, resumed.optimizer), states, strict=True):
        part.load_state_dict(state)
    for each in run, resumed:
        each.train(inputs=255).train(loss=1e6).train(2)
        assert len(each.steps.sound(torch.zeros(2), torch.tensor([-9999.0, 0]))[1]) == 1
    assert_same(resumed.state(), run.state())
    assert str(resumed.steps) == str(run.steps)


def test_statistics_that_were_estimated_anew_are_no_jump():
    run = Run().train(20)
    torch.optim.swa_utils.update_bn([torch.randn(32, 4) * 20], run.model)
    assert run.train().steps.skipped == 0


@pytest.mark.parametrize("scaler", [False, True])
def test_batches_out_of_scale_are_seen_without_running_statistics(scaler):
    run = Run(norm=nn.LayerNorm, scaler=scaler).train(10)
    before = run.state()
    assert_same(run.train(30, inputs=255).state(), before)
    assert run.train(60, inputs=255).steps.skipped == 50
    assert b"trimnorm" not in pickle.dumps(run.model)


@pytest.mark.slow
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
def test_model_still_compiles_to_one_graph(norm):
    run = Run(norm=norm)
    run.model.compile(backend="eager", fullgraph=True)
    assert run.train(8).train(loss=1e6).steps.skipped == 1


def test_filtered_norms_are_restored_too():
    run = Run(norm=trimnorm.FilteredBatchNorm1d).train(8)
    before = run.state()
    assert_same(run.train(inputs=255).state(), before)


def test_sparse_gradients_are_judged():
    model = nn.Embedding(9, 2, sparse=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    steps = trimnorm.StepGuard(model, optimizer)
    for factor in 1, 1, 1, 1, 1, 50, 1e4:
        optimizer.zero_grad()
        (model(torch.tensor([1, 1, 2])).sum() * factor).backward()
        optimizer.step()
    assert (steps.clipped, steps.skipped) == (1, 1)


def test_guarded_model_pickles_without_trimnorm_and_remove_unhooks():
    run = Run().train(8)
    assert b"trimnorm" not in pickle.dumps(run.model)
    run.steps.remove()
    assert run.train(targets=torch.nan).model[0].weight.isnan().all()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm])
def test_copy_of_a_model_that_holds_its_guard_is_guarded_by_the_copy(clone, norm):
    run = Run(norm=norm).train(8)
    run.model.steps = run.steps  # as a LightningModule does
    twin = clone(run)
    assert_same(twin.train(inputs=255).state(), run.state())
    assert (twin.steps.skipped, run.steps.skipped) == (1, 0)
    run.steps.remove()
    assert clone(run).train(inputs=255).steps.skipped == 0


def test_arguments_in_the_wrong_order_and_a_foreign_state_are_refused():
    run = Run()
    with pytest.raises(UserError, match="a model and its optimizer"):
        trimnorm.StepGuard(run.optimizer, run.model)
    with pytest.raises(UserError, match="not a state"):
        run.steps.load_state_dict(run.optimizer.state_dict())
