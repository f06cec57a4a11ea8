"""The filtered norms on four backends: the specification, plain torch, Numba and Triton."""
