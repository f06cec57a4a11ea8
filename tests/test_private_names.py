"""torch's private names stay in `_torch.py`, so that a new torch breaks one file at most."""

import ast
import re
from pathlib import Path

import pytest

import trimnorm

PRIVATE = re.compile(r"_(?!_)\w+")
PUBLIC_IN_PYTHON = {"_asdict", "_field_defaults", "_fields", "_make", "_replace", "_exit"}
OF_TIMM = {"_NORM_TO_NORM_ACT_MAP", "_NORM_ACT_REQUIRES_ARG"}  # surgery/integrations.py


def defined_in(tree):
    """Its own private attributes, the methods that it overrides among them."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                yield name


def borrowed_in(tree, own):
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(attr=name, ctx=ast.Load()) if name not in own:
                yield from [name] if PRIVATE.fullmatch(name) else []
            case ast.ImportFrom(module=str(module), names=names):
                yield from private_in_torch(f"{module}.{alias.name}" for alias in names)
            case ast.alias(name=path) | ast.Constant(value=str(path)):
                yield from private_in_torch([path])


def private_in_torch(paths):
    return [path for path in paths if re.fullmatch(r"torch(\.\w+)*\._(?!_)[\w.]+", path)]


def test_no_other_file_uses_a_private_name_of_torch():
    package = Path(trimnorm.__file__).parent
    files = [path for path in package.rglob("*.py") if path != package / "_torch.py"]
    trees = {path: ast.parse(path.read_bytes()) for path in files}
    own = PUBLIC_IN_PYTHON.union(OF_TIMM, *map(defined_in, trees.values()))
    assert [(path, name) for path, tree in trees.items() for name in borrowed_in(tree, own)] == []


@pytest.mark.parametrize(
    "line",
    [
        "torch._C.anything()",
        "module._modules[name] = child",
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm",
        "'torch._dynamo' in sys.modules",
    ],
)
def test_the_scan_finds_each_way_to_reach_one(line):
    assert list(borrowed_in(ast.parse(line), set()))
