from collections import UserDict

import pytest
import torch
from torch import nn

from trimnorm.common.batches import (
    Batch,
    call_model,
    map_tensors,
    run_batches,
    split_batch,
    state_kept,
)
from trimnorm.errors import UserError

X, Y = torch.ones(4, 3), torch.arange(4)
IMAGES = [torch.ones(3, 5, 5), torch.ones(3, 6, 6)]


class TwoInputs(nn.Linear):
    def forward(self, x, shift):
        return super().forward(x) + shift


def test_a_batch_has_the_same_parts_however_it_is_written():
    assert split_batch(X) == (X, None, None)
    assert split_batch([X, Y]) == (X, Y, None)
    assert split_batch((X, Y, "abcd", "more")) == (X, Y, "abcd")
    assert split_batch(UserDict(x=X, labels=Y)) == ({"x": X, "labels": Y}, Y, None)


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        (Batch(X), 4),
        (Batch({"x": X}), 4),
        (Batch([X, X], Y), 4),
        (Batch([X, X], [Y, Y]), 4),
        (Batch([X, X], {"a": Y}), 4),
        (Batch(IMAGES), 2),
        (Batch(IMAGES, [{"boxes": torch.ones(3, 4)}, {"boxes": torch.ones(3, 4)}]), 2),
    ],
)
def test_size_counts_samples(batch, size):
    assert batch.size == size


def test_tensors_in_a_tokenizers_mapping_are_mapped_in_a_copy():
    given = (UserDict(x=X, name="a"), Y)
    mapped = map_tensors(torch.neg, given)
    assert isinstance(mapped[0], UserDict)
    assert mapped[0]["x"].equal(-X)
    assert given[0]["x"] is X


def test_a_dict_gives_keyword_arguments():
    model = TwoInputs(3, 2)
    assert call_model(model, UserDict(x=X, shift=1)).equal(model(X, 1))


@pytest.mark.parametrize("batch", [{"image": X}, ([X, X], Y), "text", ()])
def test_a_batch_that_does_not_suit_the_model_asks_for_forward(batch):
    with pytest.raises(UserError, match="forward="):
        call_model(TwoInputs(3, 2), batch)


@pytest.mark.parametrize("batches", [X, {"input": X}, 3, []])
def test_what_holds_no_batches_is_refused(batches):
    with pytest.raises(UserError, match="batches"):
        run_batches(nn.Linear(3, 2), batches)


def test_an_offloaded_model_computes_what_it_did(tmp_path):
    import accelerate

    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2)).eval()
    expected = model(X)
    accelerate.disk_offload(model, tmp_path, offload_buffers=True)
    with state_kept(model):
        assert call_model(model, (X, Y)).equal(expected)
    assert model(X).equal(expected)


def test_state_outside_buffers_is_kept_too():
    class Counting(nn.BatchNorm1d):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

        def scratch_attributes(self):
            return {"calls": 0}

    model = Counting(3)
    with state_kept(model):
        assert run_batches(model, [X, X], train=True) == model.calls == 2
    assert model.calls == model.num_batches_tracked == 0
