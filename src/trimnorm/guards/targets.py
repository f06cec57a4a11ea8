"""Find the rows whose target is not finite, or lies beyond an empty gap from all the others.

A sound heavy tail is continuous, while a sentinel such as -9999 stands apart. So a value is judged
by the gap before it, and not by its distance from the median.
"""

import numpy as np
import torch
from torch import Tensor

HISTORY = 8192  # rows
MAX_COLUMNS = 64  # a row with more values, such as a depth map, counts as one column
GAP = 30.0
# Among fewer values off the median than this, gaps open by chance, and must be ten times as large.
FEW = 32


def target_columns(targets: Tensor) -> Tensor:
    """Return the values that are judged, as (rows, values, columns) in float64 on the CPU.

    A long row gives one column with two values, its least and its largest. Apart, each could be
    nearly constant, as an image's are, and would then say nothing of the targets' scale.
    """
    rows = targets.detach().reshape(len(targets), 1, -1)
    if rows.shape[2] > MAX_COLUMNS:
        rows = torch.stack([rows.amin(2), rows.amax(2)], 1)  # both keep a NaN
    return rows.cpu().double()


def sound_range(values: np.ndarray) -> tuple[float, float]:
    """Return the least and the largest of one column's values that no gap cuts off.

    On each side of the median, distances are followed outwards from their 75th percentile, up to
    the first that is `GAP` times the one before. They start no nearer than the middle one of the
    distances above zero, or a column that is mostly zero would lose all its other values.
    """
    values = np.sort(values)
    median = values[len(values) // 2]
    distances = np.sort(np.abs(values - median))
    positive = distances[distances > 0]
    if len(positive) < 4:
        return values[0], values[-1]
    start = max(distances[3 * (len(distances) - 1) // 4], positive[(len(positive) - 1) // 2])
    gap = GAP if len(positive) >= FEW else 10 * GAP
    ends = []
    for side in values[values <= median][::-1], values[values >= median]:
        outwards = np.maximum(np.abs(side - median), start)
        cuts = np.flatnonzero(outwards[1:] / gap > outwards[:-1])
        ends.append(side[cuts[0] if len(cuts) else -1])
    if 0 <= median <= 1:  # soft labels are mostly near 0, and then near 1 with nothing between
        return min(ends[0], 0), max(ends[1], 1)
    return ends[0], ends[1]


def judge_targets(columns: Tensor, history: Tensor) -> tuple[Tensor, Tensor]:
    """Judge a batch's rows together with the recent ones.

    Args:
        columns: the batch, from `target_columns`.
        history: the recent finite rows, oldest first.

    Returns:
        A bool for each row that is true where it is sound, and the history with the batch in it.
    """
    sound = columns.isfinite().all((1, 2))
    if not sound.any():
        return sound, history
    # Rows that stand apart stay in the history, so that a lasting change comes to be accepted.
    known = torch.cat([history, columns[sound]])
    ranges = [sound_range(column) for column in known.flatten(0, 1).numpy().T]
    least, largest = torch.tensor(ranges, dtype=torch.float64, device="cpu").T
    sound &= ((columns >= least) & (columns <= largest)).all((1, 2))
    return sound, known[-HISTORY:].clone()
