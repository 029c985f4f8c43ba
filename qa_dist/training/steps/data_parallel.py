"""The step of `train.backend=ddp`: every rank has all the weights, and they sum their gradients."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from qa_dist.model.core.transfer import Arrays, Tensors
from qa_dist.training.steps.optimizers import OPTIMIZERS, is_decayed
from qa_dist.training.steps.rates import RateSegment, join_segments, list_rate_segments
from qa_dist.training.steps.state import copy_stored_tensors, read_tensors, write_tensors
from qa_dist.training.steps.step import Step, flatten_parameters

# A CPU sums the squares in float32, which is several percent short over a whole encoder.
_NORM_CHUNK_SIZE = 1 << 22
_MIN_TABLE_SIZE = 1 << 20  # of embeddings whose gradient is handled by rows


class DataParallelStep(Step):
    """One all-reduce of the flat gradient, for a model that is too small to overlap it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.network.to(self.device)
        self.weights = flatten_parameters(self.parameters)
        self._broadcast_tensors([self.weights])
        segments, self.gradients = self._allocate_gradients(list_rate_segments(self.rate_factors))
        for table in self._list_large_tables():  # a GPU cannot capture a sparse gradient
            table.sparse = self.device.type == "cpu"  # it is added to the dense one in place
        self.optimizer = OPTIMIZERS[self.config.optimizer](self.weights, segments)
        self._decayed_weights = defaultdict(list)  # by their rate's factor
        for parameter in filter(is_decayed, self.parameters):
            self._decayed_weights[self.rate_factors[parameter]].append(parameter.data)

    def _list_large_tables(self) -> list[nn.Embedding]:
        tables = (module for module in self.network.modules() if isinstance(module, nn.Embedding))
        return [table for table in tables if table.weight.numel() >= _MIN_TABLE_SIZE]

    def _allocate_gradients(
        self, parameter_segments: list[RateSegment]
    ) -> tuple[list[RateSegment], list[Tensor]]:
        """Give each parameter its `grad`. Return the optimizer's segments, and their gradients."""
        self._flat_gradient = torch.zeros_like(self.weights)
        for parameter, segment in zip(self.parameters, parameter_segments, strict=True):
            parameter.grad = self._flat_gradient[segment.elements].view_as(parameter)
        segments = join_segments(parameter_segments)
        return segments, [self._flat_gradient[segment.elements] for segment in segments]

    def _update_weights(self, micro_batches: list[Arrays], scalars: Arrays) -> None:
        execute = self.executor.execute
        for micro_batch in micro_batches[:-1]:
            execute(self._accumulate_gradient, micro_batch)
        if self.world_size == 1:
            execute(self._accumulate_and_apply_gradient, {**micro_batches[-1], **scalars})
            return
        # Collectives stay outside the graphs, because each rank captures at different steps.
        self._accumulate_and_exchange_gradient(micro_batches[-1])
        self._broadcast_tensors(self.network.buffers())
        execute(self._apply_gradient, scalars)

    def _accumulate_gradient(self, inputs: Tensors) -> None:
        self._compute_scaled_loss(self.network, inputs).backward()

    def _accumulate_and_exchange_gradient(self, micro_batch: Arrays) -> None:
        self.executor.execute(self._accumulate_gradient, micro_batch)
        dist.all_reduce(self._flat_gradient)

    def _apply_gradient(self, inputs: Tensors) -> None:
        scale = self.loss_scale.value
        chunks = [chunk for tensor in self.gradients for chunk in tensor.split(_NORM_CHUNK_SIZE)]
        norm = get_total_norm(chunks) / scale
        clip_factor = ((self.config.clip or torch.inf) / (norm + 1e-6)).clamp(max=1)
        torch._foreach_mul_(self.gradients, clip_factor / scale)
        overflow = torch.zeros_like(norm)
        if self.loss_scale.enabled:  # otherwise a NaN must reach the loss, and fail the run
            has_overflowed = ~norm.isfinite()
            overflow = has_overflowed.float()
            for gradient in self.gradients:
                gradient.masked_fill_(has_overflowed, 0)
        lr = inputs["lr"].float()
        if self.config.weight_decay:  # decoupled, as in AdamW
            for factor, weights in self._decayed_weights.items():
                decay = lr * (factor * self.config.weight_decay)
                torch._foreach_mul_(weights, 1 - decay * (1 - overflow))
        self.optimizer.update(self.gradients, lr, overflow)
        self.loss_scale.update(overflow)
        torch._foreach_zero_(self.gradients)
        if self.config.ema:
            self._update_average([self.weights], inputs["average_weight"])

    def _accumulate_and_apply_gradient(self, inputs: Tensors) -> None:
        self._accumulate_gradient(inputs)
        self._apply_gradient(inputs)

    def _broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        if self.world_size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, src=0)

    def save(self, checkpoint_directory: Path) -> None:
        if self.rank == 0:
            state = {
                "optimizer": {"state": self._get_optimizer_state_views()},
                "scaler": self.loss_scale.state_dict(),
                "weights": self.network.state_dict(),
            }
            write_tensors(checkpoint_directory / "optimizer.pt", state)

    def load(self, checkpoint_directory: Path) -> None:
        file = checkpoint_directory / "optimizer.pt"
        stored = read_tensors(file)
        self.loss_scale.load_state_dict(stored["scaler"])
        weights = self.network.state_dict()
        views = self._get_optimizer_state_views()

        def list_tensors(state: dict[str, Any]) -> list[Tensor]:
            moments = state["optimizer"]["state"]
            indices = stored["optimizer"]["state"]  # torch.optim omits unused parameters
            return [
                *(state["weights"][name] for name in weights),
                *(moments[index][name] for index in indices for name in views[index]),
            ]

        copy_stored_tensors(file, list_tensors, {"weights": weights, "optimizer": {"state": views}})

    def _get_optimizer_state_views(self) -> dict[int, Tensors]:
        """Return the flat state as torch.optim stores it: by the index of each parameter."""
        views = {}
        offset = 0
        for index, parameter in enumerate(self.network.parameters()):
            if parameter.requires_grad:
                views[index] = {"step": self.optimizer.step_count} | {
                    name: moment[offset : offset + parameter.numel()].view_as(parameter)
                    for name, moment in self.optimizer.moments.items()
                }
                offset += parameter.numel()
        return views
