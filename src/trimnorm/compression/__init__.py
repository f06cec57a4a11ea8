"""Train in less memory, by keeping what backward needs in 8 or 4 bits.

`block.py` has `compress`, which watches a model's operations. `rules.py` says what each operation's
backward needs of a tensor, `saved.py` holds and packs the tensors, and `report.py` counts bytes.
"""

from trimnorm.compression.block import compress
from trimnorm.compression.report import MemoryReport

__all__ = ["MemoryReport", "compress"]
