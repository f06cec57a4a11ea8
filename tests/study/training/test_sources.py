"""Files that change while a sweep runs."""

import pytest
from PIL import Image

from tests.datasets.files import write_image_folders
from tests.study.studies import summarised, sweep
from trimnorm.errors import UserError
from trimnorm.study.training.trainer import Trainer

ROWS = """
import torch

def make(path):
    cache = path / "cache.pt"
    if not cache.exists():
        torch.save(torch.rand(16, 1, 8, 8), cache)
    return [[(image, index % 2) for index, image in enumerate(torch.load(cache))]] * 2
"""


def photos(tmp_path, side):
    write_image_folders(tmp_path / "photos", side)
    data = "data.name=", f"data.path={tmp_path / 'photos'}", "data.image_size=8", "data.workers=0"
    return *data, "seeds=[0, 1]"


def sweep_while_overwriting(tmp_path, monkeypatch, overrides):
    """In the first trial's second and last epoch. Returns a function that undoes it."""
    file, take_step = tmp_path / "photos/train/ant/0.png", Trainer.take_step
    original = file.read_bytes()

    def overwriting(trainer, batch, step):
        if step == 1:
            Image.new("RGB", (8, 8)).save(file)
        return take_step(trainer, batch, step)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "take_step", overwriting)
        with pytest.raises(UserError, match="changed while the sweep ran"):
            sweep(tmp_path, *overrides)
    return lambda: file.write_bytes(original)


@pytest.mark.parametrize(("side", "finished"), [(8, [0]), (72, [])], ids=["resident", "streamed"])
def test_no_result_of_new_images_is_filed_under_the_old(tmp_path, monkeypatch, side, finished):
    overrides = photos(tmp_path, side)
    _, _, undisturbed = sweep(tmp_path, *overrides, out="undisturbed")
    put_back = sweep_while_overwriting(tmp_path, monkeypatch, overrides)
    assert [trial["seed"] for trial in summarised(tmp_path / "out")] == finished
    put_back()
    assert sweep(tmp_path, *overrides)[2] == undisturbed


def test_a_function_may_fill_its_path_and_the_study_s_folder_may_lie_within(tmp_path):
    (tmp_path / "rows.py").write_text(ROWS)
    overrides = "data.name=rows:make", f"data.path={tmp_path}", "data.workers=0"
    code, _, (trial,) = sweep(tmp_path, *overrides)
    assert (code, trial["status"]) == (0, "finished")
    assert "0 of 1 trials to run" in sweep(tmp_path, *overrides)[1]
