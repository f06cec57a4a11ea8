"""From files on disk, or a user's Datasets, to batches."""

from trimnorm.common.batches import Batch
from trimnorm.datasets.config import DataConfig
from trimnorm.datasets.data import Data, DataInfo, TaskKind
from trimnorm.datasets.images import list_images, read_image
from trimnorm.datasets.loading import data_task, find_source, fingerprint_data, load_data
from trimnorm.datasets.transforms import Preprocessing
