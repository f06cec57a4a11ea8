import pytest

from tests.study.reporting.samples import arm, save, summary
from trimnorm.errors import UserError
from trimnorm.study.store.records import load_study

PAPER = {"source": "Jang", "figures": [{"arm": "control", "metrics": {"top1": 80.0}}]}


@pytest.fixture
def folder(tmp_path):
    return save(summary(arm("control", [80]), paper=PAPER), tmp_path)


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("study.json", '"trials"', '"trails"', "'trials' is missing"),
        ("study.json", '"description"', '"about"', "'description' is missing"),
        ("study.json", '"swept"', '"swep"', "'swept' is missing"),
        ("study.json", '"batch_size"', '"batchsize"', "'batchsize' should be 'batch_size'"),
        ("study.json", '"seed": 0', '"seed": "0"', "seed cannot be '0'"),
        ("study.json", '"figures"', '"figure"', "'figure' should be 'figures'"),
        ("study.json", "80.0", '"80%"', "top1 cannot be '80%'"),
        ("trial.json", '"status"', '"state"', "'status'"),
        ("trial.json", '"finished"', '"done"', "status cannot be 'done'"),
        ("trial.json", '"metrics"', '"metric"', "'metric' should be 'metrics'"),
        ("trial.json", '"top1"', '"top_1"', "trial.json has 'top_1'"),
        ("metrics.jsonl", '"loss"', '"los"', "line 1: the key 'los' should be 'loss'"),
        ("metrics.jsonl", '"epoch"', '"epochs"', "line 1: the key 'epochs' should be 'epoch'"),
        ("metrics.jsonl", '"eval"', '"evaluation"', "line 26: its kind"),
        ("metrics.jsonl", '"step": 8', '"step": "8"', "line 2: step cannot be '8'"),
        ("metrics.jsonl", '"top1"', '"top_1"', "'top_1' at step 100"),
    ],
)
def test_a_wrong_key_or_value_is_named_with_its_file(folder, name, old, new, cause):
    (path,) = folder.rglob(name)
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(UserError, match=cause) as refusal:
        load_study(folder)
    assert name in str(refusal.value)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.rstrip(),
        lambda text: f"{text}\n \n",
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    ],
    ids=["no last newline", "blank lines", "Notepad"],
)
def test_files_that_an_editor_has_saved_read_the_same(folder, resave):
    expected = load_study(folder)
    for path in folder.rglob("*.json*"):
        path.write_bytes(resave(path.read_text()).encode())
    assert load_study(folder) == expected


def test_a_key_of_a_later_release_is_ignored(folder):
    expected = load_study(folder)
    for path in folder.rglob("*.json"):
        path.write_text(path.read_text().replace('"lr"', '"lr2": 1, "lr"'))
    assert load_study(folder) == expected


def test_a_metric_may_be_absent_from_the_lines_that_an_earlier_release_wrote(folder):
    (path,) = folder.rglob("trial.json")
    path.write_text(path.read_text().replace('"top1"', '"mae": 0.5, "top1"'))
    assert load_study(folder).trials[0].metrics["mae"] == 0.5
