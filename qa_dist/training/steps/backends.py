"""The process group of DDP or DeepSpeed, through Accelerate.

Both keep float32 weights and run the same autocast forward pass, so that clipping, averaging,
evaluation and the saved model do not depend on the backend.
"""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from torch import Tensor, nn

from qa_dist.config.schema import TrainConfig
from qa_dist.errors import InputError
from qa_dist.model.core.weights import list_names_in_file_order, write_weights
from qa_dist.model.ops.precision import resolve_precision
from qa_dist.runs.footprint import estimate_footprint
from qa_dist.runs.process import find_free_port, release_free_memory
from qa_dist.runs.run_directory import RunSpec
from qa_dist.training.steps.data_parallel import DataParallelStep
from qa_dist.training.steps.deepspeed_step import DeepSpeedStep
from qa_dist.training.steps.overlapped import OverlappedStep
from qa_dist.training.steps.sharding import ZERO_3_SETTINGS, gather_tensor, shard_network
from qa_dist.training.steps.step import Step

# Long enough for a slow shared file system; short enough that a lost rank frees the allocation.
COLLECTIVE_TIMEOUT = timedelta(minutes=10)
_MIN_OVERLAPPED_PARAMETERS = 10_000_000  # below this, a captured step gains more than overlap
_IGNORED_VARIABLES = ("ACCELERATE_", "PMI_", "OMPI_COMM_WORLD_", "MV2_COMM_WORLD_", "MPI_LOCAL")


class Backend:
    """DDP, which on one process is plain PyTorch."""

    def __init__(self, config: TrainConfig) -> None:
        self.config = config
        # The config already includes the launcher's settings; Accelerate must not override it.
        # It would also take MPI's variables, which srun and mpirun leave, for a process group.
        for name in [name for name in os.environ if name.startswith(_IGNORED_VARIABLES)]:
            if name != "ACCELERATE_USE_CPU":
                del os.environ[name]
        self.on_gpu = uses_gpu()
        local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if self.on_gpu and local_world_size > (gpu_count := torch.cuda.device_count()):
            raise InputError(
                f"LOCAL_WORLD_SIZE={local_world_size} exceeds the {gpu_count} visible GPUs on this "
                f"node; start at most {gpu_count} processes per node"
            )
        expected_world_size = int(os.environ.get("WORLD_SIZE", 1))
        self.accelerator = self._create_accelerator()
        self.device = self.accelerator.device if self.on_gpu else torch.device("cpu")
        self.rank = self.accelerator.process_index
        self.world_size = self.accelerator.num_processes
        if self.world_size != expected_world_size:
            raise InputError(
                f"{expected_world_size} processes were started, but {self.world_size} joined"
            )
        self.precision = resolve_precision(config.precision, self.device, config.kernels)

    def _create_accelerator(self) -> Accelerator:
        handlers = []
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            handlers.append(self._build_process_group_kwargs())
        return Accelerator(cpu=not self.on_gpu, kwargs_handlers=handlers)

    def _build_process_group_kwargs(self) -> InitProcessGroupKwargs:
        return InitProcessGroupKwargs("nccl" if self.on_gpu else "gloo", timeout=COLLECTIVE_TIMEOUT)

    def create_step(self, spec: RunSpec) -> Step:
        step_class = OverlappedStep if is_overlapped(spec) else DataParallelStep
        return step_class(spec, self.device, self.precision, self.rank, self.world_size)

    def place_network(self, network: nn.Module) -> None:
        """Move a network that will only be evaluated to the ranks' devices."""
        network.to(self.device)

    def write_weights(self, network: nn.Module, path: Path) -> None:
        """Write the network's weights from rank 0. It is called on all ranks."""
        weights = network.state_dict(keep_vars=True)
        gather = gather_tensor if self.config.shards_weights else Tensor.detach
        if self.rank == 0:
            write_weights(path, weights, gather)
        else:
            for name in list_names_in_file_order(weights):
                gather(weights[name])

    def free_memory(self) -> None:
        """Release the steps to which nothing refers any longer."""
        self.accelerator.free_memory()
        release_free_memory()

    def gather(self, value: Any) -> list[Any]:
        """Return every rank's value, on every rank."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        torch.distributed.all_gather_object(values, value)
        return values

    def wait_for_ranks(self) -> None:
        self.gather(None)

    def close(self) -> None:
        self.accelerator.end_training()


class DeepSpeedBackend(Backend):
    """ZeRO 1, 2 or 3."""

    def _create_accelerator(self) -> Accelerator:
        if "WORLD_SIZE" not in os.environ:  # without these, DeepSpeed looks for MPI
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(find_free_port()))
        os.environ["DS_ACCELERATOR"] = "cuda" if self.on_gpu else "cpu"
        os.environ.pop("ACCELERATE_USE_CPU", None)  # which would silently give DDP
        import deepspeed
        from accelerate import DeepSpeedPlugin
        from transformers.integrations.deepspeed import unset_hf_deepspeed_config

        # On a CPU this would compile a C++ extension at start-up; gloo is sufficient.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        zero_settings = {"stage": self.config.zero_stage, "reduce_bucket_size": 5_000_000}
        self._settings = {
            "zero_optimization": zero_settings | ZERO_3_SETTINGS,
            "gradient_clipping": self.config.clip,
            "gradient_accumulation_steps": 1,  # the step marks its last micro-batch itself
            "train_micro_batch_size_per_gpu": 1,  # required, but used only in its reports
        }
        accelerator = Accelerator(
            deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=self._settings, zero3_init_flag=False),
            kwargs_handlers=[self._build_process_group_kwargs()],
        )
        unset_hf_deepspeed_config()  # `sharding` splits the network, once it has been built
        return accelerator

    def create_step(self, spec: RunSpec) -> Step:
        return DeepSpeedStep(
            self.accelerator, spec, self.device, self.precision, self.rank, self.world_size
        )

    def place_network(self, network: nn.Module) -> None:
        import deepspeed

        if self.config.shards_weights:
            shard_network(network, self.device)
            deepspeed.initialize(model=network, config=self._settings)  # adds the gathering hooks
        else:
            super().place_network(network)


BACKENDS = {"ddp": Backend, "deepspeed": DeepSpeedBackend}


def is_overlapped(spec: RunSpec) -> bool:
    """Return whether DDP sends the gradients during the backward pass, which prevents capture."""
    return (
        int(os.environ.get("WORLD_SIZE", 1)) > 1
        and spec.config.train.cuda_graphs is not True
        and estimate_footprint(spec).trained_parameter_count >= _MIN_OVERLAPPED_PARAMETERS
    )


def uses_gpu() -> bool:
    is_cpu_requested = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    return torch.cuda.is_available() and not is_cpu_requested
