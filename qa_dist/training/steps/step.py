"""One update of the weights. It is the same code on every device, and a GPU captures it.

Between the upload of a batch and the end of the step, nothing is read or decided on the host.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from qa_dist.data.encoding.corpus import Indices
from qa_dist.model.core.interface import compute_training_losses
from qa_dist.model.core.transfer import Arrays, Tensors, upload_arrays
from qa_dist.model.ops.precision import use_precision
from qa_dist.model.serving.factory import create_model
from qa_dist.runs.run_directory import RunSpec
from qa_dist.runs.schedule import Schedule
from qa_dist.training.steps.capture import EagerExecutor
from qa_dist.training.steps.optimizers import LossScale
from qa_dist.training.steps.rates import get_rate_factors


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
        self.network = network = self.model.build_network()  # a subclass moves it to the device
        self.executor = EagerExecutor(self.device)
        self.parameter_count = sum(parameter.numel() for parameter in network.parameters())
        self.parameters = get_trainable_parameters(network)
        self.rate_factors = get_rate_factors(network, self.config)
        self.averaged = network  # what is evaluated: the weights' moving average, if there is one
        if self.config.ema:
            frozen = {id(item): item for item in network.parameters() if not item.requires_grad}
            memo = {} if self.config.shards_weights else frozen
            self.averaged = copy.deepcopy(network, memo).to(device).eval()
            self._averaged_weights = flatten_parameters(get_trainable_parameters(self.averaged))
            self.averaged.requires_grad_(False)
        if self.config.activation_checkpointing:
            network.checkpoint_activations()  # type: ignore[operator]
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

    def try_longest_examples(self, count: int) -> None:
        """Use the memory of the run's largest micro-batch, without changing any state."""
        buffers = {buffer: buffer.clone() for buffer in self.network.buffers()}
        micro_batch = self._build_micro_batch(self.schedule.get_longest_examples(count), weight=0)
        self._accumulate_gradient(upload_arrays(micro_batch, self.device))
        for buffer, value in buffers.items():
            buffer.copy_(value)

    @contextmanager
    def use_evaluation_mode(self) -> Iterator[None]:
        modes = {module: module.training for module in self.averaged.modules()}
        self.averaged.eval()
        yield
        self.averaged.train(modes[self.averaged])
        for module, is_training in modes.items():
            module.training = is_training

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

    def _accumulate_gradient(self, inputs: Tensors) -> None:
        """Add the gradient of a micro-batch that is not the step's last."""
        raise NotImplementedError

    def _split_batch(self, examples: Indices) -> list[Arrays]:
        """Return this rank's micro-batches. An empty one becomes an example of weight zero."""
        own_examples = examples[self.rank :: self.world_size]
        return [
            self._build_micro_batch(part, weight=1 / len(examples))
            if len(part)
            else self._build_micro_batch(examples[:1], weight=0)
            for part in np.array_split(own_examples, self.config.micro_batch_count)
        ]

    def _build_micro_batch(self, examples: Indices, weight: float) -> Arrays:
        indices = self.featurizer.compute_indices(
            examples, pad_to_bucket=self.device.type == "cuda"
        )
        return {**indices, "loss_weight": np.array(weight, float)}

    def _compute_scaled_loss(self, network: nn.Module, inputs: Tensors) -> Tensor:
        batch = self.featurizer.build_batch(inputs)
        with use_precision(network, self.device, self.precision):
            outputs = network(batch)
            losses = compute_training_losses(self.model, self.network, outputs, batch)
        loss = losses.sum() * inputs["loss_weight"]
        self._loss_sum += loss.detach()
        return loss * self.loss_scale.value

    @torch.no_grad()
    def _update_average(self, parts: Iterable[Tensor], average_weight: Tensor) -> None:
        """Move the average towards the weights, which are given in consecutive parts."""
        offset = 0
        for part in parts:
            averaged_part = self._averaged_weights[offset : offset + part.numel()]
            averaged_part.lerp_(part.flatten(), average_weight.float())
            offset += part.numel()
        for averaged, live in zip(self.averaged.buffers(), self.network.buffers(), strict=True):
            averaged.copy_(live)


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
