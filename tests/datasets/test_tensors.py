import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from trimnorm.datasets.streamed import StreamedSplit
from trimnorm.datasets.user_data import TensorSplit, UserSamples

CPU = torch.device("cpu")


@pytest.mark.parametrize("shape", [(6,), (6, 3), (6, 1, 4, 4), (6, 3, 4, 4)])
def test_batches_have_the_bits_and_strides_of_streamed_ones(shape):
    inputs = torch.randn(shape, dtype=torch.float64).movedim(0, -1).contiguous().movedim(-1, 0)
    dataset = Subset(TensorDataset(inputs, torch.arange(6)), [4, -1, 0, 2])
    plan = [np.array([3, 1, 0]), np.array([2])]
    samples = UserSamples(dataset, np.arange(4))
    assert isinstance(samples.as_split(CPU, 0), TensorSplit)
    quick = samples.as_split(CPU, 0).batches(plan, None)
    for ours, theirs in zip(quick, StreamedSplit(samples, CPU, 0).batches(plan, None), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=True)


def test_a_dataset_that_changes_its_samples_is_left_to_do_so():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index], 0

    samples = UserSamples(Doubled(torch.ones(2), torch.ones(2)), np.arange(2))
    assert isinstance(samples.as_split(CPU, 0), StreamedSplit)
