"""An attention backend for `transformers`, with faster CPU dropout and a capturable mask."""

from typing import Any

import torch
import transformers
from torch import Tensor, nn

from qa_dist.model.ops.dropout import apply_dropout

ATTENTION_BACKEND = "qa_dist"


def _build_mask(attention_mask: Tensor, **arguments: Any) -> Tensor:
    """Build the mask without reading it on the host, which a CUDA graph cannot capture."""
    if arguments["mask_function"] is transformers.masking_utils.bidirectional_mask_function:
        return attention_mask[:, None, None, :].bool()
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
    if (group_size := query.shape[1] // key.shape[1]) > 1:  # grouped-query attention
        key = key.repeat_interleave(group_size, dim=1)
        value = value.repeat_interleave(group_size, dim=1)
    if query.is_cpu and dropout:  # PyTorch would draw the random numbers serially
        scores = query * (scaling or query.shape[-1] ** -0.5) @ key.mT
        # Finite, because a sliding window in the padding masks a whole row.
        scores += torch.where(attention_mask, 0, torch.finfo(scores.dtype).min / 2).to(scores.dtype)
        states = apply_dropout(scores.softmax(dim=-1), dropout) @ value
    else:
        states = nn.functional.scaled_dot_product_attention(
            query, key, value, attention_mask, dropout, scale=scaling
        )
    return states.transpose(1, 2), None


transformers.AttentionInterface.register(ATTENTION_BACKEND, _attend)
transformers.AttentionMaskInterface.register(ATTENTION_BACKEND, _build_mask)
