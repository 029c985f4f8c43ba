"""Code that the checks run in training processes.

torchrun --nproc_per_node 2 -m benchmarks.gpu_check.fixtures train ...
"""

import os

import torch
from torch import Tensor

from qa_dist.cli import main
from qa_dist.model.attention import Dual
from qa_dist.model.layers import Text
from qa_dist.training.steps.backends import Backend


class SynchronizingDual(Dual):
    """Reads a value on the host, which a CUDA graph cannot capture."""

    def forward(self, passage: Text, question: Text) -> Tensor:
        assert passage.lengths.max().item() > 0
        return super().forward(passage, question)


def put_ranks_on_one_gpu() -> None:
    """NCCL refuses two ranks on one GPU, so they use gloo, which also reduces CUDA tensors."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    connect = Backend._create_accelerator

    def connect_with_gloo(backend: Backend) -> object:
        torch.distributed.init_process_group("gloo")
        return connect(backend)

    Backend._create_accelerator = connect_with_gloo


if __name__ == "__main__":
    if torch.cuda.device_count() < 2:
        put_ranks_on_one_gpu()
    main()
