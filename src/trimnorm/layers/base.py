"""What all filtered layers share: their settings, and how those meet a checkpoint."""

import copy
import itertools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, fx, nn

from trimnorm._torch import has_forward_hooks
from trimnorm.kernels import checks
from trimnorm.kernels.contract import Settings
from trimnorm.layers.tally import Tally

TARGET_KEY = "target"


class FilteredNorm(nn.Module):
    """Mixed in ahead of a stock norm class."""

    eps: float
    threshold: float | None
    variance_floor: float
    activation: str | None
    _target: tuple[float, float]
    _tally: Tally
    _warned: bool
    _fuse = False  # its owner may hand it the activation that follows, call by call

    # All that `_configure` and `convert` add to a stock layer.
    _ATTRIBUTES: ClassVar[tuple[str, ...]] = (
        *Settings._field_defaults,
        *("threshold", "_target", "_tally", "_warned", "_fuse"),
    )

    # Read-only, since they are folded into eps and the buffers: `convert` changes them.
    @property
    def target_mean(self) -> float:
        return self._target[0]

    @property
    def target_std(self) -> float:
        return self._target[1]

    @property
    def target(self) -> Tensor:
        """As in the state dict, whose keys distributed checkpointing looks up as attributes."""
        return torch.tensor(self._target, dtype=torch.float32, device=self._device())

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if isinstance(input, fx.Proxy):
            return self._as_fx_leaf(input, residual)
        return self._normalise(input, residual, self.activation)

    def _normalise(self, input: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
        """activation(norm(input) + residual)."""
        raise NotImplementedError

    def scratch_attributes(self) -> dict[str, object]:
        """Return stand-ins for the counters, so that a trial run leaves `status` as it was."""
        return {"_tally": copy.deepcopy(self._tally), "_warned": self._warned}

    def __delattr__(self, name: str) -> None:
        if name != "activation":  # captum's LRP takes that for a note of its own, and deletes it
            super().__delattr__(name)

    def _configure(self, settings: Settings, channels: int) -> None:
        """Take on the settings, but for eps. Parameters and buffers stay as they are."""
        self.threshold = None if settings.threshold == math.inf else settings.threshold
        self._target = settings.target_mean, settings.target_std
        self.variance_floor = settings.variance_floor
        self.activation = settings.activation
        self._tally = Tally(channels, self._device())
        self._warned = False

    def _plain_eps(self) -> float:
        return self.eps

    def _settings(self, activation: str | None = None) -> Settings:
        # Checked at each call, since people assign to these attributes.
        return checks.checked_settings(
            self.threshold, self._plain_eps(), *self._target, self.variance_floor, activation
        )

    def _device(self) -> torch.device | None:
        tensors = itertools.chain(self.parameters(recurse=False), self.buffers(recurse=False))
        return next((tensor.device for tensor in tensors), None)

    def _warn_once(self, values: int, sets: int, settings: Settings) -> None:
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing() or self._warned) and values:
            count = int(values // sets)
            if checks.warn_if_nothing_can_be_filtered(count, settings.threshold):
                self._warned = True

    def _as_fx_leaf(self, x: Any, residual: Tensor | None) -> Any:
        """Stay one node under torch.fx, as the stock layer does, and so follow train and eval."""
        keywords = {} if residual is None else {"residual": residual}
        node, path = x.tracer.create_proxy, x.tracer.path_of_module(self)
        if has_forward_hooks(self):  # traced already: don't run them twice
            return node("get_attr", path, (), {}).forward(x, **keywords)
        return node("call_module", path, (x,), keywords)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._follow_device()
        return self

    def _follow_device(self) -> None:
        self._tally.move(self._device() or self._tally.counts.device)

    def extra_repr(self) -> str:
        changed = [
            f"{name}={getattr(self, name)!r}"
            for name, default in Settings._field_defaults.items()
            if getattr(self, name) != default
        ]
        changed += ["fuse=True"] * self._fuse
        return ", ".join([super().extra_repr(), f"threshold={self.threshold}", *changed])

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._target != (0, 1):
            destination[prefix + TARGET_KEY] = self.target

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        state_dict = dict(state_dict)
        stored = state_dict.pop(prefix + TARGET_KEY, None)
        if stored is None and any(prefix + key in state_dict for key in ("weight", "running_var")):
            stored = torch.tensor([0.0, 1.0], device="cpu")
        if stored is not None and not stored.is_meta and not self._has_target(stored):
            mean, std = stored.tolist()
            error_msgs.append(
                f"{prefix.rstrip('.') or 'the layer'} was saved with target_mean={mean:g}, "
                f"target_std={std:g}, but has target_mean={self.target_mean:g}, "
                f"target_std={self.target_std:g}; build it with the saved values, load, "
                "and then call trimnorm.convert to change them"
            )
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        self._follow_device()  # assign=True moves the layer

    def _has_target(self, stored: Tensor) -> bool:
        # Checkpoints get averaged and cast to half precision, so allow for bfloat16's rounding.
        pairs = zip(stored.tolist(), self._target, strict=True)
        return all(math.isclose(saved, own, rel_tol=2**-8) for saved, own in pairs)
