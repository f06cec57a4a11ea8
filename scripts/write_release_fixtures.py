"""Write tests/release/v1/, the files of the first release that every later one must open.

    git worktree add --detach ../release 0bb2c4b
    PYTHONPATH=../release/src python -m scripts.write_release_fixtures

Its one input is the study.toml in that folder.
"""

import copy
import json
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

import trimnorm
from tests.release import command, interface, models
from tests.release.stored import V1

RELEASE = "0bb2c4bd31222058555aee11dc672ca468b3bdec"
# The second trial's third step: neither at an epoch's end nor at an evaluation.
INTERRUPTED_AT_STEP = 8 + 3
DOCUMENTED = [
    "trimnorm.functional.filtered_batch_norm",
    "trimnorm.formats.analysis.best_std",
    "trimnorm.formats.analysis.fit_gaussian",
    "trimnorm.inspection.inspect",
    "trimnorm.inspection.watch",
    "trimnorm.inspection.Inspection.load",
    "trimnorm.inspection.Inspection.save",
    "trimnorm.inspection.Inspection.to_dict",
    "trimnorm.inspection.Watcher.label",
    "trimnorm.inspection.Watcher.result",
    "trimnorm.FilteredBatchNorm2d.forward",
    "trimnorm.SyncFilteredBatchNorm.forward",
    "trimnorm.FilteredGroupNorm.forward",
]


def require_release():
    source = Path(trimnorm.__file__).parent

    def git(*arguments):
        return subprocess.run(["git", "-C", source, *arguments], capture_output=True, text=True)

    if git("rev-parse", "HEAD").stdout.strip() != RELEASE or git("status", "-s", ".").stdout:
        sys.exit(f"{source} is not commit {RELEASE[:7]}, unchanged. Run it so:\n\n{__doc__}")


def write_json(name, content):
    (V1 / name).write_text(f"{json.dumps(content, indent=1)}\n")


def pack(folder):
    """Archive the folder, as if it had been written on another machine and moved here."""
    neutral = {str(folder.parent): "/elsewhere", platform.platform(): "Linux"}
    with tarfile.open(V1 / f"{folder.name}.tar.xz", "w:xz") as archive:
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


def write_models(folder):
    folder.mkdir()
    for name, case in models.CASES.items():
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
            "activations": models.activations(model),
            "status": [vars(record) for record in trimnorm.status(model)],
            "eval": models.evaluate(model, x),
            "step": models.train_step(model, x),
            "reverted activations": models.activations(reverted),
            "reverted eval": models.evaluate(reverted, x),
            "converted activations": models.activations(converted),
            "converted step": models.train_step(converted, x),
        }
        torch.save(expected, folder / f"{name}.expected.pt")
    pack(folder)


def write_inspections():
    torch.manual_seed(0)
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.ReLU())
    batches = [(torch.randn(4, 3, 6, 6), torch.arange(4) % 2) for _ in range(10)]
    batches[8][0][1, :, 2, 3] = 200
    trimnorm.inspect(model, batches).save(V1 / "inspection.json")
    with trimnorm.watch(model, every=4) as watcher:
        for x, labels in batches:
            watcher.label(labels)
            models.train_step(model, x)
    assert [spike.step for spike in watcher.spikes] == [8]
    watcher.result().save(V1 / "watcher.json")


def write_studies(scratch):
    study = shutil.copy(V1 / "study.toml", scratch)
    assert command.sweep(study, scratch / "finished").exit_code == 0
    stopped = command.sweep(study, scratch / "interrupted", ctrl_c_at_step=INTERRUPTED_AT_STEP)
    assert stopped.exit_code == 130
    pack(scratch / "finished")
    pack(scratch / "interrupted")


def write_presets():
    # The release's own internals, since its command names a trial's folder only by running it.
    # isort: off
    from trimnorm.study.identity import assign_folders
    from trimnorm.study.plan import plan_study
    from trimnorm.study.presets import preset_names, preset_text
    from trimnorm.study.source import read_source
    # isort: on

    def folders(name):
        if "fashion-mnist-small" not in preset_text(name):
            return None  # its folders are named after data that is not here
        return [trial.folder for trial in assign_folders(plan_study(read_source(name))).trials]

    write_json("presets.json", {name: folders(name) for name in preset_names()})
    (V1 / "quickstart.toml").write_text(preset_text("quickstart"), encoding="utf-8")


def write_interface():
    modules = trimnorm, trimnorm.formats, trimnorm.inspection
    functions = [
        f"{module.__name__}.{name}"
        for module in modules[:2]
        for name in module.__all__
        if callable(getattr(module, name))
    ]
    content = {
        "exported": {module.__name__: module.__all__ for module in modules},
        "signatures": {name: interface.parameters(name) for name in functions + DOCUMENTED},
        "attributes": interface.attributes(),
        "commands": interface.commands(),
    }
    write_json("interface.json", content)


if __name__ == "__main__":
    require_release()
    warnings.filterwarnings("ignore", models.ADVICE)
    with tempfile.TemporaryDirectory() as scratch:
        write_models(Path(scratch, "models"))
        write_studies(Path(scratch))
    write_inspections()
    write_presets()
    write_interface()
