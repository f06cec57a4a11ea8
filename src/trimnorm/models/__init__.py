"""From a name to a network with stock norms."""

from trimnorm.models.building import build_model, check_model, weights_files
from trimnorm.models.config import ModelConfig
from trimnorm.models.pretrained import load_pretrained
