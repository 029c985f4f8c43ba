"""One update of the weights. It is the same code on every device, and a GPU captures it.

Between the upload of a batch and the end of the step, nothing is read or decided on the host.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from qa_dist.data.encoding.corpus import Indices
from qa_dist.model.core.interface import compute_training_losses
from qa_dist.model.core.transfer import Arrays, Tensors
from qa_dist.model.ops.precision import use_precision
from qa_dist.model.serving.factory import create_model
from qa_dist.runs.run_directory import RunSpec
from qa_dist.runs.schedule import Schedule
from qa_dist.training.steps.capture import EagerExecutor
from qa_dist.training.steps.optimizers import OPTIMIZERS, LossScale, is_decayed
from qa_dist.training.steps.rates import get_rate_factors, list_rate_segments
from qa_dist.training.steps.state import read_tensors, write_tensors


class Step:
    """What every backend's step shares: the batches, the loss and the moving average."""

    def __init__(
        self,
        spec: RunSpec,
        device: torch.device,
        precision: str,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.config = spec.config.train
        self.device = device
        self.precision = precision
        self.rank = rank
        self.world_size = world_size
        self.model = create_model(spec.config, spec.data)
        self.featurizer = self.model.build_featurizer(spec.data["train"].open_corpus(), device)
        self.schedule = Schedule(spec.config, spec.data)
        torch.manual_seed(self.config.seed)  # weights are drawn on the CPU, for any device
        self.network = network = self.model.build_network().to(device)
        self.executor = EagerExecutor(self.device)
        self.parameters = get_trainable_parameters(network)
        self.rate_factors = get_rate_factors(network, self.config)
        # What is evaluated: the moving average of the weights or, without one, a plain copy.
        frozen = {id(item): item for item in network.parameters() if not item.requires_grad}
        self.averaged = copy.deepcopy(network, memo=frozen).eval()
        self._averaged_weights = flatten_parameters(get_trainable_parameters(self.averaged))
        self.averaged.requires_grad_(False)
        self.loss_scale = LossScale(precision, self.device)
        self._loss_sum = torch.zeros((), dtype=torch.float64, device=self.device)

    def run(self, step_index: int) -> int:
        """Make one update. Returns the size of the global batch."""
        _seed_generators([self.config.seed, step_index, self.rank], self.device)
        examples = self.schedule.get_batch(step_index)
        scalars = {
            "lr": np.array(self.schedule.get_learning_rate(step_index), float),
            "average_weight": np.array(1 - self.schedule.get_ema_decay(step_index), float),
        }
        self._update_weights(self._split_batch(examples), scalars)
        return len(examples)

    def read_loss_sum(self) -> float:
        """Wait for the device, and return this rank's share of the losses since the last call."""
        loss_sum = self._loss_sum.item()
        self._loss_sum.zero_()
        return loss_sum

    def save(self, checkpoint_directory: Path) -> None:
        """Write the weights and the optimizer's state. It is called on all ranks."""
        raise NotImplementedError

    def load(self, checkpoint_directory: Path) -> None:
        raise NotImplementedError

    def _update_weights(self, micro_batches: list[Arrays], scalars: Arrays) -> None:
        raise NotImplementedError

    def _split_batch(self, examples: Indices) -> list[Arrays]:
        """Return this rank's micro-batches. An empty one becomes an example of weight zero."""
        pad_to_bucket = self.device.type == "cuda"
        micro_batches: list[Arrays] = []
        own_examples = examples[self.rank :: self.world_size]
        for part in np.array_split(own_examples, self.config.accumulation):
            weight = 1 / len(examples) if len(part) else 0.0
            part = part if len(part) else examples[:1]
            indices = self.featurizer.compute_indices(part, pad_to_bucket=pad_to_bucket)
            micro_batches.append({**indices, "loss_weight": np.array(weight)})
        return micro_batches

    def _compute_scaled_loss(self, network: nn.Module, inputs: Tensors) -> Tensor:
        batch = self.featurizer.build_batch(inputs)
        with use_precision(network, self.device, self.precision):
            outputs = network(batch)
            losses = compute_training_losses(self.model, self.network, outputs, batch)
        loss = losses.sum() * inputs["loss_weight"]
        self._loss_sum += loss.detach()
        return loss * self.loss_scale.value

    @torch.no_grad()
    def _update_average(self, weights: Tensor, average_weight: Tensor) -> None:
        self._averaged_weights.lerp_(weights, average_weight.float())
        for averaged, live in zip(self.averaged.buffers(), self.network.buffers(), strict=True):
            averaged.copy_(live)


class DataParallelStep(Step):
    """DDP, as one all-reduce of the flat gradient: these models are too small to overlap it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.weights = flatten_parameters(self.parameters)
        self.gradient = torch.zeros_like(self.weights)
        self.optimizer = OPTIMIZERS[self.config.optimizer](
            self.weights, list_rate_segments(self.rate_factors)
        )
        self._decayed_weights = defaultdict(list)  # by their rate's factor
        for parameter in filter(is_decayed, self.parameters):
            self._decayed_weights[self.rate_factors[parameter]].append(parameter.data)
        self._broadcast_tensors([self.weights])

    def _update_weights(self, micro_batches: list[Arrays], scalars: Arrays) -> None:
        execute = self.executor.execute
        for micro_batch in micro_batches[:-1]:
            execute(self._accumulate_gradient, micro_batch)
        if self.world_size == 1:
            execute(self._accumulate_and_apply_gradient, {**micro_batches[-1], **scalars})
            return
        # Collectives stay outside the graphs, because each rank captures at different steps.
        execute(self._accumulate_gradient, micro_batches[-1])
        dist.all_reduce(self.gradient)
        self._broadcast_tensors(self.network.buffers())
        execute(self._apply_gradient, scalars)

    def _accumulate_gradient(self, inputs: Tensors) -> None:
        loss = self._compute_scaled_loss(self.network, inputs)
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        self.gradient += torch.cat([gradient.flatten() for gradient in gradients])

    def _apply_gradient(self, inputs: Tensors) -> None:
        scale = self.loss_scale.value
        norm = torch.linalg.vector_norm(self.gradient) / scale
        clip_factor = ((self.config.clip or torch.inf) / (norm + 1e-6)).clamp(max=1)
        self.gradient *= clip_factor / scale
        overflow = torch.zeros_like(norm)
        if self.loss_scale.enabled:  # otherwise a NaN must reach the loss, and fail the run
            overflow = (~norm.isfinite()).float()
            self.gradient.masked_fill_(overflow.bool(), 0)
        lr = inputs["lr"].float()
        if self.config.weight_decay:  # decoupled, as in AdamW
            for factor, weights in self._decayed_weights.items():
                decay = lr * (factor * self.config.weight_decay)
                torch._foreach_mul_(weights, 1 - decay * (1 - overflow))
        self.optimizer.update(self.gradient, lr, overflow)
        self.loss_scale.update(overflow)
        self.gradient.zero_()
        if self.config.ema:
            self._update_average(self.weights, inputs["average_weight"])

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
        state = read_tensors(checkpoint_directory / "optimizer.pt")
        self.network.load_state_dict(state["weights"])
        self.loss_scale.load_state_dict(state["scaler"])
        views = self._get_optimizer_state_views()
        for index, stored in state["optimizer"]["state"].items():
            for name, view in views[index].items():
                view.copy_(stored[name])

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


def get_trainable_parameters(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


@torch.no_grad()
def flatten_parameters(parameters: list[nn.Parameter]) -> Tensor:
    """Make the parameters views of one tensor, so that one kernel can update them all."""
    weights = parameters_to_vector(parameters)
    vector_to_parameters(weights, parameters)
    return weights


def _seed_generators(key: list[int], device: torch.device) -> None:
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
