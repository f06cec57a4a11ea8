"""The Triton backend. `plan` cuts the work up, and `backend` launches the kernels."""
