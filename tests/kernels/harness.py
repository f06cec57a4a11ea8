"""Runs a layer on one backend and sets it beside the formula."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import trimnorm
from tests.kernels import oracle

LAYERS = {
    2: trimnorm.FilteredBatchNorm1d,
    3: trimnorm.FilteredBatchNorm1d,
    4: trimnorm.FilteredBatchNorm2d,
    5: trimnorm.FilteredBatchNorm3d,
}
# For the half types, one unit in the last place.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def sliced(x):
    return torch.stack([x, x + 1000], -1)[..., 0]


def transposed(x):
    return x.transpose(0, -1).contiguous().transpose(0, -1)


def offset(x):
    """Contiguous, but not aligned."""
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def sliced_channels_last(x):
    return channels_last(torch.cat([x, x + 1000], 1))[:, : x.shape[1]]


DENSE = [torch.Tensor.contiguous, channels_last]
STRIDED = [sliced, transposed, offset, sliced_channels_last]


def with_tails(*shape, share=0.02):
    x = torch.randn(shape)
    return torch.where(torch.rand(shape) < share, 12 * x, x)


def assert_close(got, want, tolerance, scale=1.0):
    """Each value within `tolerance` of its own size plus `scale`."""
    got = got.detach().cpu().double()
    torch.testing.assert_close(got, want.double(), rtol=tolerance, atol=tolerance * float(scale))


class Recorder(TorchDispatchMode):
    """Notes each torch op, and the dtypes that come out of them."""

    def __init__(self):
        super().__init__()
        self.dtypes, self.operations = set(), []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        out = operation(*args, **(kwargs or {}))
        self.operations.append(operation.name())
        self.dtypes |= {t.dtype for t in torch.utils._pytree.tree_leaves(out) if torch.is_tensor(t)}
        return out


@dataclass
class Harness:
    backend: str
    device: str

    @property
    def dtypes(self):
        narrow = [torch.float32, torch.float16, torch.bfloat16]
        return narrow if self.backend == "triton" else [*narrow, torch.float64]

    def layer(self, x, **settings):
        dtype = torch.promote_types(x.dtype, torch.float32)
        settings = {"device": self.device, "dtype": dtype, **settings}
        return LAYERS[x.dim()](x.shape[1], **settings)

    def run(self, x, grad=None, residual=None, *, layer=None, layout=None, **settings):
        """One training step."""
        layer = self.layer(x, **settings) if layer is None else layer

        def placed(tensor):
            tensor = tensor.detach().to(self.device)
            return (layout(tensor) if layout else tensor).requires_grad_()

        x, residual = placed(x), None if residual is None else placed(residual)
        with trimnorm.backend(self.backend):
            y = layer(x, residual=residual)
        inputs = {"x": x, "weight": layer.weight, "bias": layer.bias, "residual": residual}
        inputs = {name: tensor for name, tensor in inputs.items() if tensor is not None}
        grad = torch.ones_like(y) if grad is None else grad.to(self.device)
        grads = dict(zip(inputs, torch.autograd.grad(y, list(inputs.values()), grad), strict=True))
        return SimpleNamespace(y=y.detach().cpu(), grads=grads, layer=layer)

    def check(self, x, *, residual=None, layout=None, affine=True, on_edge=None, **settings):
        """Outputs, gradients and running statistics equal the formula's."""
        layer = self.layer(x, affine=affine, **settings)
        for parameter in layer.parameters():
            parameter.data.copy_(torch.randn(parameter.shape))
        arguments = x, layer.weight, layer.bias, residual
        grad = torch.randn(x.shape).to(x.dtype)
        for kink in oracle.KINKS.get(settings.get("activation"), []):  # rounding picks the side
            grad = grad * ((oracle.formula(*arguments, **settings).z - kink).abs() > 1e-3)
        want = oracle.formula(*arguments, grad, **settings)
        if want.margin < 1e-4 and on_edge:
            on_edge()

        got = self.run(x, grad, residual, layer=layer, layout=layout)
        tolerance = TOLERANCE[x.dtype]
        assert got.y.dtype == x.dtype
        assert_close(got.y, want.y, tolerance)
        # A gradient is a sum of terms that may cancel; its error goes with the terms' size.
        gain = settings.get("target_std", 1) / want.var.min().clamp(min=1e-5).sqrt()
        terms = (x.numel() / x.shape[1]) ** 0.5
        for name, expected in want.grads.items():
            scale = expected.abs().max() + {"x": gain, "residual": 1}.get(name, terms)
            assert_close(got.grads[name], expected, tolerance, scale)
        mean, var = oracle.stored_after_one_step(want, **settings)
        assert_close(layer.running_mean, mean, TOLERANCE[layer.running_mean.dtype])
        assert_close(layer.running_var, var, TOLERANCE[layer.running_var.dtype], 0)
        return got
