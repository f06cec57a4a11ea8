import linecache
import os
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch

from trimnorm.common.code_digest import digest_code, note_run
from trimnorm.common.user_code import UserFunction, function_objects, reference_to
from trimnorm.errors import UserError

NOTEBOOK = """
import functools, re, threading
from dataclasses import dataclass
import numpy as np
import torch
from torch import nn

EPS, UNUSED, CALLS = 1e-3, 7, []
TABLE, ROWS = np.arange(6.0), torch.zeros(3, dtype=torch.bfloat16)
OTHERS = {"a", "b"}, torch.empty(0), threading.Lock(), nn.Linear(2, 2, device="meta")
SLICE, SPARSE = torch.ones(3, 3)[:1, 0], torch.ones(1, 1).to_sparse()
PATTERN = re.compile("x+")

@dataclass
class Options:
    power: int = 2

@functools.cache
def helper(x):
    return helper(x - 10) if x else 0

class Norm(nn.Module):
    def __init__(self):
        super().__init__()

    @property
    def gain(self):
        return 5

    @staticmethod
    @torch.no_grad()
    def shift():
        return torch.relu(ROWS) - 3

    def forward(self, x):
        return [helper(x) + EPS for _ in OTHERS], TABLE, PATTERN, Options(), SLICE, SPARSE, plain

def plain(): pass
plain.cutoff = 17

def enclosing(shift):
    return lambda stock, size=4, scale=1: CALLS.append(stock) or (Norm() if shift else nn.ReLU())

function = functools.partial(enclosing(11), scale=13)
"""
_cells = count()


def code_of(function):
    with function_objects():
        return digest_code(UserFunction("norm", reference_to(function, "norm"), Path()))


def define(text, with_source=True):
    name = f"<cell {next(_cells)}>"
    if with_source:  # as IPython does
        linecache.cache[name] = len(text), None, text.splitlines(True), name
    exec(compile(text, name, "exec"), scope := {"__name__": "__main__"})
    return scope["function"]


def digest(text, with_source):
    return code_of(define(text, with_source)).digest


@pytest.mark.parametrize("with_source", [True, False])
def test_the_digest_outlasts_another_run_other_lines_and_what_is_not_named(with_source):
    moved = "# a comment\n\n" + NOTEBOOK.replace("1e-3, 7", "1e-3, 8")
    assert digest(moved, with_source) == digest(NOTEBOOK, with_source)


@pytest.mark.parametrize("with_source", [True, False])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("1e-3", "1e-4"),
        ("arange(6.0)", "arange(1.0, 7)"),
        ("zeros(3", "ones(3"),
        ('"b"', '"c"'),
        ("x+", "y+"),
        ("int = 2", "int = 3"),
        ("x - 10", "x + 10"),
        ("return 5", "return 6"),
        ("- 3", "- 4"),
        ("relu", "tanh"),
        ("size=4", "size=5"),
        ("ReLU", "GELU"),
        ("(11)", "(12)"),
        ("=13", "=14"),
        ("= 17", "= 18"),
    ],
)
def test_an_edit_to_anything_that_the_function_reaches_changes_it(old, new, with_source):
    assert digest(NOTEBOOK.replace(old, new), with_source) != digest(NOTEBOOK, with_source)


def test_two_lambdas_of_one_line_stay_apart():
    first, second = define("function = (lambda: 1), (lambda: 2)")
    assert code_of(first).digest != code_of(second).digest


def test_what_a_function_does_to_its_own_globals_makes_no_new_code():
    before = code_of(function := define(NOTEBOOK))
    function("a layer")
    note_run([before])
    assert code_of(function).digest == before.digest


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_callable_whose_code_cannot_be_read_is_refused():
    function = define("def function(x): return traced(x)")
    function.__globals__["traced"] = torch.jit.trace(lambda x: x + 1, torch.ones(1))
    with pytest.raises(UserError, match="define it in a module"):
        code_of(function)


@pytest.mark.slow
def test_the_digest_is_the_same_in_another_process():
    program = f"from {__name__} import *; print(digest(NOTEBOOK, True))"
    root, seed = Path(__file__).parents[2], {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output(
        [sys.executable, "-c", program], cwd=root, env=os.environ | seed, text=True
    )
    assert printed.strip() == digest(NOTEBOOK, True)
