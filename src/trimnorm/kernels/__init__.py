"""The method, three times over: in plain torch, on Numba and on Triton."""
