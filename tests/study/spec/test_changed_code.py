"""Changed code never shares a result, and a module is imported once."""

import functools
import importlib
import sys

import pytest

import trimnorm
from tests.study import own
from tests.study.own import MINE, WORST
from trimnorm.errors import UserError
from trimnorm.study.spec.identity import assign_folders

NORM = "import blocks\ndef layer(stock): return blocks.build(stock.num_features)"
BLOCKS = "from torch import nn\nfrom constants import EPS\nbuild = lambda n: nn.LayerNorm(n, EPS)"


@pytest.fixture(autouse=True)
def _modules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    own.write(tmp_path, norm=NORM, blocks=BLOCKS, constants="EPS = 0.1", helper="VALUE = 1")
    own.restart(tmp_path)
    yield
    own.restart(tmp_path)


def folders(tmp_path, *overrides, **modules):
    return [t.folder for t in assign_folders(own.plan(tmp_path, *overrides, **modules)).trials]


def test_an_edit_to_an_imported_module_trains_its_arms_anew_until_it_is_undone(tmp_path):
    _, (control, before) = own.sweep(tmp_path, MINE)
    told, (same, after) = own.sweep(tmp_path, MINE, constants="EPS = 0.25")
    assert "1 of 2 trials to run" in told
    assert (same.folder, same.metrics) == (control.folder, control.metrics)
    assert after.metrics != before.metrics
    told, (_, again) = own.sweep(tmp_path, MINE, constants="EPS = 0.1")
    assert "0 of 2 trials to run" in told
    assert again.metrics == before.metrics


@pytest.mark.parametrize(
    "use",
    [
        "import helper; return helper.VALUE",
        "from helper import VALUE; return VALUE",
        "return __import__('importlib').import_module('hel' + 'per').VALUE",
    ],
)
def test_a_module_that_a_metric_imports_as_it_runs_counts_too(tmp_path, use):
    own.write(tmp_path, metric=f"def worst(outputs, targets):\n    {use}")
    for value in 1, 2:
        _, (trial,) = own.sweep(tmp_path, WORST, helper=f"VALUE = {value}")
        assert trial.metrics["worst"] == value


def test_a_package_is_followed_through_relative_imports(tmp_path):
    (tmp_path / "pack" / "inner").mkdir(parents=True)
    (tmp_path / "pack" / "__init__.py").write_text("")
    (tmp_path / "pack" / "unused.py").write_text("")
    (tmp_path / "pack" / "inner" / "sizes.py").write_text("EPS = 0.1")
    (tmp_path / "pack" / "norms.py").write_text("from .inner import sizes\nlayer = id")
    arm = "arms.mine.norm=pack.norms:layer"
    before = folders(tmp_path, arm)
    (tmp_path / "pack" / "unused.py").write_text("print()")
    assert folders(tmp_path, arm) == before
    (tmp_path / "pack" / "inner" / "sizes.py").write_text("EPS = 0.2")
    own.restart(tmp_path)
    assert folders(tmp_path, arm)[1] != before[1]


def test_a_copy_with_other_line_endings_is_the_same_code(tmp_path):
    (copy := tmp_path / "copy").mkdir()
    for file in tmp_path.glob("*.py"):
        (copy / file.name).write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert folders(tmp_path, MINE) == folders(copy, MINE)


def test_a_module_that_the_caller_imported_keeps_its_state_and_its_classes(tmp_path):
    text = "CALLS = []\nclass Mark: pass\ndef worst(*_):\n    CALLS.append(Mark())\n    return 1"
    path = own.write(tmp_path, metric=text)
    metric = importlib.import_module("metric")
    kind, metric.CALLS[:] = metric.Mark, ["mine"]
    with own.without_report():
        trimnorm.sweep(path, overrides=[WORST], device="cpu")
    assert metric.CALLS[0] == "mine"
    assert isinstance(metric.CALLS[-1], kind)


@pytest.mark.parametrize("caches", [False, True], ids=["without .pyc", "with .pyc"])
@pytest.mark.parametrize(
    ("name", "old", "new"), [("constants", "0.1", "0.25"), ("norm", "features)", "features * 1)")]
)
def test_a_module_edited_since_the_caller_imported_it_is_refused(
    tmp_path, monkeypatch, caches, name, old, new
):
    monkeypatch.setattr(sys, "dont_write_bytecode", not caches)
    importlib.import_module("norm")
    file = tmp_path / f"{name}.py"
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(UserError, match=rf"{name}\.py has changed since it was imported"):
        own.sweep(tmp_path, MINE)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("swept", [True, False])
def test_the_reloads_that_the_refusal_names_give_the_result_of_a_new_process(tmp_path, swept):
    if swept:
        own.sweep(tmp_path, MINE)
    importlib.import_module("norm")
    (tmp_path / "constants.py").write_text("EPS = 0.25")
    for names in "constants, then on blocks", "blocks":
        with pytest.raises(UserError, match=f"importlib.reload on {names}$"):
            own.sweep(tmp_path, MINE)
        importlib.reload(sys.modules[names.partition(",")[0]])
    reloaded = folders(tmp_path, MINE)
    own.restart(tmp_path)
    assert folders(tmp_path, MINE) == reloaded


