"""A `SampleGuard` in front of an arm's model, whose layers keep their names."""

from typing import Any

from torch import nn

from trimnorm.layers import SampleGuard

_NAME = "trimnorm_input"


class GuardHolder(nn.Identity):
    """A Sequential calls every child in turn, so the child that is added must do nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.guard = SampleGuard()


def add_guard(model: nn.Module) -> None:
    model.add_module(_NAME, GuardHolder())
    model.register_forward_pre_hook(_guard_inputs, prepend=True)


def guard_of(model: nn.Module) -> nn.Module:
    return model.get_submodule(f"{_NAME}.guard")


def _guard_inputs(model: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    inputs, *targets = arguments  # a detector gets both
    return guard_of(model)(inputs), *targets
