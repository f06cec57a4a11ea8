import math
from collections import namedtuple

import numpy as np
import pytest
import torch

from trimnorm.common.replica import Replica
from trimnorm.common.user_code import function_objects, reference_to
from trimnorm.errors import UserError
from trimnorm.tasks.own_metrics import MetricError, OwnMetrics

ROWS = torch.arange(5.0)


def score(functions, batches):
    with function_objects():
        own = OwnMetrics({name: reference_to(f, name) for name, f in functions.items()}, None)
    for batch in batches:
        own.add_batch(*batch)
    return own.take(Replica(torch.device("cpu")))


@pytest.mark.parametrize("three", [3, 3.0, np.float32(3), np.array([3]), torch.tensor([[3]])])
def test_any_single_number_becomes_a_float(three):
    (value,) = score({"m": lambda o, t: three}, [(ROWS, ROWS)]).values()
    assert (value, type(value)) == (3, float)


def test_batches_are_joined_through_tuples_dicts_and_text():
    Heads, seen = namedtuple("Heads", "main extra"), []

    def batch(rows):
        targets = {"y": rows.long(), "site": [f"site {row:g}" for row in rows]}
        return Heads(rows.bfloat16().squeeze(), None), targets

    score({"m": lambda *given: seen.extend(given) or 0}, map(batch, ROWS.split(2)))
    outputs, targets = seen
    torch.testing.assert_close((outputs.main, targets["y"]), (ROWS, ROWS.long()))
    assert targets["site"] == [f"site {row}" for row in range(5)]


def test_a_metric_that_works_in_place_spoils_no_other():
    functions = {"first": lambda o, t: o.zero_().sum(), "second": lambda o, t: o.sum()}
    assert score(functions, [(ROWS, ROWS)]) == {"first": 0, "second": 10}


def test_a_metric_that_broadcasts_is_refused_and_one_that_squeezes_is_not():
    batches = [(ROWS[:, None] + 1, ROWS)]
    assert score({"m": lambda o, t: (o[:, 0] - t).abs().mean()}, batches) == {"m": 1}
    assert score({"m": lambda o, t: (o.numpy().ravel() - t.numpy()).max()}, batches) == {"m": 1}
    for wrong in lambda o, t: (o - t).abs().mean(), lambda o, t: abs(o.numpy() - t.numpy()).mean():
        with pytest.raises(UserError, match=r"shape \(5, 1\) with targets of shape \(5,\)"):
            score({"m": wrong}, batches)


def test_an_error_is_the_model_s_only_if_its_outputs_are_not_finite():
    assert math.isnan(score({"m": lambda o, t: o[9]}, [(ROWS / 0, ROWS)])["m"])
    with pytest.raises(MetricError, match="IndexError"):
        score({"m": lambda o, t: o[9]}, [(ROWS, ROWS)])
