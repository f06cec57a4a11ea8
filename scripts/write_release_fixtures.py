"""Write tests/release/v1-extended/, the files of commit 3876164 that later releases must open.

    git worktree add --detach ../release 3876164
    PYTHONPATH=../release/src:../release python scripts/write_release_fixtures.py

It runs on that commit's source and test helpers. Its inputs are the .toml and .py files in the
fixtures' folder. This script as of 3876164 wrote tests/release/v1/, with commit 0bb2c4b.
"""

import copy
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
import warnings
from contextlib import nullcontext
from pathlib import Path

import torch
import torchvision
from torch import nn

import trimnorm
from tests.release import command, models

RELEASE = "3876164"
FIXTURES = Path(__file__).resolve().parents[1] / "tests" / "release" / "v1-extended"


def require_release():
    source = Path(trimnorm.__file__).parent

    def git(*arguments):
        return subprocess.run(["git", "-C", source, *arguments], capture_output=True, text=True)

    if not git("rev-parse", "HEAD").stdout.startswith(RELEASE) or git("status", "-s", ".").stdout:
        sys.exit(f"{source} is not commit {RELEASE}, unchanged. Run it so:\n\n{__doc__}")


def pack(folder):
    """Archive the folder, as if it had been written on another machine and moved here."""
    neutral = {str(folder.parent): "/elsewhere", platform.platform(): "Linux"}
    with tarfile.open(FIXTURES / f"{folder.name}.tar.xz", "w:xz") as archive:
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            content = path.read_bytes()
            for own, other in neutral.items():
                assert path.suffix != ".pt" or own.encode() not in content
                content = content.replace(own.encode(), other.encode())
            path.write_bytes(content)
            entry = tarfile.TarInfo(path.relative_to(folder).as_posix())
            entry.size = len(content)
            with path.open("rb") as file:
                archive.addfile(entry, file)


def batch():
    x = torch.randn(6, 4, 4, 4)
    x[0, :, 1, 2] += 9
    return x


def stem():
    """torchvision's ResNet, of which only the stem is left."""
    model = torchvision.models.resnet18()
    model.conv1, model.bn1, model.fc = models.conv(), nn.BatchNorm2d(4), nn.Linear(4, 2)
    model.layer1 = model.layer2 = model.layer3 = model.layer4 = nn.Identity()
    return model


def write_models(folder):
    folder.mkdir()
    cases = models.CASES | {
        "torchvision-stem": models.Case(stem, models.FUSE),
        "few-channels-group": models.Case(models.chain, {"groups": 32}),
    }
    for name, case in cases.items():
        torch.manual_seed(0)
        model, x = case.build(), batch()
        with trimnorm.watch(model) if name == "saved-while-watched" else nullcontext():
            for _ in range(3):
                models.train_step(model, batch())
            torch.save(model, folder / f"{name}.whole.pt")
        torch.save(model.state_dict(), folder / f"{name}.state.pt")
        reverted = models.revert(copy.deepcopy(model))
        converted = case.convert(copy.deepcopy(reverted))
        expected = {
            "input": x,
            "activations": models.activations(model, x),
            "status": [vars(record) for record in trimnorm.status(model)],
            "eval": models.evaluate(model, x),
            "step": models.train_step(model, x),
            "reverted activations": models.activations(reverted, x),
            "reverted eval": models.evaluate(reverted, x),
            "converted activations": models.activations(converted, x),
            "converted step": models.train_step(converted, x),
        }
        torch.save(expected, folder / f"{name}.expected.pt")
    pack(folder)


def write_guards(folder):
    """Guarded models, with what they made of a sound batch and of one with two bad samples."""
    folder.mkdir()
    cases = {
        "images": (
            lambda: [trimnorm.SampleGuard(), trimnorm.convert(models.chain(), fuse=True)],
            lambda: torch.randn(16, 4, 4, 4) + 0.5,
        ),
        "table": (
            lambda: [trimnorm.SampleGuard(channels=3), nn.BatchNorm1d(3), nn.Linear(3, 2)],
            lambda: torch.randn(32, 3) * torch.tensor([0.1, 1, 50]) + torch.tensor([0, 5, 300]),
        ),
        "traces": (
            lambda: [trimnorm.SampleGuard(8, channel_dim=-1), nn.Linear(2, 2)],
            lambda: torch.randn(16, 10, 2),
        ),
        "untaught": (
            lambda: [trimnorm.SampleGuard(), nn.Linear(3, 2)],
            lambda: torch.randn(8, 3),
        ),
    }
    for name, (layers, sound) in cases.items():
        torch.manual_seed(0)
        model = nn.Sequential(*layers())
        for _ in range(0 if name == "untaught" else 5):
            model(sound())
        x = sound()
        bad = x.clone()
        bad[1] *= 1000
        bad[2].view(-1)[0] = torch.nan
        repaired = model.eval()[0](bad)
        flagged = model[0].flagged
        model.train()
        torch.save(model, folder / f"{name}.whole.pt")
        torch.save(model.state_dict(), folder / f"{name}.state.pt")
        expected = {
            "status": [vars(record) for record in trimnorm.status(model).guards],
            "input": x,
            "eval": models.evaluate(model, x),
            "bad input": bad,
            "repaired": repaired,
            "flagged": flagged,
        }
        torch.save(expected, folder / f"{name}.expected.pt")
    pack(folder)


def write_results(folder):
    """An inspection, a watcher's and a sensitivity, each as JSON and as it printed."""
    folder.mkdir()
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten(), nn.Linear(72, 4)
    )
    batches = [(torch.randn(4, 3, 6, 6), torch.arange(4) % 2) for _ in range(10)]
    results = {"sensitivity": trimnorm.sensitivity(model, batches, activations="int4")}
    batches[8][0][1, :, 2, 3] = 200
    batches[9][0][2] /= 1000
    results["inspection"] = trimnorm.inspect(model, batches)
    with trimnorm.watch(model, every=4) as watcher:
        for x, labels in batches:
            watcher.label(labels)
            models.train_step(model, x)
    assert watcher.spikes
    results["watcher"] = watcher.result()
    for name, result in results.items():
        result.save(folder / f"{name}.json")
        (folder / f"{name}.txt").write_text(str(result), encoding="utf-8")
    assert results["inspection"].to_dict()["suspects"]
    results["inspection"].save(folder / "suspects.csv")
    pack(folder)


def write_studies(scratch):
    study = shutil.copy(FIXTURES / "study.toml", scratch)
    shutil.copy(FIXTURES / "own.py", scratch)
    assert command.sweep(study, scratch / "finished").exit_code == 0
    pack(scratch / "finished")
    # A trial has 8 steps. These stop one of each of three arms between its evaluations.
    for name, trial in {"interrupted": 1, "interrupted-guard": 2, "interrupted-own": 3}.items():
        assert command.sweep(study, scratch / name, ctrl_c_at_step=8 * trial + 3).exit_code == 130
        pack(scratch / name)


def write_table_study(scratch):
    study = shutil.copy(FIXTURES / "table.toml", scratch)
    shutil.copy(FIXTURES / "table.py", scratch)
    (scratch / "labels.txt").write_text("01" * 40)
    assert command.sweep(study, scratch / "table").exit_code == 0
    pack(scratch / "table")


if __name__ == "__main__":
    require_release()
    warnings.filterwarnings("ignore", models.ADVICE)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_models(Path(scratch, "models"))
        write_guards(Path(scratch, "guards"))
        write_results(Path(scratch, "results"))
        write_studies(Path(scratch))
        write_table_study(Path(scratch))
