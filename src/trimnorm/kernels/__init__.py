"""The method, four times over: as specified, in portable torch ops, on Numba and on Triton."""
