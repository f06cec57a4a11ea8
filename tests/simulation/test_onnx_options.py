"""`onnxruntime_options` against ONNX Runtime itself."""

import copy

import onnxruntime
import pytest
import torch
from onnxruntime.quantization import CalibrationDataReader, quantize_static
from torch import nn

from tests.simulation.models import Running, brittle, relative_error
from trimnorm import sensitivity, simulate
from trimnorm.errors import UserError
from trimnorm.simulation import Sensitivity, smooth


def exported(model, x, folder, dynamo=False):
    path = folder / "model.onnx"
    torch.onnx.export(model.eval(), (x,), path, input_names=["x"], dynamo=dynamo, verbose=False)
    return path


def in_onnxruntime(found, path, x):
    class Reader(CalibrationDataReader):
        batches = iter([{"x": x.numpy()}])

        def get_next(self):
            return next(self.batches, None)

    quantised = path.with_name("int8.onnx")
    quantize_static(path, quantised, Reader(), **found.onnxruntime_options(path))
    return torch.from_numpy(onnxruntime.InferenceSession(quantised).run(None, {"x": x.numpy()})[0])


def convolutions():
    def run(self, x):
        x = self.stem(x)
        return self.head(self.up(x + self.body(x)).mean((2, 3)))

    stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))
    for norm in stem[1], body[1]:
        norm.weight.data, norm.bias.data = torch.randn(8), torch.randn(8)
    body[1].weight.data[:2] = torch.tensor([0, 1e-12])  # its bias must not overflow 32 bits
    parts = {"stem": stem, "body": body, "up": nn.ConvTranspose2d(8, 6, 2), "head": nn.Linear(6, 9)}
    return Running(run, **parts), torch.randn(32, 3, 6, 6)


def encoder():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    layer.norm1.weight.data[0] = 20  # an outlier that the residual sum must get unrounded
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)  # its layers are twins
    model.layers[0].linear2.reset_parameters()
    return model, torch.randn(8, 12, 16)


@pytest.mark.parametrize(
    ("make", "options", "dynamo"),
    [
        (convolutions, {}, True),
        (convolutions, {"like": "onnxruntime-int8"}, False),
        (encoder, {"scale": "max"}, True),
        (encoder, {"like": "onnxruntime-int8", "skip": "layers.0.linear2"}, True),
    ],
)
def test_the_runtime_computes_what_was_simulated(make, options, dynamo, tmp_path):
    model, x = make()
    path = exported(model, x, tmp_path, dynamo)
    sensitivity(model, [x], tolerance=9, **options).save(tmp_path / "found.json")
    real = in_onnxruntime(Sensitivity.load(tmp_path / "found.json"), path, x)
    with simulate(model, [x], **options):
        ours = model(x)
    error = relative_error(ours, model(x))
    assert relative_error(real, model(x)) == pytest.approx(error, rel=0.1)
    assert relative_error(real, ours) < 0.5 * error


def test_skipped_layers_are_excluded_whatever_the_export_calls_them(tmp_path):
    model, x = brittle(), torch.randn(4, 16, 8)
    found = sensitivity(model, [x])
    path = exported(nn.Sequential(nn.Identity(), model), x, tmp_path)
    assert found.skip == ["1"]
    assert len(found.onnxruntime_options(path)["nodes_to_exclude"]) == 1
    assert 0.001 < relative_error(in_onnxruntime(found, path, x), model(x)) < 0.02


def test_a_file_of_another_model_or_from_before_smooth_is_refused(tmp_path):
    model, x = brittle(), torch.randn(64, 8)
    found, smoothed = sensitivity(model, [x]), smooth(copy.deepcopy(model), [x])
    for other in model[:1], smoothed:
        with pytest.raises(UserError, match="no node with the weights of 1"):
            found.onnxruntime_options(exported(other, x, tmp_path))


def test_other_formats_and_other_files_are_refused(tmp_path):
    model, x = brittle(), torch.randn(64, 8)
    (tmp_path / "notes.onnx").write_text("no model")
    for name in "notes.onnx", "missing.onnx":
        with pytest.raises(UserError, match="cannot read"):
            sensitivity(model, [x]).onnxruntime_options(tmp_path / name)
    for options in {"like": "torchao-int8"}, {"weights": "int4"}, {"activations": None}:
        with pytest.raises(UserError, match="static int8"):
            sensitivity(model, [x], **options).onnxruntime_options(tmp_path / "notes.onnx")
