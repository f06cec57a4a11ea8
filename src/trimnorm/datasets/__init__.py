"""Images, or a user's own samples, from disk to batches."""

from trimnorm.datasets.batches import Batch, Data, DataInfo, Labelling
from trimnorm.datasets.config import DataConfig
from trimnorm.datasets.images import ImageFile, list_images, read_image
from trimnorm.datasets.loading import check_data, data_task, fingerprint_data, load_data
from trimnorm.datasets.transforms import Preprocessing

__all__ = [
    "Batch",
    "Data",
    "DataConfig",
    "DataInfo",
    "ImageFile",
    "Labelling",
    "Preprocessing",
    "check_data",
    "data_task",
    "fingerprint_data",
    "list_images",
    "load_data",
    "read_image",
]
