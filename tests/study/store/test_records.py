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
        ("study.json", '"trials"', '"trails"', "trials: Field required"),
        ("study.json", '"description"', '"about"', "description: Field required"),
        ("study.json", '"swept"', '"swep"', "swept: Field required"),
        ("study.json", '"batch_size"', '"batchsize"', "train.batchsize: Unexpected"),
        ("study.json", '"seed": 0', '"seed": "0"', "seed: Input should be a valid integer"),
        ("study.json", '"figures"', '"figure"', "paper.figure: Unexpected"),
        ("study.json", "80.0", '"80%"', "top1: Input should be a valid number"),
        ("trial.json", '"status"', '"state"', "state: Unexpected"),
        ("trial.json", '"finished"', '"done"', "status: Input should be"),
        ("trial.json", '"metrics"', '"metric"', "metric: Unexpected"),
        ("trial.json", '"top1"', '"top_1"', "'top1' at step 100, which trial.json lacks"),
        ("metrics.jsonl", '"loss"', '"los"', "line 1: train.loss: Field required"),
        ("metrics.jsonl", '"epoch"', '"epochs"', "line 1: train.epoch: Field required"),
        ("metrics.jsonl", '"eval"', '"evaluation"', "line 26: Input tag 'evaluation'"),
        ("metrics.jsonl", '"step": 8', '"step": "8"', "line 2: train.step: Input should be"),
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


def test_a_metric_may_be_absent_from_the_lines_that_an_earlier_release_wrote(folder):
    (path,) = folder.rglob("trial.json")
    path.write_text(path.read_text().replace('"top1"', '"mae": 0.5, "top1"'))
    assert load_study(folder).trials[0].metrics["mae"] == 0.5
