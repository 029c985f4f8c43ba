"""Each parameter's learning rate, as a multiple of the schedule's."""

from itertools import accumulate, groupby, pairwise, starmap
from operator import attrgetter
from typing import Any, NamedTuple

from torch import nn

from qa_dist.config.schema import TrainConfig


class RateSegment(NamedTuple):
    elements: slice  # of the flat weights
    factor: float


def get_rate_factors(network: Any, config: TrainConfig) -> dict[nn.Parameter, float]:
    """Return the factor of each trainable parameter, in the network's order."""
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if not (config.layer_lr_decay or config.head_lr):
        return dict.fromkeys(parameters, 1.0)
    depths = network.get_encoder_depths()
    decay = config.layer_lr_decay or 1.0
    head_factor = (config.head_lr or config.lr) / config.lr
    return {
        parameter: decay ** depths[parameter] if parameter in depths else head_factor
        for parameter in parameters
    }


def list_rate_segments(factors: dict[nn.Parameter, float]) -> list[RateSegment]:
    """Return each parameter's segment."""
    bounds = pairwise(accumulate((parameter.numel() for parameter in factors), initial=0))
    return list(map(RateSegment, starmap(slice, bounds), factors.values()))


def join_segments(segments: list[RateSegment]) -> list[RateSegment]:
    """Join consecutive segments of one rate, which a single kernel can update."""
    groups = (list(group) for _, group in groupby(segments, attrgetter("factor")))
    return [
        RateSegment(slice(group[0].elements.start, group[-1].elements.stop), group[0].factor)
        for group in groups
    ]
