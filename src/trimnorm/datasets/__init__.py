"""Images, or a user's own samples, from disk to batches."""

from trimnorm.datasets.batches import Batch, Data, DataInfo, Labelling
from trimnorm.datasets.config import DataConfig
from trimnorm.datasets.images import ImageFile, list_images, read_image
from trimnorm.datasets.loading import data_task, find_source, load_data
from trimnorm.datasets.transforms import Preprocessing
