"""Train only part of an encoder: its upper layers, or low-rank adapters."""

from typing import Any

import transformers
from torch import Tensor, nn

from qa_dist.config.schema import ModelConfig

_LORA_SCALE = 2  # alpha divided by the rank, so that a learning rate suits every rank


def find_layers(model: transformers.PreTrainedModel) -> list[nn.Module]:
    """Return the encoder's layers, lowest first, or none if they share weights, as ALBERT's do."""
    layer_count = getattr(model.config, "num_hidden_layers", None)
    stacks = (module for module in model.base_model.modules() if isinstance(module, nn.ModuleList))
    return next((list(stack) for stack in stacks if len(stack) == layer_count), [])


def get_depths(model: transformers.PreTrainedModel) -> dict[nn.Parameter, int]:
    """Return the number of layers above each of the encoder's parameters."""
    layers = find_layers(model)
    depths = {
        parameter: len(layers) if "embed" in name else 0
        for name, parameter in model.base_model.named_parameters()
    }
    for depth, layer in enumerate(reversed(layers)):
        depths |= dict.fromkeys(layer.parameters(), depth)
    return depths


def freeze_encoder(model: transformers.PreTrainedModel, config: ModelConfig) -> None:
    """Apply `frozen_layers` and `lora_rank`. The state dict then omits the frozen weights."""
    if config.frozen_layers:
        trained_layer_count = len(find_layers(model)) - config.frozen_layers
        for parameter, depth in get_depths(model).items():
            parameter.requires_grad_(depth < trained_layer_count)
    if config.lora_rank:
        _add_adapters(model.base_model, config.lora_rank)
    parameters = model.named_parameters(remove_duplicate=False)
    model.frozen_names = [name for name, parameter in parameters if not parameter.requires_grad]
    model.register_state_dict_post_hook(_omit_frozen_weights)
    model.register_load_state_dict_pre_hook(_keep_frozen_weights)


def get_merged_weights(model: transformers.PreTrainedModel) -> dict[str, Tensor]:
    """Merge the adapters into `model`, and return all its weights under their original names."""
    for name, module in list(model.named_modules()):
        if hasattr(module, "lora_A"):
            module.merge()
            model.set_submodule(name, module.get_base_layer())
    model.frozen_names = []
    return model.state_dict()


def _add_adapters(encoder: nn.Module, rank: int) -> None:
    """Give each linear layer that is not frozen an adapter, and freeze all else."""
    import peft  # slow to import

    targets = [
        name
        for name, module in encoder.named_modules()
        if isinstance(module, nn.Linear) and module.weight.requires_grad
    ]
    config = peft.LoraConfig(r=rank, lora_alpha=_LORA_SCALE * rank, target_modules=targets)
    peft.inject_adapter_in_model(config, encoder)


def _omit_frozen_weights(model: Any, weights: dict[str, Tensor], prefix: str, _: Any) -> None:
    for name in model.frozen_names:
        del weights[prefix + name]


def _keep_frozen_weights(model: Any, weights: dict[str, Tensor], prefix: str, *_: Any) -> None:
    for name in model.frozen_names:
        weights.setdefault(prefix + name, model.get_parameter(name))
