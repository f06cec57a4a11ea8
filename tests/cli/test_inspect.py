import csv
import json
import runpy
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import trimnorm
from trimnorm.cli import main

STUDY = """
name = "tiny"
seeds = [0]
[data]
name = "fashion-mnist-small"
train_limit = 20
val_limit = 10
[model]
name = "small-cnn"
width = 0.25
[train]
epochs = 1
batch_size = 10
[arms.control]
norm = "stock"
"""
OWN_MODEL = """
from torch import nn
from torchvision.transforms.functional import to_tensor

def build():
    return nn.Sequential(nn.BatchNorm2d(3)), to_tensor

def normalised():
    return nn.BatchNorm2d(3)

def half():
    return nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2)).half(), to_tensor

def grey():
    return nn.BatchNorm2d(1), to_tensor

def untransformed():
    return nn.BatchNorm2d(3), lambda image: image
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command beside `images`, of which `dogs/odd one.png` has a bright pixel."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "inspected_model.py").write_text(OWN_MODEL)
    random = np.random.default_rng(0)
    for name in ("cats/a.png", "cats/b.png", "dogs/c.png", "dogs/odd one.png"):
        pixels = random.integers(20, size=(16, 16), dtype=np.uint8)
        pixels[3, 4] += 200 * ("odd" in name)
        (tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "images" / name)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["trimnorm", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return run


def test_a_users_model_is_inspected_and_inputs_are_named_by_file(run, tmp_path):
    outs = "--out", "a.html", "--out", "a.json"
    code, said = run("inspect", "inspected_model:build", "--data", "images", *outs)
    assert code == 0
    assert "Outliers dominate" in said
    assert "dogs/odd one.png" in (tmp_path / "a.html").read_text()
    hit = json.loads((tmp_path / "a.json").read_text())["layers"][0]["top_inputs"][0]
    assert (hit["id"], hit["label"], hit["position"]) == ("dogs/odd one.png", "dogs", [3, 4])


@pytest.mark.parametrize("function", ["build", "normalised"])
def test_an_image_that_was_divided_by_255_is_named_in_a_csv(run, tmp_path, function):
    photos = np.random.default_rng(0).integers(256, size=(6, 224, 224), dtype=np.uint8)
    photos[4] //= 200
    (tmp_path / "photos").mkdir()
    for index, pixels in enumerate(photos):
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{index}.png")
    code, said = run("inspect", f"inspected_model:{function}", "--data", "photos", "--out", "a.csv")
    assert (code, "1 is too small" in said) == (0, True)
    rows = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert [(row["id"], row["reason"]) for row in rows] == [("4.png", "too small")]


def test_a_torchvision_name_brings_its_preprocessing(run, tmp_path):
    options = "--weights", "none", "--limit", 1, "--layers", "conv1.1", "--out", "a.json"
    assert run("inspect", "shufflenet_v2_x0_5", "--data", "images", *options)[0] == 0
    (layer,) = json.loads((tmp_path / "a.json").read_text())["layers"]
    assert layer["top_inputs"][0]["grid"] == [112, 112]


def test_a_trial_is_inspected_and_a_whole_study_points_to_one(run, tmp_path):
    (tmp_path / "tiny.toml").write_text(STUDY)
    assert run("sweep", "tiny.toml", "--out", "study")[0] == 0
    (trial,) = (path.parent for path in tmp_path.glob("study/*/trial.json"))
    code, said = run("inspect", trial, "--data", "images", "--out", "a.json")
    assert (code, "3 layers in eval mode, 4 inputs" in " ".join(said.split())) == (0, True)
    code, said = run("inspect", "study", "--data", "images")
    assert (code, trial.name in said) == (2, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--data", "nowhere"], "nowhere"),
        (["--data", "images", "--out", "a.txt"], ".html or a .json"),
        (["--data", "images", "--threshold", "0.5"], "greater than 1"),
        (["--data", "images", "--device", "tpu"], "not available"),
        (["--data", "images", "--simulate", "int88"], "int8"),
    ],
)
def test_a_mistake_exits_with_2(run, options, message):
    code, said = run("inspect", "inspected_model:build", *options)
    assert code == 2
    assert message in said


def test_a_half_precision_model_gets_images_of_its_own_type(run):
    assert run("inspect", "inspected_model:half", "--data", "images", "--out", "a.json")[0] == 0


@pytest.mark.parametrize(
    ("function", "message"),
    [("grey", "fails on a batch of shape (4, 3, 16, 16)"), ("untransformed", "return a tensor")],
)
def test_preprocessing_that_does_not_suit_the_model_exits_with_2(run, function, message):
    code, said = run("inspect", f"inspected_model:{function}", "--data", "images")
    assert (code, message in said) == (2, True)


OWN_DATA = """
import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

x = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))
x[41, 2] = -9999
y = (x[:, 0] > 0).long()
named = [(x[row], int(y[row]), f"patient {row}") for row in range(96)]

def model(outputs=2):
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, outputs))

class Stream(IterableDataset):
    def __iter__(self):
        return iter(named)

def dataset(): return TensorDataset(x, y)
def numbered(): return TensorDataset(x, y, torch.arange(96) + 1000)
def samples(): return named
def splits(): return named, TensorDataset(x[:8], y[:8])
def loader(): return DataLoader(named, 20, shuffle=True)
def stream(): return Stream()
def batches(): return x.split(48)
def labelled_batches(): return [(part, torch.zeros(48)) for part in x.split(48)]
def generator(): yield from x.numpy().reshape(3, 32, 8)
def tensor(): return x
def rows(): return list(x)
def columns(): return x, y
def nothing(): return None
def ragged(): return [(torch.zeros(size), 0) for size in (8, 9)]
def pictures(): return [(Image.new("RGB", (8, 8), shade), 0) for shade in range(4)]

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 2))

    def forward(self, tokens):
        return self.layers(tokens)

def token_batches(): return [{"tokens": torch.arange(8).view(2, 4)}] * 3
def token_samples(): return [{"tokens": torch.arange(4)}] * 5

class Stacking(nn.BatchNorm2d):
    def forward(self, images):
        return super().forward(torch.stack(list(images)))

def stacking(): return Stacking(3)
def listed_images():
    samples = [(torch.randn(3, 4, 4), {"boxes": torch.ones(1, 4)}) for _ in range(12)]
    return DataLoader(samples, 6, collate_fn=lambda batch: tuple(zip(*batch)))

class Signs(nn.Module):
    '''Always right about `sides`, in any format. It overwrites its input.'''

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 2, bias=False)
        self.fc.weight.data = torch.eye(8)[:1] * torch.tensor([[1.0], [-1.0]])

    def forward(self, rows, labels=None):
        return {"logits": self.fc(rows.neg_())}

