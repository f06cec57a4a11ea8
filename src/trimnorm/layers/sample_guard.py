"""A guard in front of a model, against samples that are wildly out of scale or not finite."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, fx, nn

from trimnorm._torch import in_backward
from trimnorm.errors import UserError
from trimnorm.kernels import checks, route
from trimnorm.kernels.route import can_branch_on
from trimnorm.layers import sample_scores
from trimnorm.layers.sample_scores import Moments, Scores, Usual

HISTORY = 1024  # samples
MOST_PER_BATCH = 64  # of them, so that a few bad batches of any size stay a minority
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class SampleGuard(nn.Module):
    """Shrinks a sample that is wildly out of scale, and repairs NaN and inf.

        model = nn.Sequential(trimnorm.SampleGuard(), model)

    Every other sample passes bit for bit, as do integers. It takes a batch, or a list of images.
    Training learns what is usual from recent samples; evaluation guards by that, frozen.

    Args:
        limit: a sample beyond this many times the typical size is shrunk to twice that size,
            and somewhat further from beyond `limit`².
        channels: by default, as many as the first training batch has. Give it if something, such
            as an EMA, copies the model before that.
        channel_dim: where a batch has its channels; -1 for (N, time, features).

    Attributes:
        flagged: for each sample of the last call, whether it was changed.
    """

    centre: Tensor
    typical: Tensor
    channel_size: Tensor
    # A row for each of those three: 1 where it is known, and 0 before. An EMA of the model averages
    # both from 0, so dividing by this keeps its copy from taking every sample for too large.
    known: Tensor
    history: Tensor  # `Moments`, stacked; a ring over the samples
    recorded: Tensor  # samples so far
    learnt_at: Tensor  # `recorded`, when the first three buffers were last worked out

    def __init__(
        self,
        limit: float = sample_scores.DEFAULT_LIMIT,
        *,
        channels: int | None = None,
        channel_dim: int = 1,
    ) -> None:
        super().__init__()
        if not checks.number("limit", limit) >= sample_scores.SHRUNK_SIZE:
            raise UserError(
                f"limit must be at least {sample_scores.SHRUNK_SIZE:g}, got {limit}; it is a "
                f"multiple of the typical size, and the default is {sample_scores.DEFAULT_LIMIT:g}"
            )
        if channels is not None and (type(channels) is not int or channels < 1):
            raise UserError(f"channels must be a positive integer or None, got {channels!r}")
        if type(channel_dim) is not int or channel_dim == 0:
            raise UserError(
                f"channel_dim must be an integer such as 1 or -1, got {channel_dim!r}; "
                "dimension 0 counts the samples"
            )
        self.limit, self.channel_dim = float(limit), channel_dim
        self.register_buffer("typical", torch.zeros((), dtype=torch.float32))
        for name in ("recorded", "learnt_at"):
            self.register_buffer(name, torch.zeros((), dtype=torch.long))
        for name, empty in self._per_channel(channels or 0).items():
            self.register_buffer(name, empty)
        self.flagged = torch.zeros(0, dtype=torch.bool)
        # Samples seen, flagged, too large and not finite. Not a buffer: DDP would overwrite it.
        self.counts = torch.zeros(4, dtype=torch.long)

    @property
    def channels(self) -> int:
        """0 until it is known."""
        return self.history.shape[2]

    def reset_parameters(self) -> None:
        """Forget every sample."""
        for buffer in self.buffers():
            buffer.zero_()

    def forward(self, input: Any) -> Any:
        if isinstance(input, fx.Proxy):  # one node under torch.fx, which follows train and eval
            path = input.tracer.path_of_module(self)  # type: ignore[attr-defined]
            return input.tracer.create_proxy("call_module", path, (input,), {})
        batches = self._batches(input)
        tracing = torch.jit.is_tracing()  # where each look at a shape would raise a warning
        if not any(x.is_floating_point() and (tracing or x.numel()) for x in batches):
            self.flagged = self.counts.new_zeros(len(input), dtype=torch.bool)
            return input

        if not tracing:
            self._check(batches)
        measured = [sample_scores.measure(x) for x in batches]
        moments = Moments(*[torch.cat(parts) for parts in zip(*measured, strict=True)])
        # Activation checkpointing runs the same batch again, and needs the same result.
        again = not torch.compiler.is_compiling() and in_backward()
        if self.training and not again:
            self._learn(moments)
        usual = self._usual()
        scores = sample_scores.score(moments, usual, self.limit)
        flagged = scores.too_large | scores.not_finite
        if not again and not route.needs_plain_torch():
            self.flagged = flagged
            rows = [torch.ones_like(flagged), flagged, scores.too_large, scores.not_finite]
            self.counts.add_(torch.stack(rows).sum(1).to(self.counts.device))

        if can_branch_on(flagged) and not flagged.any():
            return input
        if isinstance(input, Tensor):
            return self._restored(self._repaired(batches[0], scores, usual), input)
        each = (Scores(*one) for one in zip(*[figure.split(1) for figure in scores], strict=True))
        images = [
            self._restored(self._repaired(x, own, usual), image[None])[0]
            for x, own, image in zip(batches, each, input, strict=True)
        ]
        return tuple(images) if isinstance(input, tuple) else images

    def _usual(self) -> Usual:
        known = self.known.clamp(min=torch.finfo(torch.float32).tiny)
        typical = self.typical / known[1, 0]
        return Usual(self.centre / known[0], typical, self.channel_size / known[2])

    def _batches(self, input: Any) -> list[Tensor]:
        """As (N, C, ...) tensors: one for a batch, and one for each image of a list."""
        if isinstance(input, Tensor) and input.dim():
            batches = [input]
        elif isinstance(input, list | tuple) and all(isinstance(x, Tensor) for x in input):
            batches = [x[None] for x in input]
        else:
            raise UserError(
                f"SampleGuard takes a batch as a tensor, or a list of images, got "
                f"{type(input).__name__}; call it on the tensor to guard, as x = guard(x)"
            )
        for x in batches:
            if 1 < x.dim() <= abs(self.channel_dim):
                raise UserError(
                    f"channel_dim is {self.channel_dim}, but the batch has {x.dim()} dimensions, "
                    "of which the first counts the samples; the default is 1"
                )
        return [x.movedim(self.channel_dim, 1) if x.dim() > 1 else x[:, None] for x in batches]

    def _restored(self, x: Tensor, like: Tensor) -> Tensor:
        return x.movedim(1, self.channel_dim) if like.dim() > 1 else x[:, 0]

    def _check(self, batches: list[Tensor]) -> None:
        expected = self.channels or batches[0].shape[1]
        for x in batches:
            if not (x.is_floating_point() and x.numel()):
                raise UserError(
                    f"among the float images is a {x.dtype} one of shape {tuple(x.shape[1:])}; "
                    "SampleGuard needs all of them to be floats, and none empty"
                )
            if x.shape[1] != expected:
                raise UserError(
                    f"SampleGuard expected {expected} channels in dimension {self.channel_dim}, "
                    f"got {x.shape[1]}; give each input a guard of its own, or set channel_dim=-1 "
                    "if the channels come last"
                )
            if x.device != self.typical.device:
                raise UserError(
                    f"the input is on {x.device}, but SampleGuard is on {self.typical.device}; "
                    "move them to one device"
                )

    def _learn(self, moments: Moments) -> None:
        new = torch.stack(list(moments))
        if not self.channels:
            self._resize(new.shape[2])
        steps = torch.arange(min(new.shape[1], MOST_PER_BATCH), device=new.device)
        if new.shape[1] > MOST_PER_BATCH:  # from all over it, and in step with no pattern of rows
            new = new[:, (steps * _GOLDEN_RATIO % 1 * new.shape[1]).long()]
        largest = torch.finfo(self.history.dtype).max
        new = new.clamp(-largest, largest) if new.dtype == torch.float64 else new
        self.history.index_copy_(1, (self.recorded + steps) % HISTORY, new.to(self.history.dtype))
        self.recorded.add_(steps.shape[0])

        # Sorting a wide table's history at every step would cost more than its training.
        due = self.recorded - self.learnt_at >= self.learnt_at.clamp(max=HISTORY // 2)
        if can_branch_on(due) and not due:
            return
        usual = sample_scores.usual_of(Moments(*self.history.unbind()))
        learnt = due, usual.typical > 0, usual.channel_size > 0
        known = torch.stack(torch.broadcast_tensors(*learnt)).to(self.known.dtype)
        kept = self.centre, self.typical, self.channel_size, self.known, self.learnt_at
        for buffer, value in zip(kept, (*usual, known, self.recorded), strict=True):
            buffer.copy_(torch.where(due, value, buffer))

    def _repaired(self, x: Tensor, scores: Scores, usual: Usual) -> Tensor:
        if not can_branch_on(x):
            return self._shrunk(x, scores, usual)
        rows = scores.too_large | scores.not_finite
        own = Scores(*(figure[rows] for figure in scores))
        return x.index_put((rows,), self._shrunk(x[rows], own, usual))

    def _shrunk(self, x: Tensor, scores: Scores, usual: Usual) -> Tensor:
        spread = (..., *[None] * (x.dim() - 2))
        centre, shrink = usual.centre[spread], scores.shrink[spread]
        # An image that was never rescaled is off centre too. A table's value is all offset.
        origin = centre + scores.wild_offset[spread] if x.dim() > 2 else centre
        finite = x.abs() < math.inf
        x = torch.where(finite, x, centre.to(x.dtype))
        # Where one value makes all of a sample's size, shrinking alone would leave a tall spike.
        most = self.limit * torch.where(usual.channel_size > 0, usual.channel_size, math.inf)
        shrunk = centre + ((x - origin) * shrink).clamp(-most[spread], most[spread])
        return torch.where(finite & (shrink < 1), shrunk.to(x.dtype), x)

    def _per_channel(self, channels: int) -> dict[str, Tensor]:
        """For 0 channels, a centre and a size that suit any input."""
        return {
            "centre": self.typical.new_zeros(max(channels, 1)),
            "channel_size": self.typical.new_zeros(max(channels, 1)),
            "known": self.typical.new_zeros(len(Usual._fields), max(channels, 1)),
            "history": self.typical.new_zeros(len(Moments._fields), HISTORY, channels),
        }

    def _resize(self, channels: int) -> None:
        with torch.inference_mode(False):  # else training could not write to them later
            for name, empty in self._per_channel(channels).items():
                setattr(self, name, empty)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_dtype(tensor: Tensor) -> Tensor:  # in half precision a size would overflow
            moved = fn(tensor)
            return moved if moved.dtype == tensor.dtype else tensor.to(moved.device)

        super()._apply(keeping_dtype, recurse)
        self._follow_device()
        return self

    def _follow_device(self) -> None:
        device, counts = self.typical.device, self.counts
        self.counts = (
            torch.zeros_like(counts, device=device) if counts.is_meta else counts.to(device)
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        stored = state_dict.get(prefix + "history")
        if stored is not None and 0 in (self.channels, stored.shape[-1]):
            self._resize(stored.shape[-1])
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._follow_device()  # assign=True moves the buffers

    def extra_repr(self) -> str:
        changed = f", channel_dim={self.channel_dim}" if self.channel_dim != 1 else ""
        return f"limit={self.limit:g}{changed}"
