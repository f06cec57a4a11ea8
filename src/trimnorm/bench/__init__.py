"""Timings against peers, always as ratios within one interleaved run."""
