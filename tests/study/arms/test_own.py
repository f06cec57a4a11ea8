import re
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.study import own, studies
from tests.study.own import MINE, NORM
from trimnorm.common.replica import Replica
from trimnorm.errors import UserError
from trimnorm.study.arms.norms import apply_norm
from trimnorm.study.schema import NormConfig
from trimnorm.study.spec.identity import assign_folders
from trimnorm.study.training.trained import load_trained
from trimnorm.study.training.trainer import Trainer

CPU = Replica(torch.device("cpu"))


def norm(body):
    return f"import torch\nfrom torch import nn\n\ndef layer(stock):\n    {body}\n"


def test_lists_in_args_make_arms_that_get_those_arguments(tmp_path, monkeypatch):
    _, (_, *mine) = own.sweep(tmp_path, MINE, "arms.mine.args.eps=[1e-5, 0.5]")
    assert [trial.label for trial in mine] == ["mine eps=1e-05", "mine eps=0.5"]
    assert mine[1].folder.startswith("mine-eps0.5-seed0-")
    monkeypatch.chdir(tmp_path)
    models = [load_trained(tmp_path / "out" / trial.folder)[0] for trial in mine]
    assert [(type(m[1]), m[1].eps) for m in models] == [(nn.LayerNorm, 1e-5), (nn.LayerNorm, 0.5)]


def test_a_function_that_draws_numbers_and_keeps_the_stock_layer_trains_as_stock(tmp_path):
    _, (control, mine) = own.sweep(tmp_path, MINE, norm=norm("torch.rand(9); return stock"))
    assert mine.weights_sha256 == control.weights_sha256


def test_a_layer_with_random_weights_repeats_and_leaves_the_others_paired(tmp_path):
    text = norm("stock.weight.data.zero_(); return nn.Linear(8, 8)")
    control, mine = own.plan(tmp_path, MINE, norm=text).trials
    stock, first, second = (Trainer(trial, CPU) for trial in (control, mine, mine))
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)
    for index in 0, 3:
        assert torch.equal(first.model[index].weight, stock.model[index].weight)
    assert torch.equal(next(first.batches(0)).inputs, next(stock.batches(0)).inputs)
    assert stock.model[1].weight.all()


def test_editing_the_norm_renames_its_own_trials_alone(tmp_path):
    before = assign_folders(own.plan(tmp_path, MINE)).trials
    after = assign_folders(own.plan(tmp_path, MINE, norm=NORM.replace("1e-5", "1e-4"))).trials
    assert [a.folder == b.folder for a, b in zip(before, after, strict=True)] == [True, False]


def test_rounding_and_diagnostics_find_the_layer(tmp_path):
    overrides = "train.activation_format=float8_e4m3fn", "train.diagnostics=[gamma]"
    _, (_, mine) = own.sweep(tmp_path, MINE, *overrides)
    assert mine.history[0]["gamma"] == {"1": 1}
    output = Trainer(mine, CPU).model[1](torch.randn(5, 8))
    assert torch.equal(output, output.to(torch.float8_e4m3fn).float())


def test_a_stopped_trial_goes_on_to_the_same_bits(tmp_path, monkeypatch):
    (tmp_path / "kept.py").write_text(norm("return nn.Sequential(nn.Conv2d(4, 4, 1), stock)"))
    overrides = *studies.FAULTY, "arms.control.norm=kept:layer"
    unbroken = studies.train(tmp_path, *overrides, out="unbroken")
    monkeypatch.setenv("FAULT", "raise@6")
    assert studies.train(tmp_path, *overrides).status == "failed"
    monkeypatch.delenv("FAULT")
    assert studies.train(tmp_path, *overrides).weights_sha256 == unbroken.weights_sha256


def test_the_activation_within_a_norm_of_timm_runs_once(tmp_path):
    layers = pytest.importorskip("timm.layers")
    (tmp_path / "same.py").write_text(norm("return stock"))
    model, x = nn.Sequential(layers.BatchNormAct2d(3, act_layer=nn.SiLU)), torch.randn(4, 3, 2, 2)
    expected = model(x)
    apply_norm(model, NormConfig("same:layer"), base=tmp_path)
    assert torch.equal(model(x), expected)


def test_a_model_without_batch_norms_is_refused():
    with pytest.raises(UserError, match="this one has none"):
        apply_norm(nn.Linear(2, 2), NormConfig("torch.nn:Identity"), base=Path())


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        (norm("stock.eps = 1"), [], "returned None, not an nn.Module"),
        (norm("return nn.Identity"), [], "returned a class"),
        (norm("return nn.LazyBatchNorm1d()"), [], "a lazy layer"),
        (NORM, ["arms.mine.args.epsilon=1"], "unexpected keyword argument 'epsilon'"),
        (NORM, ["arms.mine.norm=nrom:layer"], 'arms.mine.norm "nrom:layer": no module'),
        (
            norm("return nn.InstanceNorm1d(8, track_running_stats=True)"),
            ["train.update_bn=true"],
            "would miss those of your InstanceNorm1d",
        ),
    ],
)
def test_a_faulty_norm_is_refused_before_any_training(tmp_path, text, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        own.sweep(tmp_path, MINE, *overrides, norm=text)
    own.assert_untrained(tmp_path)


def test_a_function_that_changes_nothing_or_ignores_its_args_is_pointed_out(tmp_path):
    told, _ = own.sweep(tmp_path, MINE, "arms.mine.args={eps=[0.1, 1]}")
    assert "the same losses" not in told
    idle = "def layer(stock, eps): return stock"
    told, _ = own.sweep(tmp_path, MINE, "arms.mine.args={eps=[0.1, 1]}", norm=idle)
    assert "“control”, “mine eps=0.1” and “mine eps=1” gave the same losses" in told


def test_a_list_of_tables_is_labelled_by_its_keys(tmp_path):
    trials = own.plan(tmp_path, MINE, "arms.mine.args=[{a=1, b=true}, {a=2}]").trials
    assert [trial.label for trial in trials[1:]] == ["mine args.a=1 args.b=true", "mine args.a=2"]


@pytest.mark.parametrize("values", ["[1, 1.0]", "[1, '1']"])
def test_two_arms_that_a_report_would_pool_are_refused(tmp_path, values):
    with pytest.raises(UserError, match='second arm labelled "mine eps=1"'):
        own.plan(tmp_path, MINE, f"arms.mine.args={{eps={values}}}")
