"""Saved tensors, from the operation that saves them until backward reads them.

A tensor is packed late: once nothing but its savers holds its memory. Packing earlier would free
nothing, and a later operation might still save it, or need it exact. So weights, the model's input
and output, and whatever checkpointing or a custom autograd function holds are never packed.
"""

import weakref
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from trimnorm._torch import count_holders, version_of
from trimnorm.compression.needs import (
    SIGNS,
    SMALLEST,
    Clamped,
    Exact,
    Need,
    Normalised,
    Packed,
    Values,
)
from trimnorm.compression.report import Entry


class SavedTensor:
    """What autograd holds in place of one tensor that an operation saved."""

    def __init__(self, tensor: Tensor) -> None:
        # An output would hold its own graph node, in a cycle. A parameter is held itself, since
        # sharding tools swap its data between forward and backward.
        self.tensor: Tensor | None = tensor if isinstance(tensor, nn.Parameter) else tensor.detach()
        self.version = version_of(tensor)
        self.storage: SavedStorage | None = None  # which lives as long as its tensors do
        self.restore: Callable[[], Tensor] | None = None
        # A weak reference to the packable tensor saved before it, which backward will read next.
        self.previous: Callable[[], SavedTensor | None] = lambda: None

    def unchanged(self) -> Tensor | None:
        """Return the exact tensor, unless it was changed in place or packed."""
        is_held = self.tensor is not None and version_of(self.tensor) == self.version
        return self.tensor if is_held else None

    def unpack(self) -> Tensor:
        if self.restore is not None:
            return self.restore()
        if (tensor := self.unchanged()) is None:
            # Saved-tensor hooks switch off autograd's own check, which has these words.
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                "inplace operation. Hint: torch.autograd.set_detect_anomaly(True) shows the "
                "operation that saved it."
            )
        return tensor


class SavedStorage:
    """One allocation, with the saved tensors that are views of it.

    Args:
        tensor: Any view of it.
        entry: Its row in the report, which this keeps up to date.
    """

    def __init__(self, tensor: Tensor, entry: Entry) -> None:
        self.storage = tensor.untyped_storage()
        self.entry = entry
        self.views: list[tuple[weakref.ref[SavedTensor], Need]] = []
        self.norm_output: tuple[SavedTensor, Callable[[], Tensor]] | None = None
        self.is_exact = False

    def add(self, saved: SavedTensor, need: Need) -> None:
        saved.storage = self
        self.entry.exact = self.entry.before
        if isinstance(need, Exact) and not self.is_exact:  # one exact holder keeps it all alive
            self.is_exact, self.entry.reason, self.norm_output = True, need.reason, None
        self.views.append((weakref.ref(saved), need))

    def is_in_use(self) -> bool:
        """Whether anything holds the memory besides this object and its saved tensors."""
        own = sum(saved() is not None for saved, _ in self.views) + (self.norm_output is not None)
        return count_holders(self.storage) > 1 + own

    def pack(self, bits: int) -> None:
        """Replace the saved tensors by their packed forms. The memory goes with this object."""
        views = [(saved, need) for ref, need in self.views if (saved := ref()) is not None]
        # Views of the same values share one form, such as a ReLU's output and its reshape that the
        # next layer saves. The forms that can stand in for others come first.
        forms: dict[tuple, _Form] = {}
        views.sort(key=lambda view: {Normalised: 0, Values: 1}.get(type(view[1]), 2))
        if self.norm_output is not None:
            output, rebuild = self.norm_output
            if (y := output.unchanged()) is not None:
                forms[_region(y), Values] = _Form(Packed(rebuild, 0))
        found: dict[SavedTensor | None, tuple[_Form, torch.Size, tuple[int, ...]]] = {}
        for saved, need in views:
            if (x := saved.unchanged()) is None:
                continue
            region = _region(x)
            if x.numel() < SMALLEST:  # a part of a large tensor, such as its first token
                need = Exact("small")
            # Codes hold the signs too, and a fused norm's are fine near zero whatever their range.
            shares = need == SIGNS or (isinstance(need, Clamped) and self.norm_output is not None)
            is_coded = isinstance(need, Values) or (shares and (region, Values) in forms)
            key = region, Values if is_coded else need
            x = x if _is_dense(x) else x.clone()
            if key not in forms:
                # Memory that cannot be resized is borrowed, as from NumPy.
                if isinstance(need, Clamped) and (len(views) > 1 or not self.storage.resizable()):
                    x = x.clone()
                forms[key] = _Form(need.pack(x, bits))
            found[saved] = forms[key], x.shape, x.stride()

        nbytes = sum(form.packed.nbytes for form in forms.values())
        if nbytes >= self.entry.before:
            self.entry.reason, self.norm_output = "no smaller if packed", None
            return
        self.entry.exact, self.entry.packed = 0, self.entry.packed + nbytes
        for saved, _ in views:
            saved.tensor = saved.storage = None
            if saved in found:  # otherwise it was changed in place, and backward will raise
                form, shape, strides = found[saved]
                next_read = found.get(saved.previous())
                keep = next_read is not None and next_read[0] is form
                saved.restore = partial(form.read, shape, strides, keep)


class _Form:
    """A packed tensor that several saved tensors may read."""

    def __init__(self, packed: Packed) -> None:
        self.packed = packed
        self.unpacked: Tensor | None = None

    def read(self, shape: torch.Size, strides: tuple[int, ...], keep: bool) -> Tensor:
        """`keep` says that it is read again next, as by the ReLU before a convolution."""
        if (unpacked := self.unpacked) is None:
            unpacked = self.packed.unpack()
        self.unpacked = unpacked if keep else None
        return unpacked.as_strided(shape, strides)


def _is_dense(x: Tensor) -> bool:
    """Whether the values fill one run of memory, in any order of the dimensions."""
    return x.is_contiguous() or x.permute(x.dim_order()).is_contiguous()


def _region(x: Tensor) -> tuple:
    """Return a key that is equal for views of the same values in one storage."""
    extent = x.numel() if _is_dense(x) else (x.shape, x.stride())
    return x.dtype, x.storage_offset(), extent
