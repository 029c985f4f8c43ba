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
    # DeepSpeed gathers a weight when its module is called. Our recurrent layers read theirs
    # otherwise, as a plug-in may, so all but the encoder's stay gathered throughout a step.
    for name, parameter in network.named_parameters():
        if not name.startswith("model."):
            deepspeed.zero.register_external_parameter(network, parameter)
            parameter.ds_persist = True


def gather_tensor(tensor: Tensor) -> Tensor:
    """Return the whole of a parameter or buffer. It is called on all ranks."""
    import deepspeed

    with deepspeed.zero.GatheredParameters([tensor]):
        return tensor.detach().clone()
