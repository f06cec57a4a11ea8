"""From a name to a network with stock norms."""

from trimnorm.models.building import build_model, check_model, fingerprint_model
from trimnorm.models.config import ModelConfig
from trimnorm.models.pretrained import Pretrained, load_pretrained

__all__ = [
    "ModelConfig",
    "Pretrained",
    "build_model",
    "check_model",
    "fingerprint_model",
    "load_pretrained",
]
