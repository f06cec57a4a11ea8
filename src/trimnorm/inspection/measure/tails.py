"""Each channel's moments and outliers, merged over batches in constant memory."""

import math

import numpy as np

from trimnorm.inspection.measure.passes import BatchTails
from trimnorm.inspection.measure.passes.reference import Z_BINS, Z_BINS_PER_UNIT, Z_LIMIT
from trimnorm.inspection.record import TailFigures, json_number, json_numbers, largest

FLOOR = 0.01  # the layers' default `variance_floor`


def gaussian_tail(threshold: float) -> float:
    """Return the share of a Gaussian beyond `threshold` deviations, on both sides."""
    return math.erfc(threshold / math.sqrt(2))


class Tails:
    """Accumulates one tensor's `BatchTails`.

    The moments are pooled over all batches. z and the effect of filtering come from each batch's
    own statistics, as they do in a norm layer.
    """

    def __init__(self, channels: int, thresholds: tuple[float, ...], eps: float) -> None:
        self.thresholds, self.eps = thresholds, eps
        self.moments = np.zeros((5, channels))  # as in `BatchTails`
        self.max_z = np.zeros(channels)
        self.histogram = np.zeros(Z_BINS, np.int64)
        self.nonfinite = 0
        self.largest_batch = 0
        # The kept variance at its lowest, among the batches where the floor would bind.
        self.collapsed_var = np.full(channels, np.inf)
        shape = len(thresholds), channels
        self.beyond = np.zeros(shape)  # counts of outliers
        self.mean_shift = np.zeros(shape)  # this and the next are sums, weighted by batch size
        self.std_ratio = np.zeros(shape)
        self.worst_std_ratio = np.ones(shape)

    def add(self, batch: BatchTails, values: int) -> None:
        """Merge in a batch of `values` values, counting those that are not finite."""
        count, mean, squares = batch.moments[:3]
        var = squares / np.maximum(count, 1)
        # Move the central sums of both the old values and the new ones to their joint mean.
        merged = np.zeros_like(self.moments)
        merged[0] = self.moments[0] + count
        merged[1] = self.moments[1] + (mean - self.moments[1]) * (count / np.maximum(merged[0], 1))
        for n, own_mean, second, third, fourth in self.moments, batch.moments:
            d = np.where(n > 0, own_mean - merged[1], 0)
            merged[2] += second + n * d * d
            merged[3] += third + d * (3 * second + n * d * d)
            merged[4] += fourth + d * (4 * third + d * (6 * second + n * d * d))
        self.moments = merged
        self.max_z = np.maximum(self.max_z, np.abs(batch.peak).max(0))
        self.histogram += batch.histogram
        self.nonfinite += values - int(count.sum())
        self.largest_batch = max(self.largest_batch, int(count.max()))

        kept_count, kept_mean, kept_var = batch.kept
        deviation = np.sqrt(var + self.eps).clip(min=1e-300)
        # Where the kept values have no spread, the layer uses them all.
        filters = (kept_count >= 2) & (kept_var >= self.eps) & (kept_count < count)
        ratio = np.where(filters, np.sqrt(kept_var + self.eps) / deviation, 1)
        self.beyond += count - kept_count
        self.mean_shift += count * np.where(filters, (kept_mean - mean) / deviation, 0)
        self.std_ratio += count * ratio
        self.worst_std_ratio = np.minimum(self.worst_std_ratio, ratio)
        collapsed = (kept_var[0] < FLOOR * var) & (var > self.eps)
        self.collapsed_var = np.minimum(
            self.collapsed_var, np.where(collapsed, kept_var[0], np.inf)
        )

    def summary(self) -> TailFigures:
        """Work out the record's figures from all batches so far."""
        count, mean, squares, cubes, fourths = self.moments
        total = max(count.sum(), 1)
        with np.errstate(all="ignore"):
            var = squares / count
            skew, kurtosis = cubes / count / var**1.5, fourths / count / var**2
            shift, ratio, share = (
                sums / count for sums in (self.mean_shift, self.std_ratio, self.beyond)
            )
        live, dead = var > self.eps, var <= self.eps
        # A huge outlier in an ordinary channel also collapses the variance, and there filtering
        # is right. So a nearly constant channel must be flat beside eps or the other channels.
        kept_var = np.minimum(var * ratio[0] ** 2, self.collapsed_var)
        usual_var = np.median(kept_var[live]) if live.any() else 0
        nearly_constant = self.collapsed_var < max(self.eps / FLOOR, usual_var * FLOOR)
        kurtoses = json_numbers(kurtosis)
        used = np.flatnonzero(self.histogram)
        first, last = (used[0], used[-1] + 1) if used.size else (0, 0)
        return {
            "channels": len(count),
            "values": int(count.sum()),
            "values_per_batch": self.largest_batch,
            "nonfinite": self.nonfinite,
            "max_z": json_number(self.max_z.max()),
            "tail_fraction": float(self.beyond[0].sum() / total),
            "top_kurtosis": largest(kurtoses),
            "mean": json_numbers(np.where(count > 0, mean, np.nan)),
            "std": json_numbers(np.sqrt(var)),
            "skew": json_numbers(skew),
            "kurtosis": kurtoses,
            "channel_max_z": json_numbers(self.max_z),
            "channel_tail_fraction": json_numbers(share[0]),
            "mean_shift": json_numbers(shift[0]),
            "std_ratio": json_numbers(ratio[0]),
            "worst_std_ratio": json_numbers(self.worst_std_ratio[0]),
            "dead": np.flatnonzero(dead).tolist(),
            "nearly_constant": np.flatnonzero(nearly_constant).tolist(),
            "thresholds": [
                {
                    "threshold": threshold,
                    "tail_fraction": float(self.beyond[row].sum() / total),
                    "gaussian_tail_fraction": gaussian_tail(threshold),
                    "mean_shift": json_number(np.abs(shift[row, live]).max(initial=0)),
                    "std_ratio": json_number(np.median(ratio[row, live]) if live.any() else 1),
                    "worst_std_ratio": json_number(self.worst_std_ratio[row].min()),
                }
                for row, threshold in sorted(enumerate(self.thresholds), key=lambda pair: pair[1])
            ],
            "z_histogram": {
                "start": float(first / Z_BINS_PER_UNIT - Z_LIMIT),
                "step": 1 / Z_BINS_PER_UNIT,
                "counts": self.histogram[first:last].tolist(),
            },
        }
