"""Report what a model's cost depends on, for launchers, which do not import torch.

python -m qa_dist.model.serving.summary < MODEL_CONFIGS_JSON
"""

import json
import sys
from typing import Any

from qa_dist.config.schema import ModelConfig
from qa_dist.model.ops.recurrence import get_recurrent_layers
from qa_dist.model.serving.factory import build_sample_network


def summarize_model(config: ModelConfig) -> dict[str, Any]:
    network = build_sample_network(config)
    return {
        "parameter_count": sum(parameter.numel() for parameter in network.parameters()),
        "hidden_sizes": [layer.ahead.hidden_size for layer in get_recurrent_layers(network)],
    }


if __name__ == "__main__":
    summaries = [summarize_model(ModelConfig(**fields)) for fields in json.load(sys.stdin)]
    print(f"\n{json.dumps(summaries)}")  # on a line of its own, since a plug-in may print
