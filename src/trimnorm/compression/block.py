"""`compress`, and the saved-tensor hooks that it sets around each of a model's operations."""

import math
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from trimnorm._torch import (
    can_set_saved_tensor_hooks,
    count_graph_breaks,
    in_backward,
    is_compiled,
    under_fake_or_proxy_mode,
    without_function_modes,
)
from trimnorm.common.batches import named_tensors
from trimnorm.common.operations import EAGER_REASON, watch_operations
from trimnorm.compression import rules
from trimnorm.compression.convolution import convolve
from trimnorm.compression.needs import SMALLEST, Exact, Need, Values
from trimnorm.compression.report import Entry, MemoryReport
from trimnorm.compression.saved import SavedStorage, SavedTensor
from trimnorm.errors import UserError
from trimnorm.kernels import block, layout
from trimnorm.kernels.route import needs_plain_torch

# Of the tensors that are still in use, so many are looked at before each operation. There are
# more only where a model collects many in a list, and each operation must not cost a look at all.
_MOST_CHECKED = 16
_FAST_PATHS = nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder


def compress(model: nn.Module, bits: int = 8) -> AbstractContextManager[MemoryReport]:
    """Train in less memory: within the block, keep what backward needs in 8 or 4 bits.

    Forward is untouched, so outputs, running statistics and random numbers are the same bit for
    bit. Only gradients change, by about 1% with 8 bits. The tensors that convolutions, linear
    layers, norms, pooling, dropout, gates and the usual activations save are packed; all others
    stay exact. A compiled model runs eagerly within the block.

    Args:
        model: Any model, converted or not. Calls of its submodules count too.
        bits: 8, or 4 to save more at the cost of a noisier gradient.

    Returns:
        A context manager, which may hold one forward pass or a whole training run. Backward may
        come after it. It yields a `MemoryReport`; print that to see what was saved.

    Raises:
        UserError: If `bits` is not 8 or 4, or the model is already in a `compress` block.

    Examples:
        >>> model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3))
        >>> with trimnorm.compress(model, bits=8) as saved:
        ...     model(torch.randn(8, 3, 32, 32)).sum().backward()
        >>> saved.after < saved.before / 2
        True
    """
    if not isinstance(model, nn.Module):
        raise UserError(
            f"compress needs the model, a torch.nn.Module, got {type(model).__name__}; "
            "write `with trimnorm.compress(model):` around the training"
        )
    if isinstance(model, torch.jit.ScriptModule):
        raise UserError(
            "compress cannot see the operations of a TorchScript model; "
            "pass the model that it was scripted or traced from"
        )
    if bits not in (8, 4):
        raise UserError(f"bits must be 8 or 4, got {bits!r}")
    return _Compressor(int(bits)).watching(model)


