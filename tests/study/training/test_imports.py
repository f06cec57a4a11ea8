import functools
import importlib
import sys

import pytest

import trimnorm
from tests.study import own
from tests.study.own import MINE

NORM = "import blocks\ndef layer(stock): return blocks.build(stock.num_features)"
BLOCKS = "from torch import nn\nfrom constants import EPS\nbuild = lambda n: nn.LayerNorm(n, EPS)"
WARNING = "1 trial of arms.mine ran an earlier version of constants.py,"


@pytest.fixture(autouse=True)
def _modules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    own.write(tmp_path, norm=NORM, blocks=BLOCKS, constants="EPS = 0.1")
    yield
    for name in "blocks", "constants", "norm", "parts":
        sys.modules.pop(name, None)


def test_an_edit_to_an_imported_module_is_told_until_it_is_undone(tmp_path):
    told, (control, mine) = own.sweep(tmp_path, MINE)
    assert "Warning" not in told
    assert (list(control.imports), list(mine.imports)) == ([], ["blocks.py", "constants.py"])
    told, _ = own.sweep(tmp_path, MINE, constants="EPS = 0.25")
    assert "0 of 2 trials to run" in told
    assert WARNING in told
    assert "Warning" not in own.sweep(tmp_path, MINE, constants="EPS = 0.1")[0]


def test_a_new_trial_counts_as_up_to_date_only_once_the_module_is_reloaded(tmp_path):
    own.sweep(tmp_path, MINE)
    assert WARNING in own.sweep(tmp_path, MINE, "seeds=[1]", constants="EPS = 0.25")[0]
    for name in "constants", "blocks":
        importlib.reload(sys.modules[name])
    assert "Warning" not in own.sweep(tmp_path, MINE, "seeds=[2]")[0]


def test_a_notebooks_function_is_followed_to_the_modules_that_it_uses(tmp_path, capsys):
    exec(own.PARTS + NORM, cell := {"__name__": "__main__"})
    study = {
        "data": {"name": cell["data"]},
        "model": {"name": cell["network"], "loss": "torch.nn.functional:mse_loss"},
        "arms": {"control": {"norm": "stock"}, "mine": {"norm": functools.partial(cell["layer"])}},
    }
    for eps, warned in (0.1, False), (0.25, True):
        own.write(tmp_path, constants=f"EPS = {eps}")
        with own.without_report():
            trimnorm.sweep(study, device="cpu")
        assert (WARNING in capsys.readouterr().out) == warned
