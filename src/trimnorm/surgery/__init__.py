"""Put filtered norms into a model, and take them out again."""

from trimnorm.surgery.conversion import convert
from trimnorm.surgery.state import status

__all__ = ["convert", "status"]
