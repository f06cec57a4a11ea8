"""Cut the embedded slice from the full Fashion-MNIST.

    apt-get install dataset-fashion-mnist
    python scripts/cut_fashion_mnist.py

The slice is the first 500 training and the first 100 test images of each class, in their order.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

from trimnorm.datasets import DataConfig
from trimnorm.datasets.idx import IdxFolder
from trimnorm.datasets.loading import EMBEDDED_FOLDER

SIZES = {"train": 5000, "t10k": 1000}


def write_idx(path: Path, array: np.ndarray) -> None:
    header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
    path.write_bytes(gzip.compress(header + array.tobytes(), mtime=0))


def main() -> None:
    parser = argparse.ArgumentParser(description="Cut the embedded slice of Fashion-MNIST.")
    parser.add_argument("--source", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--out", type=Path, default=EMBEDDED_FOLDER)
    arguments = parser.parse_args()
    for split, size in SIZES.items():
        pixels, labels = IdxFolder(arguments.source, DataConfig()).read(split).limited(size)
        write_idx(arguments.out / f"{split}-images-idx3-ubyte.gz", pixels[:, 0])
        write_idx(arguments.out / f"{split}-labels-idx1-ubyte.gz", labels)


if __name__ == "__main__":
    main()
