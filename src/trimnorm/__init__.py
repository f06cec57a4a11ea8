"""Filtered and scaled batch norm for PyTorch."""
