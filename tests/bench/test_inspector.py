from itertools import accumulate, cycle

from trimnorm.bench.inspector import inspection_cost, watching_cost


def clock(plain, other):
    """Makes each plain run and each other run, in turn, seem to take this long."""
    return accumulate(cycle([0, plain, 0, other])).__next__


def test_costs_are_the_inspectors_time_over_the_plain_time():
    tiny = {"batch_size": 2, "size": 32, "repeats": 1}
    assert inspection_cost(batches=1, clock=clock(2, 5), **tiny) == 2.5
    assert watching_cost(every=2, clock=clock(10, 11), **tiny) == 1.1
