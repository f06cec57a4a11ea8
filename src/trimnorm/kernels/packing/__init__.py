"""Pack tensors into few bits and unpack them, on Numba, Triton or plain torch.

`forms.py` defines the three packed forms. `portable.py` is their specification, and `cpu.py` and
`gpu.py` hold the same six functions as kernels.
"""

from trimnorm.kernels.packing.forms import Codes, Mask, Positions, Window

__all__ = ["Codes", "Mask", "Positions", "Window"]
