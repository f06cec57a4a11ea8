"""The part of a split that `train_limit` and `val_limit` keep: the same for every seed."""

import numpy as np


def balanced(labels: np.ndarray, limit: int | None) -> np.ndarray:
    """Pick `limit` indices, sorted: the first of each class, then the second, and so on."""
    by_class = np.argsort(labels, kind="stable")
    sorted_labels = labels[by_class]
    place_in_class = np.arange(len(labels)) - np.searchsorted(sorted_labels, sorted_labels)
    return np.sort(by_class[np.argsort(place_in_class, kind="stable")[:limit]])


def scattered(count: int, limit: int | None) -> np.ndarray:
    """Pick `limit` indices, sorted, from all over a split that has no labels to balance."""
    # Unlike NumPy's newer generators, RandomState gives the same numbers in every version.
    return np.sort(np.random.RandomState(0).permutation(count)[:limit])
