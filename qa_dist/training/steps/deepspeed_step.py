"""The step under DeepSpeed's ZeRO, which decides on the host and so cannot be captured.

DeepSpeed's fp16 mode halves the weights, and its autocast mode clips gradients while they are
still scaled. So the loss is scaled here, and each gradient unscaled before DeepSpeed sees it; it
skips a step whose gradients are not finite.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from qa_dist.errors import InputError
from qa_dist.model.core.transfer import Arrays, Tensors, upload_arrays
from qa_dist.runs.run_directory import RunSpec
from qa_dist.training.steps.optimizers import is_decayed
from qa_dist.training.steps.sharding import gather_tensor, shard_network
from qa_dist.training.steps.step import Step


class DeepSpeedStep(Step):
    def __init__(self, accelerator: Accelerator, spec: RunSpec, *arguments: Any) -> None:
        super().__init__(spec, *arguments)
        self._omits_frozen_weights = spec.config.model.freezes_weights
        self.accelerator = accelerator
        self.optimizer = self._build_optimizer()
        self._shard_size = sum(weights.numel() for weights in self.parameters) // self.world_size
        if self.loss_scale.enabled:
            for parameter in self.parameters:
                parameter.register_hook(lambda gradient: gradient / self.loss_scale.value)
        if self.config.shards_weights:
            module = self.network
            shard_network(module, self.device)
        else:  # stored checkpoints have their weights under this prefix
            module = nn.Sequential(OrderedDict(network=self.network)).to(self.device)
        self.engine, _ = accelerator.prepare(module, self.optimizer)

    def try_longest_examples(self, count: int) -> None:
        moments = torch.empty(2 * self._shard_size, device=self.device)  # the first step adds these
        super().try_longest_examples(count)
        del moments

    @contextmanager
    def use_evaluation_mode(self) -> Iterator[None]:
        with super().use_evaluation_mode():
            yield
        self.engine.empty_partition_cache()  # ZeRO 3 has prefetched weights for a backward pass

    def _build_optimizer(self) -> torch.optim.Optimizer:
        """Group the parameters by their decay and rate, in the order that checkpoints have."""
        groups = defaultdict(list)
        for parameter, factor in self.rate_factors.items():
            is_exempt = self.config.optimizer == "adamw" and not is_decayed(parameter)
            groups[is_exempt, factor].append(parameter)
        self._group_factors = [factor for _, factor in sorted(groups)]
        options = [
            {"params": parameters, "weight_decay": 0 if is_exempt else self.config.weight_decay}
            for (is_exempt, _), parameters in sorted(groups.items())
        ]
        if self.config.optimizer == "adadelta":
            return torch.optim.Adadelta(options, self.config.lr, foreach=True)
        optimizer_class = torch.optim.Adam if self.config.optimizer == "adam" else torch.optim.AdamW
        return optimizer_class(options, self.config.lr, fused=True)

    def _update_weights(self, micro_batches: list[Arrays], scalars: Arrays) -> None:
        for group, factor in zip(self.optimizer.param_groups, self._group_factors, strict=True):
            group["lr"] = factor * scalars["lr"].item()
        for count, micro_batch in enumerate(micro_batches, 1):
            inputs = upload_arrays(micro_batch, self.device)
            self._accumulate_gradient(inputs, is_last=count == len(micro_batches))
        overflow = float(self.engine.optimizer.overflow)
        self.loss_scale.update(torch.full((), overflow, device=self.device))
        if self.config.ema:
            average_weight = upload_arrays(scalars, self.device)["average_weight"]
            self._update_average(map(gather_tensor, self.parameters), average_weight)

    def _accumulate_gradient(self, inputs: Tensors, is_last: bool = False) -> None:
        loss = self._compute_scaled_loss(self.engine, inputs)
        self.accelerator.sync_gradients = is_last  # then `backward` also clips and steps
        self.accelerator.backward(loss * self.world_size)  # it averages over the ranks; we sum

    def save(self, checkpoint_directory: Path) -> None:
        scaling = {self.precision: tuple(self.loss_scale.state_dict().values())}
        self.engine.save_checkpoint(
            checkpoint_directory,
            "deepspeed",
            {"scaling": scaling},
            save_latest=False,
            exclude_frozen_parameters=self._omits_frozen_weights,
        )

    def load(self, checkpoint_directory: Path) -> None:
        if (shard_count := count_shards(checkpoint_directory)) != self.world_size:
            raise InputError(
                f"{checkpoint_directory} was saved by {shard_count} DeepSpeed ranks and cannot "
                f"resume on {self.world_size}; only train.backend=ddp can change size"
            )
        _, state = self.engine.load_checkpoint(str(checkpoint_directory), "deepspeed")
        if scaling := state["scaling"].get("fp16"):
            self.loss_scale.load_state_dict({"scale": scaling[0], "_growth_tracker": scaling[1]})


def count_shards(checkpoint_directory: Path) -> int:
    """Count the ranks among which DeepSpeed split a checkpoint. It is zero for one of DDP."""
    return len(list((checkpoint_directory / "deepspeed").glob("*optim_states.pt")))
