"""Find where values stop being finite, for the error that ends a broken run."""

from contextlib import ExitStack
from functools import partial

from torch import nn

from trimnorm._torch import in_backward
from trimnorm.common import hooks
from trimnorm.common.batches import named_tensors


class Diagnosis:
    """Watches the outermost calls of a model until `close`.

    Every module gets hooks, since a trainer may call the model's parts and never the whole.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.depth, self.called, self.finite_inputs = 0, False, True
        self.fault: str | None = None
        stack = ExitStack()
        self.close = stack.close
        for name, module in model.named_modules():
            hooks.before(stack, module, self._enter)
            hooks.after(stack, module, partial(self._leave, repr(name) if name else "the model"))

    def _enter(self, args: tuple, kwargs: dict) -> None:
        if self.depth == 0 and not in_backward():
            self.called, self.finite_inputs = True, _is_finite((args, kwargs))
        self.depth += not in_backward()

    def _leave(self, name: str, args: tuple, output: object) -> None:
        self.depth -= not in_backward()
        if self.depth or self.fault or in_backward() or _is_finite(output):
            return
        if not self.finite_inputs:
            self.fault = (
                f"The inputs of {name} were not finite; mend the data, or repair it with "
                "trimnorm.add_guard"
            )
        elif not _is_finite(list(self.model.parameters())):
            self.fault = (
                f"The outputs of {name} were not finite, and neither are its weights; load an "
                "earlier checkpoint"
            )
        else:
            self.fault = (
                f"The outputs of {name} were not finite, though all that it was given was; look "
                "for an overflow in half precision, or lower the learning rate"
            )

    def __str__(self) -> str:
        if not self.called:
            return "Run the model without torch.compile to learn which of its values are at fault"
        return self.fault or (
            "Only the gradients were at fault; look for NaN targets, which StepGuard.sound leaves "
            "out, or for a log, root or quotient of zero in the loss"
        )


def _is_finite(value: object) -> bool:
    return all(t.is_sparse or t.isfinite().all() for _, t in named_tensors(value))
