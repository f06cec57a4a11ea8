"""Run a model in a narrow number format, find the layers that it harms, and cure them."""

from trimnorm.simulation.layers import conv1d_to_linear
from trimnorm.simulation.ranking import sensitivity
from trimnorm.simulation.result import Sensitivity
from trimnorm.simulation.run import simulate
from trimnorm.simulation.smoothing import smooth

__all__ = ["Sensitivity", "conv1d_to_linear", "sensitivity", "simulate", "smooth"]
