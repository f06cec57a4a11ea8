import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn
from torchvision import models

from tests.datasets.files import noise
from trimnorm.datasets import DataInfo
from trimnorm.errors import UserError
from trimnorm.models import ModelConfig, build_model, load_pretrained, weights_files


def small_cnn(base, classes=10, **keys):
    info = DataInfo("classification", classes, (3, 16, 16), 8, 8)
    return build_model(ModelConfig(**keys), info, base)


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def save_from_ddp(state, path):
    torch.save({"epoch": 3, "model": {f"module.{k}": v for k, v in state.items()}}, path)


@pytest.mark.parametrize(
    ("name", "save"), [("w.pt", torch.save), ("w.pth", save_from_ddp), ("w.safetensors", save_file)]
)
def test_weights_load_from_files_as_people_save_them(tmp_path, name, save):
    state = small_cnn(tmp_path).state_dict()
    save(state, tmp_path / name)
    assert same(small_cnn(tmp_path, weights=name).state_dict(), state)


@pytest.mark.parametrize(
    "head", [nn.Linear(64, 10), nn.Sequential(nn.Dropout(), nn.Linear(64, 4)), nn.Identity()]
)
def test_only_the_last_layer_is_new_where_the_weights_have_another(tmp_path, head):
    trained = small_cnn(tmp_path)
    trained.fc = head
    torch.save(trained.state_dict(), tmp_path / "w.pt")
    model = small_cnn(tmp_path, classes=4, weights="w.pt")
    assert same(model[:-1].state_dict(), trained[:-1].state_dict())
    assert model.fc.out_features == 4


def test_both_heads_of_a_distilled_model_are_new_for_other_classes(tmp_path):
    name, args = "deit_tiny_distilled_patch16_224", {"depth": 1}
    trained = timm.create_model(name, **args)
    torch.save(trained.state_dict(), tmp_path / "w.pt")
    model = small_cnn(tmp_path, classes=4, name=f"timm/{name}", args=args, weights="w.pt")
    assert same(model.blocks.state_dict(), trained.blocks.state_dict())


def test_a_model_to_inspect_never_gets_a_random_head(tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\ndef make(): return nn.Sequential(nn.Linear(2, 3))"
    )
    torch.save(nn.Sequential(nn.Linear(2, 5)).state_dict(), tmp_path / "w.pt")
    with pytest.raises(UserError, match="do not fit"):
        load_pretrained("net:make", "w.pt", tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda base: small_cnn(base, width=2).state_dict(), r'"conv1.weight" is \[32, 3, 3, 3\]'),
        (lambda base: small_cnn(base)[1:].state_dict(), 'they lack "conv1.weight"'),
        (lambda base: small_cnn(base, name="lenet5").state_dict(), "the model has no"),
        (small_cnn, "would run code"),
        (lambda base: [1, 2], "holds no state dict"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, content, message):
    torch.save(content(tmp_path), tmp_path / "w.pt")
    with pytest.raises(UserError, match=message):
        small_cnn(tmp_path, weights="w.pt")


def test_only_a_file_of_weights_is_listed_for_the_study_to_digest(tmp_path):
    (tmp_path / "w.pt").touch()
    assert weights_files(ModelConfig(weights="w.pt"), tmp_path) == [tmp_path / "w.pt"]
    assert weights_files(ModelConfig("resnet18", weights="DEFAULT"), tmp_path) == []


def test_a_detectors_backbone_starts_from_a_classifier(tmp_path):
    classifier = models.resnet18()
    torch.save(classifier.state_dict(), tmp_path / "w.pt")
    config = ModelConfig("mask-rcnn-slim", backbone_weights="w.pt")
    detector = build_model(config, DataInfo("detection", 3, None, 8, 8), tmp_path)
    assert config.pretrained
    assert same(detector.backbone.body.layer4.state_dict(), classifier.layer4.state_dict())


def test_a_torchvision_name_brings_its_default_weights_and_preprocessing(monkeypatch):
    published = models.ShuffleNet_V2_X0_5_Weights.DEFAULT
    state = models.shufflenet_v2_x0_5().state_dict()
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    model, preprocess = load_pretrained("shufflenet_v2_x0_5")
    image = Image.fromarray(noise(40, 50, 3))
    assert same(model.state_dict(), state)
    assert not model.training
    assert torch.equal(preprocess(image), published.transforms()(image))


def test_a_failed_download_is_the_users_to_fix(monkeypatch):
    def offline(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", offline)
    with pytest.raises(UserError, match=r"no network.*give a file"):
        load_pretrained("shufflenet_v2_x0_5")


def test_a_timm_model_from_a_file_has_its_class_count_and_timms_preprocessing(tmp_path):
    stock = timm.create_model("test_resnet", num_classes=5).eval()
    torch.save(stock.state_dict(), tmp_path / "w.pt")
    model, preprocess = load_pretrained("timm/test_resnet", "w.pt", tmp_path)
    image = Image.fromarray(noise(40, 50, 3))
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(stock))(image)
    assert torch.equal(model(preprocess(image)[None]), stock(expected[None]))


def test_a_tagged_timm_name_is_pretrained_unless_told_otherwise():
    assert ModelConfig("resnet18.a1_in1k").start_weights == "timm/resnet18.a1_in1k"
    assert not ModelConfig("timm/resnet18.a1_in1k", weights="none").pretrained
    assert not ModelConfig("lab.net:make").pretrained


def test_a_users_function_may_return_its_preprocessing(tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef make(): return torch.nn.Dropout(), len")
    model, preprocess = load_pretrained("net:make", base=tmp_path)
    assert (model.training, preprocess) == (False, len)