PARTS_OF_A_MODULE = """
import enum, torch
from torch import nn

EPS, ROOT = 0.1, __file__
SCALE = 1 / 255
KIND = nn.ReLU
SIZES = {"hidden": 8}
FILLED = {"a": 1}
FILLED["root"] = ROOT
COUNT = 0
ROWS = torch.utils.data.TensorDataset(torch.ones(1))
BOTH = ROWS + ROWS

class Level(enum.IntEnum):
    LOW = 1

class Block(nn.Module):
    gain = 2

    def __private(self): pass

    @staticmethod
    def shift(): return 3

    pass

@torch.no_grad()
def scaled(x, power=4, *, floor=5):
    global COUNT
    COUNT += 1
    return x * 6

def layer(stock): return stock
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("255", "256"),
        ("ReLU", "GELU"),
        ("gain = 2", "gain = 3"),
        ("return 3", "return 4"),
        ("\n    pass", "\n    def forward(self, x): return x"),
        ("power=4", "power=5"),
        ("floor=5", "floor=6"),
        ("x * 6", "x * 7"),
    ],
)
def test_an_edit_is_refused_although_no_bytecode_shows_it(tmp_path, monkeypatch, old, new):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    own.write(tmp_path, norm=PARTS_OF_A_MODULE)
    importlib.import_module("norm")
    (tmp_path / "norm.py").write_text(PARTS_OF_A_MODULE.replace(old, new))
    with pytest.raises(UserError, match=r"norm\.py has changed since it was imported"):
        folders(tmp_path, MINE)


def test_a_module_that_is_in_use_but_unedited_is_the_same_code_anywhere(tmp_path):
    (copy := tmp_path / "copy").mkdir()
    own.write(tmp_path, norm=PARTS_OF_A_MODULE)
    importlib.import_module("norm").scaled(1)
    assert folders(tmp_path, MINE) == folders(copy, MINE, norm=PARTS_OF_A_MODULE)


@pytest.mark.parametrize(
    "change", ["SCALE = 1", "SIZES['hidden'] = 9", "Block.gain = 3", "layer = lambda stock: stock"]
)
def test_what_the_caller_sets_in_a_module_makes_other_trials(tmp_path, change):
    before = folders(tmp_path, MINE, norm=PARTS_OF_A_MODULE)
    exec(f"norm.{change}", {"__name__": "__main__", "norm": sys.modules["norm"]})
    assert folders(tmp_path, MINE)[1] != before[1]


def test_an_upgrade_of_torch_does_not_change_a_study_that_names_its_loss(tmp_path):
    (trial,) = assign_folders(own.plan(tmp_path)).trials
    assert list(trial.files) == [str((tmp_path / "parts.py").resolve())]


def test_what_a_module_draws_on_import_neither_varies_nor_shifts_a_trial(tmp_path):
    drawing = (
        own.PARTS.replace("generator=torch.Generator().manual_seed(0)", "") + "\nX = torch.rand(4)"
    )
    drawing = drawing.replace("x.sum(1,", "(x * X).sum(1,")
    first, second = (own.sweep(tmp_path, parts=drawing)[1] for _ in range(2))
    assert first == second


def test_an_edit_during_the_sweep_stops_it_before_the_next_trial(tmp_path):
    editing = "\n    open('helper.py', 'w').write('VALUE = 2')\n    return helper.VALUE"
    with pytest.raises(UserError, match=r"helper\.py changed while the sweep ran"):
        own.sweep(tmp_path, WORST, metric=f"import helper\ndef worst(*_):{editing}")
    own.assert_untrained(tmp_path)


def test_a_notebooks_function_is_followed_to_the_modules_that_it_uses(tmp_path, capsys):
    for eps, count in (0.1, 2), (0.1, 0), (0.25, 1):
        own.write(tmp_path, constants=f"EPS = {eps}")
        exec(own.PARTS + NORM, cell := {"__name__": "__main__"})
        mine = {"norm": functools.partial(cell["layer"])}
        study = {
            "data": {"name": cell["data"]},
            "model": {"name": cell["network"], "loss": "torch.nn.functional:mse_loss"},
            "arms": {"control": {"norm": "stock"}, "mine": mine},
        }
        with own.without_report():
            trimnorm.sweep(study, device="cpu")
        assert f"{count} of 2 trials to run" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ({"norm": "1 / 0"}, r"cannot be imported: ZeroDivisionError.*norm\.py, line 1"),
        ({"norm": "def layer(:"}, r"cannot be imported: SyntaxError.*norm\.py, line 1"),
        ({"parts": own.PARTS + "\ndef data(): open('absent.csv')"}, r"raised FileNotF.*parts\.py"),
    ],
)
def test_code_that_fails_before_any_trial_is_named_with_its_line(tmp_path, modules, message):
    with pytest.raises(UserError, match=message):
        own.sweep(tmp_path, MINE, **modules)
