"""Split a network's weights among the ranks, for DeepSpeed's ZeRO 3.

An encoder is built on memory-mapped files, and each rank copies one parameter at a time. So no rank
holds the whole model, and plug-ins, adapters and the first weights are as on any other backend.
"""

from typing import Any

import torch
from torch import Tensor, nn

# In parameters. DeepSpeed's defaults keep a billion of them gathered.
ZERO_3_SETTINGS = {
    "stage3_max_live_parameters": 20_000_000,
    "stage3_max_reuse_distance": 0,
    "stage3_prefetch_bucket_size": 10_000_000,
    "sub_group_size": 10_000_000,
}


def shard_network(network: Any, device: torch.device) -> None:
    import deepspeed

    for parameter in network.parameters():
        parameter.data = parameter.data.to(device, copy=True)
        deepspeed.zero.Init(nn.ParameterList([parameter]), dtype=torch.float32)
    network.to(device)  # its buffers
    # Our recurrent layers read the weights of submodules that they never call, as plug-ins may. So
    # all but an encoder is gathered in whole parts.
    encoder = getattr(network, "model", None)
    for part in network.children() if encoder else [network]:
        if part is not encoder:
            deepspeed.utils.set_z3_leaf_module(part, True)


def gather_tensor(tensor: Tensor) -> Tensor:
    """Return the whole of a parameter or buffer. It is called on all ranks."""
    import deepspeed

    with deepspeed.zero.GatheredParameters([tensor]):
        return tensor.detach().clone()
