"""A program or a command line written against the first release still means the same."""

import importlib

import pytest

from tests.release import interface
from tests.release.stored import V1, read_json

RELEASED = read_json(V1 / "interface.json")


@pytest.mark.parametrize(("name", "exported"), RELEASED["exported"].items())
def test_module_still_exports_its_names(name, exported):
    module = importlib.import_module(name)
    assert [key for key in exported if key in module.__all__ and hasattr(module, key)] == exported


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_function_still_takes_its_arguments(name):
    assert interface.breaks(RELEASED["signatures"][name], interface.parameters(name)) == []


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_command_still_takes_its_arguments_and_flags(name):
    assert interface.breaks(RELEASED["commands"][name], interface.commands()[name]) == []


def test_layers_and_records_still_have_their_attributes():
    now = interface.attributes()
    for kind, names in RELEASED["attributes"].items():
        assert set(names) <= set(now[kind]), kind


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (lambda a, b=1, *, c=2: None, []),
        (lambda a=0, b=1, new=3, *, newer=4, c=2: None, []),
        (lambda a, b=1: None, ["c is gone"]),
        (lambda a, renamed=1, *, c=2: None, ["b is gone"]),
        (lambda a, /, b=1, *, c=2: None, ["a is gone", "a/ is new and has no default"]),
        (lambda a, c=2, b=1: None, ["b has moved"]),
        (lambda a, *, b=1, c=2: None, ["b has moved"]),
        (lambda a, b=1, *, c=3: None, ["c has changed its default"]),
        (lambda a, b, *, c=2: None, ["b has changed its default"]),
        (lambda a, b=1, *, c=2, new: None, ["new is new and has no default"]),
    ],
)
def test_additions_pass_and_other_changes_do_not(monkeypatch, later, expected):
    def described(function):
        monkeypatch.setattr(interface, "example", function, raising=False)
        return interface.parameters(f"{interface.__name__}.example")

    assert interface.breaks(described(lambda a, b=1, *, c=2: None), described(later)) == expected