sides = x.sign()
shuffled = DataLoader(TensorDataset(sides, y), 8, shuffle=True, generator=torch.Generator())
def reshuffled(): return shuffled
def stored_batches(): return list(zip(sides.split(8), y[:, None].split(8)))
def dicts(): return [{"rows": sides, "labels": y}]
def no_validation(): return dataset(), TensorDataset(x[:0], y[:0])
"""


@pytest.fixture
def own(run, tmp_path):
    """Inspects a small network on a table, whose row 41 holds a −9999."""
    (tmp_path / "inspected_table.py").write_text(OWN_DATA)

    def own(data, *options, model="inspected_table:model"):
        code, said = run(
            "inspect", model, *["--data", data] * bool(data), "--out", "a.json", *options
        )
        return said if code else json.loads((tmp_path / "a.json").read_text())

    return own


def suspects(record):
    return [suspect["id"] for suspect in record["suspects"]]


@pytest.mark.parametrize(
    ("function", "name"),
    [
        *[(f, "row 41") for f in ("dataset", "batches", "labelled_batches", "generator", "tensor")],
        ("rows", "row 41"),
        *[(f, "patient 41") for f in ("samples", "splits", "loader", "stream")],
        ("numbered", "1041"),
    ],
)
def test_a_users_function_gives_the_data_and_its_ids(own, function, name):
    record = own(f"inspected_table:{function}")
    assert (record["inputs"], suspects(record)) == (96, [name])
    assert own(f"inspected_table:{function}", "--limit", 50)["inputs"] == 50


@pytest.mark.parametrize("dtype", ["<f4", ">f8", "f2", "i2"])
@pytest.mark.parametrize("order", "CF")
def test_an_array_of_any_type_is_inspected_by_row(own, dtype, order):
    table = np.random.default_rng(0).normal(0, 20, (96, 8))
    table[41, 2] = -9999
    np.save("odd: name.npy", table.astype(dtype, order))
    assert suspects(own("odd: name.npy")) == ["row 41"]


@pytest.mark.parametrize("shape", [(5, 9, 9), (5, 9, 9, 1), (5, 9, 9, 3), (5, 3, 9, 9)])
def test_an_array_of_bytes_holds_pictures(own, shape):
    pixels = np.random.default_rng(0).integers(20, size=shape, dtype=np.uint8)
    pixels[(2, ..., 3, 4) if shape[-1] == 9 else (2, 3, 4)] = 255
    np.save("pictures.npy", pixels)
    hit = own("pictures.npy", model="inspected_model:build")["layers"][0]["top_inputs"][0]
    assert (hit["id"], hit["position"]) == ("row 2", [3, 4])


def test_a_dataset_of_pictures_gets_the_models_preprocessing(own):
    assert own("inspected_table:pictures", model="inspected_model:build")["inputs"] == 4


def test_tokens_stay_whole_numbers(own):
    np.save("tokens.npy", np.arange(8, dtype=np.uint8).reshape(2, 4))
    assert own("tokens.npy", model="inspected_table:Tagger")["inputs"] == 2
    assert own("inspected_table:token_batches", model="inspected_table:Tagger")["inputs"] == 6
    assert own("inspected_table:token_samples", model="inspected_table:Tagger")["inputs"] == 5


def test_a_limit_shortens_a_list_of_images_and_not_the_images(own):
    record = own("inspected_table:listed_images", "--limit", 8, model="inspected_table:stacking")
    assert (record["inputs"], list(record["layers"][0]["tensors"])) == (8, ["output"])
    assert record["layers"][0]["tensors"]["output"]["values"] == 8 * 3 * 4 * 4


@pytest.mark.parametrize("function", ["reshuffled", "stored_batches", "dicts"])
def test_simulate_compares_each_input_with_itself_and_its_own_label(run, own, function):
    options = "--data", f"inspected_table:{function}", "--simulate", "int8", "--out", "a.json"
    said = " ".join(run("inspect", "inspected_table:Signs", *options)[1].split())
    assert "unrounded 100.0% 100.0% int8, 1 layer 100.0% 100.0%" in said


def test_simulate_names_the_suspects_that_it_leaves_out(run, own):
    options = "--data", "inspected_table:samples", "--simulate", "int8", "--out", "a.json"
    said = run("inspect", "inspected_table:model", *options)[1]
    assert "Left out of the scales and the ranking as too large: patient 41." in said


def test_simulate_refuses_an_empty_validation_set(own):
    assert "no input to compare" in own("inspected_table:no_validation", "--simulate", "int8")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "add --data"),
        ("inspected_table:columns", "TensorDataset(x, y)"),
        ("inspected_table:nothing", "returned a NoneType"),
        ("inspected_table:ragged", "do not stack"),
        ("objects.npy", "cannot read"),
        ("cut.npy", "cannot read"),
        ("garbled.npy", "cannot read"),
        ("several.npz", "numpy.save"),
        ("words.npy", "expected real numbers"),
        ("empty.npy", "expected real numbers"),
        ("narrow.npy", "fails on a batch of shape (4, 7)"),
    ],
)
def test_data_that_cannot_be_used_is_refused_with_the_cause(own, tmp_path, data, message):
    arrays = {
        "objects": np.array([{}, {}]),
        "words": np.array([["a"]]),
        "empty": np.zeros((0, 8)),
        "narrow": np.zeros((4, 7)),
    }
    for name, array in arrays.items():
        np.save(name, array)
    np.savez("several", np.zeros((4, 8)))
    (tmp_path / "cut.npy").write_bytes((tmp_path / "narrow.npy").read_bytes()[:-8])
    (tmp_path / "garbled.npy").write_bytes((tmp_path / "cut.npy").read_bytes().replace(b"}", b" "))
    assert message in own(data)


def trial_of(run, tmp_path, study):
    (tmp_path / "tiny.toml").write_text(study)
    assert run("sweep", "tiny.toml", "--out", "study")[0] == 0
    (file,) = tmp_path.glob("study/*/trial.json")
    return file.parent


def test_a_trial_brings_its_own_images_with_the_faults_that_it_planted(run, own, tmp_path):
    trial = trial_of(run, tmp_path, STUDY.replace("[model]", "corrupt_fraction = 0.1\n[model]"))
    record = own("", model=trial)
    assert (record["inputs"], len(suspects(record))) == (20, 2)


def test_a_trial_brings_a_users_own_data(run, own, tmp_path):
    study = """
    data.name = "inspected_table:splits"
    model.name = "inspected_table:model"
    train.epochs = 1
    arms.control.norm = "stock"
    """
    trial = trial_of(run, tmp_path, study)
    assert suspects(own("", model=trial)) == ["patient 41"]
    assert "leave out --data" in own("images", model=trial)
    assert "On 8 validation inputs" in run("inspect", trial, "--simulate", "int8")[1]


SHADES = """
import torch
from torch import nn
from torchvision.transforms.functional import to_tensor

