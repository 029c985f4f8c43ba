"""Optimizers over one flat tensor, and the loss scale. None of them reads a value on the host.

State is named and stored as torch.optim's is.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from qa_dist.training.steps.rates import RateSegment

INITIAL_LOSS_SCALE = 2.0**12
LOSS_SCALE_GROWTH_INTERVAL = 2000  # steps without overflow before the scale doubles


class LossScale:
    """GradScaler's rule: halve on overflow, and double after an interval without one."""

    def __init__(self, precision: str, device: torch.device) -> None:
        self.enabled = precision == "fp16"
        self.value = torch.full((), INITIAL_LOSS_SCALE if self.enabled else 1.0, device=device)
        self._growth_tracker = torch.zeros((), dtype=torch.int32, device=device)

    def update(self, overflow: Tensor) -> None:
        if self.enabled:
            interval = LOSS_SCALE_GROWTH_INTERVAL
            torch._amp_update_scale_(self.value, self._growth_tracker, overflow, 2, 0.5, interval)

    def state_dict(self) -> dict[str, Any]:
        if not self.enabled:
            return {}
        return {"scale": self.value.item(), "_growth_tracker": self._growth_tracker.item()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.enabled and state:
            self.value.fill_(state["scale"])
            self._growth_tracker.fill_(state["_growth_tracker"])


class FlatOptimizer:
    moment_names: tuple[str, str]

    def __init__(self, weights: Tensor, segments: list[RateSegment]) -> None:
        self.weights = weights
        self.segments = segments
        self.moments = {name: torch.zeros_like(weights) for name in self.moment_names}
        self.step_count = weights.new_zeros(())

    def update(self, gradients: list[Tensor], lr: Tensor, overflow: Tensor) -> None:
        """Apply each segment's gradient. With `overflow` 1, they must be zero; nothing changes."""
        raise NotImplementedError


class Adadelta(FlatOptimizer):
    """Zeiler, "ADADELTA: An Adaptive Learning Rate Method". torch.optim's cannot skip a step."""

    moment_names = "square_avg", "acc_delta"
    RHO = 0.9
    EPSILON = 1e-6

    def update(self, gradients: list[Tensor], lr: Tensor, overflow: Tensor) -> None:
        is_applied = 1 - overflow
        weight = (1 - self.RHO) * is_applied
        for (elements, factor), gradient in zip(self.segments, gradients, strict=True):
            gradient_squares, delta_squares = (moment[elements] for moment in self.moments.values())
            gradient_squares.lerp_(gradient.square(), weight)
            delta = (delta_squares + self.EPSILON).div_(gradient_squares + self.EPSILON)
            delta.sqrt_().mul_(gradient)
            self.weights[elements].addcmul_(delta, lr, value=-factor)
            delta_squares.lerp_(delta.square_(), weight)
        self.step_count += is_applied


class Adam(FlatOptimizer):
    moment_names = "exp_avg", "exp_avg_sq"

    def update(self, gradients: list[Tensor], lr: Tensor, overflow: Tensor) -> None:
        first_moment, second_moment = self.moments.values()
        groups = defaultdict(list)
        for (elements, factor), gradient in zip(self.segments, gradients, strict=True):
            groups[factor].append((elements, gradient))
        for factor, group in groups.items():
            adam(
                params=[self.weights[elements] for elements, _ in group],
                grads=[gradient for _, gradient in group],
                exp_avgs=[first_moment[elements] for elements, _ in group],
                exp_avg_sqs=[second_moment[elements] for elements, _ in group],
                max_exp_avg_sqs=[],
                state_steps=list(self.step_count.repeat(len(group))),  # which it increments
                fused=True,
                found_inf=overflow,
                lr=lr * factor,
                beta1=0.9,
                beta2=0.999,
                eps=1e-8,
                weight_decay=0,
                amsgrad=False,
                maximize=False,
            )
        self.step_count += 1 - overflow


OPTIMIZERS = {"adadelta": Adadelta, "adam": Adam, "adamw": Adam}  # the step applies the decay


def is_decayed(parameter: Tensor) -> bool:
    """Return whether weight decay applies, which it does not to biases and normalization scales."""
    return parameter.ndim > 1
