"""Put filtered norms into an existing model, and take them out again."""

from trimnorm.surgery import integrations
from trimnorm.surgery.calibration import calibrate
from trimnorm.surgery.conversion import convert
from trimnorm.surgery.layer_status import status
from trimnorm.surgery.reversion import revert

integrations.register_on_import()