def build():
    # Picks the class whose number is nearest to the picture's shade over 20.
    centres = torch.arange(12) * 20 / 255
    linear = nn.Linear(3, 12)
    linear.weight.data = centres[:, None].repeat(1, 3) / 3
    linear.bias.data = -centres.square() / 2
    return nn.Sequential(nn.Flatten(), nn.BatchNorm1d(3, eps=1e-12), linear), to_tensor
"""


@pytest.mark.parametrize(
    ("folders", "note"),
    [
        (list("abcdefghijkl"), "sorted order"),
        ([str(number) for number in range(12)], "as class numbers"),
        (sorted(map(str, range(12))), "sorted order"),
        (["cats", "dogs"], "No top-1"),
    ],
)
def test_simulate_gives_top1_where_the_folders_tell_the_classes(run, tmp_path, folders, note):
    (tmp_path / "inspected_shades.py").write_text(SHADES)
    for number, folder in enumerate(folders):
        (tmp_path / "shades" / folder).mkdir(parents=True)
        Image.new("L", (1, 1), 20 * number).save(tmp_path / "shades" / folder / "a.png")
    options = "--data", "shades", "--simulate", "int4", "--out", "a.json", "--out", "a.csv"
    code, said = run("inspect", "inspected_shades:build", *options)
    assert (code, note in said) == (0, True)
    assert json.loads((tmp_path / "a-int4.json").read_text())["layers"][0]["name"] == "2"
    rows = {line.split()[0]: line.split() for line in said.splitlines() if "%" in line}
    if len(folders) == 12:
        model = runpy.run_path("inspected_shades.py")["build"]()[0].eval()
        x = (torch.arange(12) * 20 / 255).view(12, 1, 1, 1).repeat(1, 3, 1, 1)
        with trimnorm.simulate(model, [x], "int4", "int4"):
            right = (model(x).argmax(1) == torch.arange(12)).float().mean()
        assert right < 1
        assert (rows["unrounded"][1], rows["int4,"][-2]) == ("100.0%", f"{right:.1%}")
