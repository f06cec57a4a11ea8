"""The summary fits a screen, and holds only what calls for action."""

import torch
from torch import nn

from tests.inspection.helpers import gaussian_batches, kinds
from trimnorm import inspect, watch


def test_a_sound_model_with_heavy_tails_and_dead_channels_needs_nothing():
    model = nn.Sequential(nn.Conv2d(3, 8, 1, bias=False), nn.Softshrink(1e-12), nn.BatchNorm2d(8))
    model[0].weight.data[:3] *= 1e-9
    model.extend([nn.Softshrink(1.0), nn.BatchNorm2d(8)])
    found = inspect(model, gaussian_batches(6))
    assert {"own_tails", "dead"} <= kinds(found).keys()
    lines = str(found).splitlines()
    assert lines[2] == "Nothing calls for action. No input is suspect."
    assert lines[4].startswith("The activations fit float16")
    assert len(lines) <= 7
    assert "Heavy tails in" in found._repr_html_()


def test_with_every_kind_of_fault_it_still_fits_and_names_each_action():
    model = nn.Sequential(nn.Linear(12, 8), nn.BatchNorm1d(8))
    x = torch.randn(1280, 12)
    x[::3, 0] = torch.nan
    x[500::20] *= 1e6
    x[1::100] /= 1e4
    x[2::100, 5] = torch.inf
    ids = [f"some/rather/long/folder/of/samples/{index}.npy" for index in range(len(x))]
    with watch(model) as watcher:
        for batch in x.split(32):
            model(batch).sum().backward()
    for found in inspect(model, x.split(32), ids=ids), watcher.result():
        summary = str(found)
        assert len(summary.splitlines()) <= 27
        assert all(each["title"] in summary for each in kinds(found).values() if each["action"])
        assert all(reason in summary for reason in ("too large", "too small", "not finite"))
        assert "more suspects" in summary
