"""Measurements of a model in training. They work on a copy, so the training keeps its bits."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from trimnorm.common.batches import Batch
from trimnorm.study.arms.replacements import norm_layers
from trimnorm.study.arms.rounding import gamma_of
from trimnorm.study.schema import Json
from trimnorm.study.training.runtime import reseed
from trimnorm.study.training.trainer import Trainer

MEASUREMENTS = 10  # in a trial, after the one at initialisation
STEP_LENGTHS = (0.5, 1.0, 2.0, 4.0)  # as multiples of the optimizer's step at the peak rate
_WEIGHTED = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)


def is_due(step: int, total_steps: int) -> bool:
    """Return whether to measure before this step: the first, the last, and evenly between."""
    last = total_steps - 1
    return any(step == last * index // MEASUREMENTS for index in range(MEASUREMENTS + 1))


def diagnose(trainer: Trainer, batch: Batch, step: int) -> Json:
    """Return the diagnostics that the study asks for, each as a table of names and numbers."""
    probe = _Probe(trainer, batch, step)
    measures: dict[str, Callable[[], dict[str, float]]] = {
        "gamma": probe.gammas,
        "activations": lambda: probe.activations,
        "gradients": probe.gradient_norms,
        "smoothness": probe.smoothness,  # last, since it moves the weights
    }
    return {
        name: {key: value if math.isfinite(value) else None for key, value in measure().items()}
        for name, measure in measures.items()
        if name in trainer.train.diagnostics
    }


class _Probe:
    """A copy of the model and its optimizer, after one forward and backward pass."""

    def __init__(self, trainer: Trainer, batch: Batch, step: int) -> None:
        self.trainer, self.batch, self.step = trainer, trainer.prepared(batch), step
        # deepcopy refuses a tensor inside a graph, such as the weight that weight_norm computes.
        held = (x for module in trainer.model.modules() for x in vars(module).values())
        copies = {
            id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and not x.is_leaf
        }
        self.model, self.optimizer = copy.deepcopy((trainer.model, trainer.optimizer), copies)
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        # Both in the order in which the layers run.
        self.activations: dict[str, float] = {}
        self.norms: dict[str, nn.Module] = {}
        names = {layer: name for name, layer in self.model.named_modules()}

        def measure_input(layer: nn.Module, inputs: tuple[Tensor, ...], named: Json) -> None:
            x = (*inputs, *named.values())[0]
            ratio = _rms(x) / _rms(layer.weight)  # type: ignore[arg-type]
            self.activations.setdefault(names[layer], ratio.item())

        def note_norm(norm: nn.Module, _: object) -> None:
            self.norms[names[norm]] = norm

        weighted = [layer for layer in names if isinstance(layer, _WEIGHTED)]
        hooks = [one.register_forward_pre_hook(measure_input, with_kwargs=True) for one in weighted]
        hooks += [n.register_forward_pre_hook(note_norm) for n in norm_layers(self.model).values()]
        self.loss, self.gradient = self._loss_and_gradient()
        for hook in hooks:
            hook.remove()

    def gammas(self) -> dict[str, float]:
        """Return the root mean square of γ·σ over each norm's channels."""
        return {
            name: getattr(norm, "target_std", 1.0) * _rms(gamma).item()
            for name, norm in self.norms.items()
            if isinstance(gamma := gamma_of(norm), Tensor)
        }

    def gradient_norms(self) -> dict[str, float]:
        """Return the norm of each convolution's and linear layer's gradient."""
        weights = {name: self.model.get_submodule(name).weight for name in self.activations}
        return {
            name: weight.grad.double().norm().item()
            for name, weight in weights.items()
            if isinstance(weight, nn.Parameter) and weight.grad is not None
        }

    @torch.no_grad()
    def smoothness(self) -> dict[str, float]:
        """Measure the batch's loss along the optimizer's next step (Santurkar et al.)."""
        start = [weight.clone() for weight in self.weights]
        if limit := self.trainer.train.clip_norm:
            nn.utils.clip_grad_norm_(self.weights, limit)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"]
        self.optimizer.step()
        moves = [weight - before for weight, before in zip(self.weights, start, strict=True)]
        # A twin or compensated arm is measured in the γ that it mimics; see `Scaling`.
        gammas = {id(gamma) for own in self.optimizer.param_groups[1:] for gamma in own["params"]}
        gain = self.trainer.gain
        gains = _joined([torch.full_like(w, gain if id(w) in gammas else 1) for w in self.weights])
        losses, changes = [], []
        for length in STEP_LENGTHS:
            for weight, before, move in zip(self.weights, start, moves, strict=True):
                weight.copy_(before + length * move)
            loss, gradient = self._loss_and_gradient()
            losses.append(loss)
            changes.append(((gradient - self.gradient) * gains).norm())
        change = torch.stack(changes)
        distance = change.new_tensor(STEP_LENGTHS) * (_joined(moves) / gains).norm()
        return {
            "loss_range": (torch.stack(losses).max() - torch.stack(losses).min()).item(),
            "gradient_change": change.max().item(),
            "curvature": (change / distance).max().item(),
        }

    @torch.enable_grad()
    def _loss_and_gradient(self) -> tuple[Tensor, Tensor]:
        """Compute both over all ranks, without autocast, and with the same dropout every time."""
        trainer, replica = self.trainer, self.trainer.replica
        reseed(replica.device, trainer.seed, "step", self.step, replica.rank)
        loss = trainer.task.loss(self.model, copy.deepcopy(self.batch))  # a model may alter it
        gradients = torch.autograd.grad(loss, self.weights, materialize_grads=True)
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.grad = replica.total(gradient.contiguous()) / replica.world_size
        mean_loss = replica.total(loss.detach().double()) / replica.world_size
        return mean_loss, _joined([w.grad for w in self.weights if w.grad is not None])


def _rms(x: Tensor) -> Tensor:
    return x.detach().double().square().mean().sqrt()


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors]).double()
