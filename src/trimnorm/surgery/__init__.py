"""Put filtered norms into a model, and take them out again."""

from trimnorm.surgery import registries
from trimnorm.surgery.calibration import calibrate
from trimnorm.surgery.conversion import convert
from trimnorm.surgery.reversion import revert
from trimnorm.surgery.state import status

registries.enter_when_imported()
