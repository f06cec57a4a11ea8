import pytest

from trimnorm.common.code_digest import digest_code

NOTEBOOK = """
import functools, threading
from dataclasses import dataclass
import numpy as np
import torch
from torch import nn

EPS, UNUSED = 1e-3, 7
TABLE, ROWS = np.arange(6.0), torch.zeros(3, dtype=torch.bfloat16)
OTHERS = {"a", "b"}, torch.empty(0), threading.Lock(), nn.Linear(2, 2, device="meta")

@dataclass
class Options:
    power: int = 2

@functools.cache
def helper(x):
    return helper(x - 10) if x else 0

class Norm(nn.Module):
    @property
    def gain(self):
        return 5

    def forward(self, x):
        return [helper(x) + EPS for _ in OTHERS], TABLE, ROWS, Options()

def enclosing(shift):
    return lambda stock, size=4: Norm() if shift else nn.ReLU()

function = functools.partial(enclosing(11), scale=13)
"""


def digest(text, file="cell"):
    exec(compile(text, file, "exec"), scope := {"__name__": "__main__"})
    return digest_code(scope["function"])


def test_the_digest_outlasts_another_run_other_lines_and_what_is_not_named():
    moved = "# a comment\n\n" + NOTEBOOK.replace("1e-3, 7", "1e-3, 8")
    assert digest(moved, "another cell") == digest(NOTEBOOK)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("1e-3", "1e-4"),
        ("arange(6.0)", "arange(1.0, 7)"),
        ("zeros(3", "ones(3"),
        ('"b"', '"c"'),
        ("int = 2", "int = 3"),
        ("x - 10", "x + 10"),
        ("return 5", "return 6"),
        ("size=4", "size=5"),
        ("ReLU", "GELU"),
        ("(11)", "(12)"),
        ("=13", "=14"),
    ],
)
def test_an_edit_to_anything_that_the_function_reaches_changes_it(old, new):
    assert digest(NOTEBOOK.replace(old, new)) != digest(NOTEBOOK)