class _Pass:
    """What one forward pass has saved so far."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.before = 0
        # By the id of the storage, which each of them holds until it is packed.
        self.unpacked: weakref.WeakValueDictionary[int, SavedStorage] = (
            weakref.WeakValueDictionary()
        )
        self.waiting: deque[SavedStorage] = deque()  # empty between calls of the model
        self.packable: list[weakref.ref[SavedTensor]] = []  # in the order of saving

    def last_packable(self) -> SavedTensor | None:
        """Return the last that is still alive. There is none once the graph has been freed."""
        while self.packable and self.packable[-1]() is None:
            self.packable.pop()
        return self.packable[-1]() if self.packable else None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.current = _Pass()
        self.layers: list[str] = []  # the running modules, the innermost last
        self.call: rules.Call | None = None  # the running operation
        self.channel_dim = 1


class _Compressor:
    """One `compress` block. It is also the `kernels.block.Block` that the fused norms talk to."""

    def __init__(self, bits: int) -> None:
        self.bits, self.report = bits, MemoryReport(bits)
        self.thread = _Thread()
        self.has_run = self.has_unpacked = False
        self.graph_breaks: float = 0
        self.hooks = torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack)

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[MemoryReport]:
        self.graph_breaks = count_graph_breaks(EAGER_REASON)
        if any(map(is_compiled, model.modules())):
            self.warn_of_compiler()
        with watch_operations(
            model,
            {},
            block="compress",
            otherwise=self.run_operation,
            around=self.running_module,
            when=self.is_training_call,
        ):
            yield self.report
        if not self.has_run:
            warnings.warn(
                "trimnorm.compress did nothing, since its model never ran in this process. If a "
                "trainer copies the model or starts processes, open the block around the copy, or "
                "in each process.",
                stacklevel=3,
            )

    def warn_of_compiler(self) -> None:
        self.graph_breaks = math.inf  # once is enough
        warnings.warn(
            "trimnorm.compress cannot see into compiled code, so this model runs eagerly within "
            "the block: it saves the memory, and gives up torch.compile's speed.",
            stacklevel=4,
        )

    def is_training_call(self, module: nn.Module, args: tuple, kwargs: dict) -> bool:
        self.has_run = True
        if not torch.is_grad_enabled():
            return False
        if isinstance(module, _FAST_PATHS) and not module.training:
            # Watching would take a frozen one off its fast path, which rounds differently.
            inputs = (tensor for _, tensor in named_tensors((args, kwargs)))
            return any(each.requires_grad for each in (*inputs, *module.parameters()))
        return True

    @contextmanager
    def running_module(self, name: str) -> Iterator[None]:
        thread = self.thread
        if is_outermost := not thread.layers:
            if count_graph_breaks(EAGER_REASON) > self.graph_breaks:  # the caller is compiled
                self.warn_of_compiler()
            # A loop may call the model's parts one by one, as Lightning's `training_step` does.
            # They are one pass until its graph is freed or backward reads it.
            if not name or self.has_unpacked or thread.current.last_packable() is None:
                thread.current, self.has_unpacked = _Pass(), False
            earlier = thread.current.unpacked.values()
            thread.current.waiting.extend(each for each in earlier if not each.is_exact)
            token = block.current.set(self)
        thread.layers.append(name)
        try:
            yield
            if is_outermost:
                self.pack_unused(len(thread.current.waiting))
                if thread.current.before >= self.report.before:
                    self.report.entries = thread.current.entries
                    self.report.before = thread.current.before
        finally:
            thread.layers.pop()
            if is_outermost:
                thread.current.waiting.clear()
                block.current.reset(token)

    def run_operation(self, function: Callable, args: tuple, kwargs: dict) -> object:
        if not self.can_hook():
            return function(*args, **kwargs)
        thread = self.thread
        self.pack_unused(_MOST_CHECKED)
        thread.channel_dim = rules.CHANNEL_DIMS.get(function, thread.channel_dim)
        thread.call = rules.Call(function, args, kwargs, thread.channel_dim)
        try:
            with self.hooks:
                if function in rules.CONVOLUTIONS:
                    return convolve(thread.call)
                return function(*args, **kwargs)
        finally:
            thread.call = None

    def can_hook(self) -> bool:
        if not torch.is_grad_enabled() or needs_plain_torch() or under_fake_or_proxy_mode():
            return False
        if can_set_saved_tensor_hooks():
            return True
        # Only the innermost hooks apply, so ours would switch off checkpointing's or offloading's.
        self.report.met_other_hooks = True
        return False

    def pack_unused(self, most: int) -> None:
        """Look at `most` of the waiting storages, and pack those that only backward needs."""
        current = self.thread.current
        for _ in range(min(most, len(current.waiting))):
            storage = current.waiting.popleft()
            if storage.is_exact:
                continue
            if storage.is_in_use():
                current.waiting.append(storage)
            else:
                del current.unpacked[id(storage.storage)]
                with torch.no_grad(), without_function_modes():
                    storage.pack(self.bits)

    def storage_of(self, tensor: Tensor) -> SavedStorage:
        current, allocation = self.thread.current, tensor.untyped_storage()
        if (storage := current.unpacked.get(id(allocation))) is None:
            layer = self.thread.layers[-1] if self.thread.layers else ""
            entry = Entry(layer, tuple(tensor.shape), allocation.nbytes())
            storage = current.unpacked[id(allocation)] = SavedStorage(tensor, entry)
            current.waiting.append(storage)
        return storage

    def count(self, storage: SavedStorage) -> None:
        """Enter a storage in the report, when the first operation saves it."""
        if not storage.entry.exact and not storage.entry.packed:
            self.thread.current.entries.append(storage.entry)
            self.thread.current.before += storage.entry.before

    def pack(self, tensor: Tensor) -> SavedTensor:
        saved, thread = SavedTensor(tensor), self.thread
        is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
        if rules.is_parameter(tensor) or not (is_dense and layout.is_plain(tensor)):
            return saved
        storage = self.storage_of(tensor)
        need: Need
        if storage.entry.before < max(SMALLEST, tensor.numel()) * tensor.element_size():
            need = Exact("small")  # or expanded from a smaller tensor
        elif thread.call is None:  # a fused norm's
            need = Values(1)
        else:
            need = rules.need_of(tensor, thread.call)
        self.count(storage)
        storage.add(saved, need)
        if not isinstance(need, Exact):
            if (previous := thread.current.last_packable()) is not None:
                saved.previous = weakref.ref(previous)
            # A fused norm unpacks its own copy, so that a backward in parts can free the other.
            if thread.call is not None or not tensor.is_contiguous():
                thread.current.packable.append(weakref.ref(saved))
        return saved

    def unpack(self, packed: object) -> Tensor:
        assert isinstance(packed, SavedTensor)
        self.has_unpacked |= in_backward()  # `convolve` also reads saved tensors
        return packed.unpack()

    def accepts(self, x: Tensor) -> bool:
        with without_function_modes():
            if not self.can_hook():
                return False
            self.pack_unused(_MOST_CHECKED)
            self.thread.channel_dim = 1
            return x.grad_fn is not None and x.numel() >= SMALLEST

    def replaced(self, x: Tensor, nbytes: int) -> None:
        with without_function_modes():
            storage = self.storage_of(x)
        self.count(storage)
        storage.entry.packed += nbytes

    def rebuilds(self, y: Tensor, rebuild: Callable[[], Tensor]) -> None:
        with without_function_modes():
            self.storage_of(y).norm_output = SavedTensor(y), rebuild
