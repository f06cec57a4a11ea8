"""The recipes of docs/trainers.md, run as they are printed."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn

import trimnorm
from tests.surgery.models import ZOO, assert_close, filtered, images, trained
from trimnorm.errors import UserError

PAGE = Path(__file__).parents[2] / "docs" / "trainers.md"


@pytest.fixture
def run_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(heading, model):
        page = PAGE.read_text(encoding="utf-8")
        code = re.search(rf"^## {heading}\n.*?```python\n(.*?)```", page, re.S | re.M)[1]
        data = torch.utils.data.TensorDataset(images(8, 32), torch.arange(8) % 5)
        names = {"model": trained(model), "loader": torch.utils.data.DataLoader(data, 4)}
        exec(code, names)
        return names

    return run


def steps_filtered(model):
    return {layer.steps if layer.filtering else 0 for layer in trimnorm.status(model)}


def test_plain_loop_filters_at_every_step(run_recipe, capsys):
    assert steps_filtered(run_recipe("A plain loop", ZOO["torchvision-basic"]())["model"]) == {4}
    assert "Filtering: 6 of 6" in capsys.readouterr().out


def test_lightning_filters_and_its_checkpoint_loads(run_recipe, tmp_path):
    names = run_recipe("Lightning", ZOO["torchvision-basic"]())
    classifier, x = names["classifier"].cpu().eval(), images()
    assert steps_filtered(classifier) == {4}
    [checkpoint] = tmp_path.glob("checkpoints/*.ckpt")
    loaded = names["Classifier"].load_from_checkpoint(
        checkpoint, map_location="cpu", net=ZOO["torchvision-basic"]()
    )
    assert_close(loaded.eval().net(x), classifier.net(x))


def test_lightnings_own_sync_option_is_caught_though_its_steps_skip_forward():
    import lightning
    from lightning.pytorch.plugins import TorchSyncBatchNorm

    module = lightning.LightningModule()
    module.net = nn.Sequential(nn.BatchNorm2d(3))
    TorchSyncBatchNorm().apply(trimnorm.convert(module))
    with pytest.raises(UserError, match="sync=True"):
        module.net(images())


def test_timm_filters_and_its_average_reverts(run_recipe):
    names = run_recipe("timm", ZOO["timm-efficientnet"]())
    assert steps_filtered(names["model"]) == {2}
    assert not filtered(names["deployed"])
    ZOO["timm-efficientnet"]().load_state_dict(names["deployed"].state_dict())
    assert names["deployed"](images()).isfinite().all()
