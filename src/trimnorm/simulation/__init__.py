"""Run a model in a narrow number format, and find the layers that it harms."""

from trimnorm.simulation.ranking import sensitivity
from trimnorm.simulation.result import Sensitivity
from trimnorm.simulation.run import simulate

__all__ = ["Sensitivity", "sensitivity", "simulate"]
