"""From a name to a network with stock norms."""

from trimnorm.models.building import build_model, check_model, fingerprint_model
from trimnorm.models.config import ModelConfig
from trimnorm.models.losses import Loss, build_loss
from trimnorm.models.pretrained import Pretrained, load_pretrained

__all__ = [
    "Loss",
    "ModelConfig",
    "Pretrained",
    "build_loss",
    "build_model",
    "check_model",
    "fingerprint_model",
    "load_pretrained",
]
