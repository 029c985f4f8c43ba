"""A `transformers` question-answering model, with faster attention, dropout and linear layers."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from qa_dist.model.layers import mask_logits
from qa_dist.model.ops.dropout import Dropout
from qa_dist.model.ops.int16 import Linear
from qa_dist.model.transformer.attention import ATTENTION_BACKEND
from qa_dist.model.transformer.batches import SubwordBatch


class TransformerNetwork(nn.Module):
    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        for module in model.modules():
            if type(module) is nn.Linear:
                module.__class__ = Linear  # which keeps its parameters, and any tie between them
            for name, child in module.named_children():
                if type(child) is nn.Dropout:
                    setattr(module, name, Dropout(child.p))
        self.train()

    def compute_scores(self, batch: SubwordBatch) -> Tensor:
        """Return (B, T, 2): each input token's scores as the answer's start and as its end."""
        outputs = self.model(**batch.get_encoder_inputs())
        return torch.stack([outputs.start_logits, outputs.end_logits], dim=2)

    def forward(self, batch: SubwordBatch) -> Tensor:
        """Return the logits (B, 2, T) of the first token, for no answer, and then of the window."""
        scores = self.compute_scores(batch).mT
        positions = torch.arange(scores.shape[2], device=scores.device)
        # A rotation, so that no two positions add to one gradient, which would be nondeterministic.
        sources = (batch.passage_starts[:, None] + positions[:-1] - 1) % (len(positions) - 1)
        window_scores = scores[:, :, 1:].gather(2, sources[:, None].expand(-1, 2, -1))
        scores = torch.cat([scores[:, :, :1], window_scores], dim=2)
        return mask_logits(scores, positions <= batch.passage_lengths[:, None, None])


def read_encoder_config(directory: Path) -> transformers.PreTrainedConfig:
    config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    config.num_labels = 2
    return config


def build_encoder(
    config: transformers.PreTrainedConfig, weights_directory: Path | None
) -> transformers.PreTrainedModel:
    """Build the encoder and its span head. Without `weights_directory`, the weights are random."""
    transformers.logging.set_verbosity_error()  # `probe` has checked the missing weights
    transformers.logging.disable_progress_bar()
    options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
    if transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING[type(config)].is_backend_compatible():
        options["attn_implementation"] = ATTENTION_BACKEND
    model_class = transformers.AutoModelForQuestionAnswering
    if weights_directory:
        return model_class.from_pretrained(weights_directory, config=config, **options)
    return model_class.from_config(config, **options)
