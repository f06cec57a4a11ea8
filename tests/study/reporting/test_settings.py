from tests.study.reporting.samples import summary, trial
from trimnorm.study.reporting.settings import setup


def shown(**arms):
    empty = {"data": {}, "model": {}, "train": {}, "norm": {"norm": "stock"}}
    trials = [trial(name, 0, status="pending", config=empty | own) for name, own in arms.items()]
    return {name.text: values.text for name, values in setup(summary(trials)).rows}


def test_a_users_data_and_model_show_no_key_that_they_do_not_read():
    rows = shown(
        a={"data": {"name": "my:data", "args": {"flip": False}}, "model": {"name": "my:net"}}
    )
    assert rows["[data]"] == "name=my:data, args.flip=false"
    assert rows["[model]"] == "name=my:net"
    assert rows["[arms.a]"] == "norm=stock"
    assert not any(key in rows["[train]"] for key in ("decay_at", "calibration", "round_", "false"))


def test_keys_appear_where_they_applied():
    data = {"name": "mnist", "augment": False, "corrupt_fraction": 0.1, "corrupt_kind": "nan"}
    rows = shown(a={"data": data, "train": {"schedule": "step", "update_bn": True, "tf32": True}})
    assert rows["[data]"] == "name=mnist, augment=false, corrupt_fraction=0.1, corrupt_kind=nan"
    assert rows["[model]"] == "name=small-cnn, width=1"
    assert all(key in rows["[train]"] for key in ("decay_at=", "calibration_batches=", "update_bn"))
    assert "tf32" not in rows["[train]"]  # no trial ran on a GPU


def test_what_the_arms_do_not_share_is_listed_with_each():
    norm = {"norm": "my:norm", "args": {"eps": 0.01}}
    rows = shown(a={}, b={"norm": norm, "train": {"lr": 1.0, "guard": True}})
    assert "lr=" not in rows["[train]"]
    assert rows["[arms.a]"] == "norm=stock, lr=0.05"
    assert rows["[arms.b]"] == "norm=my:norm, args.eps=0.01, lr=1, guard=true"
