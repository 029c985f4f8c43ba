"""The step under DeepSpeed's ZeRO 1 or 2, which decides on the host and so cannot be captured.

DeepSpeed's fp16 mode halves the weights, and its autocast mode clips gradients while they are
still scaled. So the loss is scaled here, and each gradient unscaled before DeepSpeed sees it; it
skips a step whose gradients are not finite.
"""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from torch.nn.utils import parameters_to_vector

from qa_dist.errors import InputError
from qa_dist.model.core.transfer import Arrays, upload_arrays
from qa_dist.training.steps.optimizers import is_decayed
from qa_dist.training.steps.step import Step


class DeepSpeedStep(Step):
    def __init__(self, accelerator: Accelerator, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.accelerator = accelerator
        self.optimizer: torch.optim.Optimizer
        if self.config.optimizer == "adam":
            self.optimizer = torch.optim.Adam(self.parameters, self.config.lr, fused=True)
        elif self.config.optimizer == "adamw":
            groups = [
                {
                    "params": [
                        parameter
                        for parameter in self.parameters
                        if is_decayed(parameter) == is_group_decayed
                    ],
                    "weight_decay": self.config.weight_decay if is_group_decayed else 0,
                }
                for is_group_decayed in (True, False)
            ]
            self.optimizer = torch.optim.AdamW(groups, self.config.lr, fused=True)
        else:
            self.optimizer = torch.optim.Adadelta(self.parameters, self.config.lr, foreach=True)
        if self.loss_scale.enabled:
            for parameter in self.parameters:
                parameter.register_hook(lambda gradient: gradient / self.loss_scale.value)
        # Stored checkpoints have their weights under this prefix.
        module = nn.Sequential(OrderedDict(network=self.network))
        self.engine, _ = accelerator.prepare(module, self.optimizer)

    def _update_weights(self, micro_batches: list[Arrays], scalars: Arrays) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = scalars["lr"].item()
        for count, micro_batch in enumerate(micro_batches, 1):
            loss = self._compute_scaled_loss(self.engine, upload_arrays(micro_batch, self.device))
            # After the last micro-batch, `backward` also clips and steps. It averages; we sum.
            self.accelerator.sync_gradients = count == len(micro_batches)
            self.accelerator.backward(loss * (self.world_size * len(micro_batches)))
        overflow = float(self.engine.optimizer.overflow)
        self.loss_scale.update(torch.full((), overflow, device=self.device))
        if self.config.ema:
            average_weight = upload_arrays(scalars, self.device)["average_weight"]
            self._update_average(parameters_to_vector(self.parameters), average_weight)

    def save(self, checkpoint_directory: Path) -> None:
        scaling = {self.precision: tuple(self.loss_scale.state_dict().values())}
        self.engine.save_checkpoint(
            checkpoint_directory, "deepspeed", {"scaling": scaling}, save_latest=False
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
