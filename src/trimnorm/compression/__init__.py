"""Train in less memory, by keeping what backward needs in 8 or 4 bits.

`block.py` has `compress`, which watches a model's operations. `rules.py` says which of the needs in
`needs.py` each operation's backward has, `saved.py` holds the tensors until they can be packed, and
`report.py` counts the bytes.
"""

from trimnorm.compression.block import compress
from trimnorm.compression.report import MemoryReport

__all__ = ["MemoryReport", "compress"]
