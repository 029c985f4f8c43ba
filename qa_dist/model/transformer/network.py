"""A `transformers` question-answering model, with faster attention, dropout and linear layers."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.initialization import no_init_weights

from qa_dist.config.schema import ModelConfig
from qa_dist.model.layers import Text, mask_logits
from qa_dist.model.ops.dropout import Dropout
from qa_dist.model.ops.int16 import Linear
from qa_dist.model.transformer.attention import ATTENTION_BACKEND
from qa_dist.model.transformer.batches import SubwordBatch
from qa_dist.model.transformer.freezing import find_layers, freeze_encoder, get_depths


class TransformerNetwork(nn.Module):
    """A plug-in subclasses this, and overrides `compute_scores` or adds `compute_extra_losses`."""

    def __init__(self, config: ModelConfig, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.config = config
        self.model = model
        if config.freezes_weights:
            freeze_encoder(model, config)
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = Linear  # which keeps its parameters, and any tie between them
            for name, child in module.named_children():
                if type(child) is nn.Dropout:
                    setattr(module, name, Dropout(child.p))
        self.train()

    def get_encoder_depths(self) -> dict[nn.Parameter, int]:
        return get_depths(self.model)

    def checkpoint_activations(self) -> None:
        """Keep only each layer's input, and compute the rest again in the backward pass."""
        for layer in find_layers(self.model):
            # Under ZeRO 3 a parameter's shape changes, which the check would take for an error.
            layer.forward = partial(
                checkpoint, layer.forward, use_reentrant=False, determinism_check="none"
            )

    def compute_states(self, batch: SubwordBatch) -> Tensor:
        """Return (B, T, `model.config.hidden_size`): the top layer's state of each input token."""
        outputs = self.model(**batch.get_encoder_inputs(), output_hidden_states=True)
        return outputs.hidden_states[-1][:, : batch.tokens.shape[1]]

    def compute_scores(self, batch: SubwordBatch) -> Tensor:
        """Return (B, T, 2): each input token's scores as the answer's start and as its end."""
        outputs = self.model(**batch.get_encoder_inputs())
        return torch.stack([outputs.start_logits, outputs.end_logits], dim=2)

    def forward(self, batch: SubwordBatch) -> Tensor:
        """Return the logits (B, 2, T) of the first token, for no answer, and then of the window."""
        window = Text.of(batch.select_window(self.compute_scores(batch)), batch.passage_lengths + 1)
        return mask_logits(window.states.mT, window.mask[:, None, :])


def read_encoder_config(
    directory: Path, dropout: float | None = None
) -> transformers.PreTrainedConfig:
    config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    config.num_labels = 2
    for key, value in config.to_dict().items():
        if dropout is not None and "dropout" in key and isinstance(value, int | float):
            setattr(config, key, dropout)
    return config


def build_encoder(
    config: transformers.PreTrainedConfig, weights_directory: Path | None
) -> transformers.PreTrainedModel:
    """Build the encoder and its span head. Its weights are mapped from files, or left unset."""
    transformers.logging.set_verbosity_error()  # `probe` has checked the missing weights
    transformers.logging.disable_progress_bar()
    options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
    if transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING[type(config)].is_backend_compatible():
        options["attn_implementation"] = ATTENTION_BACKEND
    model_class = transformers.AutoModelForQuestionAnswering
    if weights_directory:
        return model_class.from_pretrained(weights_directory, config=config, **options)
    with no_init_weights():
        return model_class.from_config(config, **options)
