import pytest
import torch
from torch import nn
from torchvision import models

from tests.datasets.files import write_coco
from trimnorm.datasets import Batch, Data, DataConfig, DataInfo, load_data
from trimnorm.errors import UserError
from trimnorm.models import ModelConfig, build_model, check_model
from trimnorm.tasks import Regression, build_task


def images(shape, classes=7):
    return DataInfo("classification", classes, shape, 8, 8)


def task(config, info, base, targets=None):
    return build_task(
        config, Data(info, None, None, DataConfig(), example=Batch(None, targets)), base
    )


def norms(model):
    return [
        layer for layer in model.modules() if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d)
    ]


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 33, 40)])
@pytest.mark.parametrize(
    ("config", "norm_count"),
    [
        (ModelConfig("small-cnn"), 3),
        (ModelConfig("small-cnn", head="flatten", width=0.5), 3),
        (ModelConfig("lenet5"), 4),
        (ModelConfig("resnet18", width=0.1), 20),
        (ModelConfig("resnet18-32", width=0.1), 20),
        (ModelConfig("vgg16", width=0.05), 13),
        (ModelConfig("vgg16-32", width=0.05), 13),
        (ModelConfig("shufflenet_v2_x0_5"), 56),
        (ModelConfig("timm/test_resnet"), 15),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_each_classifier_trains_every_parameter(tmp_path, config, norm_count, shape):
    model = build_model(config, images(shape), tmp_path)
    batch = Batch(torch.randn(3, *shape), torch.tensor([0, 6, 2]))
    task(config, images(shape), tmp_path).loss(model, batch).backward()
    assert model(batch.inputs).shape == (3, 7)
    assert len(norms(model)) == norm_count
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_resnet18_computes_what_torchvisions_does(tmp_path):
    stock = models.resnet18(num_classes=7)
    ours = build_model(ModelConfig("resnet18"), images((3, 64, 64)), tmp_path)
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(2, 3, 64, 64)
    assert torch.equal(ours(x), stock(x))


@pytest.mark.parametrize(
    ("name", "info", "stock"),
    [
        ("vgg16", images((3, 224, 224), 1000), models.vgg16_bn),
        (
            "mask-rcnn",
            DataInfo("detection", 91, None, 8, 8),
            lambda: models.detection.maskrcnn_resnet50_fpn(weights_backbone=None),
        ),
    ],
)
def test_full_models_have_torchvisions_tensors_all_trainable(tmp_path, name, info, stock):
    def shapes(model):
        return {key: tensor.shape for key, tensor in model.state_dict().items()}

    with torch.device("meta"):
        ours = build_model(ModelConfig(name), info, tmp_path)
        assert shapes(ours) == shapes(stock())
    assert all(parameter.requires_grad for parameter in ours.parameters())


def test_a_training_step_of_the_slim_detector_reaches_every_norm(tmp_path):
    write_coco(tmp_path)
    data = load_data(DataConfig(path=".", image_size=48, workers=0), tmp_path)
    config = ModelConfig("mask-rcnn-slim", args={"box_batch_size_per_image": 4})
    model = build_model(config, data.info, tmp_path)
    batch = next(data.train_batches(2, seed=0, epoch=0))
    build_task(config, data, tmp_path).loss(model, batch).backward()
    assert len(norms(model)) == 20
    assert all(norm.weight.grad.any() and norm.running_mean.any() for norm in norms(model))


@pytest.mark.parametrize(
    ("keys", "task", "message"),
    [
        ({"name": "resnet-18"}, None, 'did you mean "resnet18"'),
        ({"name": "timm/efficientnet_b00"}, None, 'did you mean "timm/efficientnet_b0"'),
        ({"name": "lenet5", "width": 2}, None, "model.width does not apply"),
        ({"name": "resnet18", "head": "pool"}, None, "model.head does not apply"),
        ({"name": "mask-rcnn"}, "classification", "needs COCO data"),
        ({"name": "resnet18"}, "detection", 'needs "mask-rcnn"'),
        ({"name": "mask-rcnn", "args": {"minsize": 1}}, None, 'did you mean "min_size"'),
        ({"name": "mask-rcnn", "args": {"min_size": "big"}}, None, "must be a number"),
        ({"name": "resnet50", "weights": "IMAGENET1K_V22"}, None, 'did you mean "IMAGENET1K_V2"'),
        ({"name": "resnet18", "weights": "timm/resnet18.a1_in1"}, None, "resnet18.a1_in1k"),
        ({"name": "resnet18", "weights": "DEFAULT", "width": 0.5}, None, "has width 1"),
        ({"weights": "DEFAULT"}, None, "has no named weights"),
        ({"weights": "gone.pt"}, None, r"there is no \S+gone\.pt"),
        ({"loss": "nowhere:loss"}, None, 'no module "nowhere"'),
    ],
)
def test_a_wrong_table_is_refused_with_the_remedy(tmp_path, keys, task, message):
    with pytest.raises(UserError, match=message):
        check_model(ModelConfig(**keys), tmp_path, task)


def test_an_image_model_refuses_rows(tmp_path):
    with pytest.raises(UserError, match=r"inputs are \(5,\)"):
        build_model(ModelConfig(), images((5,)), tmp_path)


def test_a_users_model_gets_the_class_count_and_its_args(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\ndef make(num_classes, inputs): return torch.nn.Linear(inputs, num_classes)"
    )
    model = build_model(ModelConfig("net:make", args={"inputs": 5}), images((5,)), tmp_path)
    assert model.weight.shape == (7, 5)


@pytest.mark.parametrize("loss", ["torch.nn.functional:l1_loss", "torch.nn:L1Loss"])
def test_regression_needs_and_takes_a_loss_of_its_own(tmp_path, loss):
    info, batch = images((2,), None), Batch(torch.ones(3, 2), torch.full((3, 2), 4.0))
    regression = task(ModelConfig(loss=loss), info, tmp_path, batch.targets)
    assert isinstance(regression, Regression)
    assert regression.loss(nn.Identity(), batch) == 3
    with pytest.raises(UserError, match=r"name your own as model\.loss"):
        task(ModelConfig(), info, tmp_path, batch.targets).loss(nn.Identity(), batch)


@pytest.mark.parametrize("channels", [1, 4])
def test_a_timm_model_takes_the_channels_that_its_args_name(tmp_path, channels):
    config = ModelConfig("timm/test_resnet", args={"in_chans": channels})
    model = build_model(config, images((channels, 32, 32)), tmp_path)
    assert model(torch.zeros(2, channels, 32, 32)).shape == (2, 7)
