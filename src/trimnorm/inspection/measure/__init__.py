"""From a running model to figures."""
