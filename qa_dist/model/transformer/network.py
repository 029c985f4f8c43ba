"""A `transformers` question-answering model, with faster attention and dropout."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from qa_dist.model.dropout import Dropout, apply_dropout
from qa_dist.model.layers import mask_logits
from qa_dist.model.transformer.batches import SubwordBatch

_ATTENTION = "qa_dist"


class TransformerNetwork(nn.Module):
    def __init__(self, directory: Path, has_pretrained_weights: bool) -> None:
        super().__init__()
        transformers.logging.set_verbosity_error()  # a new head is expected
        transformers.logging.disable_progress_bar()
        options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": False}
        config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
        config.num_labels = 2
        if transformers.MODEL_FOR_QUESTION_ANSWERING_MAPPING[type(config)].is_backend_compatible():
            options["attn_implementation"] = _ATTENTION
        model_class = transformers.AutoModelForQuestionAnswering
        if has_pretrained_weights:
            self.model = model_class.from_pretrained(directory, config=config, **options)
        else:
            self.model = model_class.from_config(config, **options)
        for module in self.model.modules():
            for name, child in module.named_children():
                if type(child) is nn.Dropout:
                    setattr(module, name, Dropout(child.p))
        self.train()

    def forward(self, batch: SubwordBatch) -> Tensor:
        """Log-probabilities (B, 2, T) over the first token, for no answer, and then the window."""
        positions = torch.arange(batch.tokens.shape[1], device=batch.tokens.device)
        inputs = {"input_ids": batch.tokens, "attention_mask": positions < batch.lengths[:, None]}
        if getattr(self.model.config, "type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = batch.type_ids
        outputs = self.model(**inputs)
        scores = torch.stack([outputs.start_logits, outputs.end_logits], dim=1)
        # A rotation, so that no two positions add to one gradient, which would be nondeterministic.
        sources = (batch.passage_starts[:, None] + positions[:-1] - 1) % (len(positions) - 1)
        window_scores = scores[:, :, 1:].gather(2, sources[:, None].expand(-1, 2, -1))
        scores = torch.cat([scores[:, :, :1], window_scores], dim=2)
        return mask_logits(scores, positions <= batch.passage_lengths[:, None, None]).log_softmax(2)


def _build_mask(attention_mask: Tensor, **arguments: Any) -> Tensor:
    """The stock function reads the mask on the host, which a CUDA graph cannot capture."""
    mask = attention_mask[:, None, None, :].bool()
    if arguments["mask_function"] is transformers.masking_utils.bidirectional_mask_function:
        return mask
    arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return transformers.masking_utils.sdpa_mask(attention_mask=attention_mask, **arguments)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    scaling: float | None = None,
    dropout: float = 0,
    **_: Any,
) -> tuple[Tensor, None]:
    if query.is_cpu and dropout:  # PyTorch would draw the random numbers serially
        scores = query * (scaling or query.shape[-1] ** -0.5) @ key.mT
        scores += torch.where(attention_mask, 0, -torch.inf).to(scores.dtype)
        states = apply_dropout(scores.softmax(dim=-1), dropout) @ value
    else:
        states = nn.functional.scaled_dot_product_attention(
            query, key, value, attention_mask, dropout, scale=scaling
        )
    return states.transpose(1, 2), None


transformers.AttentionInterface.register(_ATTENTION, _attend)
transformers.AttentionMaskInterface.register(_ATTENTION, _build_mask)
