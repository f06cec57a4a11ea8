import re

import pytest
import torch

from tests.study import own
from tests.study.own import MINE
from tests.study.studies import plan, trials
from trimnorm.common.replica import Replica
from trimnorm.errors import UserError
from trimnorm.study.training.trainer import Trainer


def test_each_list_in_args_is_swept_and_a_list_of_lists_passes_lists(tmp_path):
    args = "arms.mine.args={momentum = [0.1, 0.2], dims = [[2, 3]], mode = 'rms'}"
    _, *mine = plan(tmp_path, MINE, args).trials
    assert [trial.config.norm.args for trial in mine] == [
        {"momentum": momentum, "dims": [2, 3], "mode": "rms"} for momentum in (0.1, 0.2)
    ]
    assert mine[0].label == "mine args.momentum=0.1 dims=[2, 3]"
    assert mine[0].config.train.momentum == 0.9


def test_a_list_of_tables_varies_arguments_together(tmp_path):
    _, *mine = plan(tmp_path, MINE, "arms.mine.args=[{a = 1, b = 2}, {a = 3, b = 4}]").trials
    assert [trial.config.norm.args for trial in mine] == [{"a": 1, "b": 2}, {"a": 3, "b": 4}]


def test_an_arm_s_model_args_add_to_the_study_s(tmp_path):
    shared = "model.args={hidden = [8, 8], drop = 0, bias = true}"
    arm = "arms.b={norm = 'stock', model.args = {hidden = [4, 2], drop = [0.1, 0.2]}}"
    planned = own.plan(tmp_path, shared, arm).trials
    assert [tuple(trial.config.model.args.values()) for trial in planned] == [
        ([8, 8], 0, True),
        ([4, 2], 0.1, True),
        ([4, 2], 0.2, True),
    ]
    assert planned[1].label == "b model.args.drop=0.1"


@pytest.mark.parametrize("prefix", ["", "data."])
def test_an_arm_s_own_corruption_spoils_only_its_training_batches(tmp_path, prefix):
    arm = "arms.b.norm=stock", f"arms.b.{prefix}corrupt_fraction=0.25"
    cpu = Replica(torch.device("cpu"))
    clean, spoilt = (Trainer(t, cpu) for t in trials(tmp_path, "train.batch_size=64", *arm))
    same = next(clean.batches(0)).inputs == next(spoilt.batches(0)).inputs
    assert same.flatten(1).all(1).sum() == 48
    assert torch.equal(*(next(each.data.val_batches(64)).inputs for each in (clean, spoilt)))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["arms.mine.data.val_limit=9"], "must all be validated on the same samples"),
        (["arms.mine.image_size=9"], "must all be validated on the same samples"),
        (["arms.mine.data.args.noise=1"], "must all be validated on the same samples"),
        (["arms.mine.train_limit=9", "data.validate_on_train=true"], "change the validation set"),
        (["arms.mine.train_limit=9", "arms.mine.data.train_limit=8"], "sets train_limit twice"),
        (["arms.mine.data.train_limt=9"], 'did you mean "train_limit"'),
        (["arms.mine.model.width=2"], "may set only model.args"),
        (["arms.mine.corrupt_kind=nan"], "no sample is corrupted"),
        (["arms.mine.threshold=2"], "write args.threshold"),
        (["arms.mine.eps=2"], "write args.eps"),
        (["arms.control.args.eps=2"], 'args would be ignored by norm = "stock"'),
        (["arms.mine.args.eps=[]"], "to pass one, write [[]]"),
        (["arms.mine.args.eps=[1, 1]"], "args.eps lists 1 twice"),
        (["arms.mine.args.eps=[1, inf]"], "must be a finite number"),
        (["arms.mine.args=3"], "arms.mine.args must be a table"),
        (["train.sync_norm=true"], "set sync_norm = false in that arm"),
        (
            ["train.activation_format=bfloat16", "train.round_before_affine=true"],
            "set round_before_affine = false in that arm",
        ),
    ],
)
def test_a_mistake_in_an_arm_is_refused_with_the_reason(tmp_path, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        plan(tmp_path, MINE, *overrides)
