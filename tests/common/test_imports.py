import importlib
import importlib.util
import sys
from importlib.machinery import SourceFileLoader

import pytest

from trimnorm.common.imports import when_imported


@pytest.fixture
def seen(tmp_path, monkeypatch):
    (tmp_path / "awaited_tool.py").write_text("TABLE = 'whole'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    yield []
    sys.modules.pop("awaited_tool", None)


def test_actions_run_once_the_module_is_whole_whichever_came_first(seen):
    def wait():
        when_imported("awaited_tool", lambda: seen.append(sys.modules["awaited_tool"].TABLE))

    wait(), wait()
    assert importlib.util.find_spec("awaited_tool").loader.get_source("awaited_tool")
    assert seen == []
    importlib.import_module("awaited_tool")
    assert seen == ["whole"] * 2
    wait()
    assert seen == ["whole"] * 3


def test_missing_module_is_still_missing(seen):
    when_imported("absent_tool", seen.clear)
    with pytest.raises(ModuleNotFoundError, match="absent_tool"):
        importlib.import_module("absent_tool")


def test_failing_action_leaves_the_import_whole_and_the_loader_its_own(seen):
    when_imported("awaited_tool", lambda: sys.modules["awaited_tool"].RENAMED_TABLE)
    with pytest.warns(UserWarning, match="awaited_tool will not recognise.*RENAMED_TABLE"):
        module = importlib.import_module("awaited_tool")
    assert module.TABLE == "whole"
    assert type(module.__loader__) is type(module.__spec__.loader) is SourceFileLoader
