"""An auxiliary classifier for whether a question has an answer."""

import torch
from torch import Tensor, nn

from qa_dist.config.schema import ModelConfig
from qa_dist.model.layers import Text, masked_softmax
from qa_dist.model.ops.dropout import Dropout
from qa_dist.model.ops.int16 import Linear


class Verifier(nn.Module):
    """Adds to the no-answer slot's scores.

    An unanswerable question mostly differs from an answerable one by a word that the passage does
    not support. No passage position attends to such a word, so it does not affect earlier layers.
    Here each question word attends over the passage for its own evidence.
    """

    def __init__(self, config: ModelConfig, modeled_width: int) -> None:
        super().__init__()
        size = config.hidden_size
        self.likeness = nn.Parameter(torch.full([2 * size], 4 / size**0.5))
        self.relevance = Linear(modeled_width, 1, bias=False)
        self.compare = Linear(6 * size, size)
        self.judge = nn.Sequential(
            Linear(2 * size + 2 * modeled_width, size),
            nn.ReLU(),
            Dropout(config.dropout),
            Linear(size, 1),
        )

    def forward(self, scores: Tensor, modeled: Tensor, passage: Text, question: Text) -> Tensor:
        """Start and end scores (B, 2, N), with the no-answer logit added at the slot."""
        is_slot = torch.arange(scores.shape[2], device=scores.device) == 0
        # A finite fill value keeps the softmax defined for an empty passage.
        span_weights = scores.masked_fill(is_slot, -1e4).softmax(dim=2)
        answer_states = (span_weights.to(modeled.dtype) @ modeled).flatten(1)
        no_answer_logit = self.judge(
            torch.cat(
                [self._pool_mismatch_features(modeled, passage, question), answer_states], dim=1
            )
        )
        return scores + no_answer_logit[:, None] * is_slot

    def _pool_mismatch_features(self, modeled: Tensor, passage: Text, question: Text) -> Tensor:
        """Max- and mean-pool the differences between question words and their evidence."""
        c = passage.states
        q = question.states
        affinity = (q * self.likeness) @ c.mT + self.relevance(modeled).mT
        evidence = masked_softmax(affinity, passage.mask[:, None, :], dim=2) @ c
        mismatch = self.compare(torch.cat([q, q - evidence, q * evidence], dim=2)).relu()
        mismatch = mismatch * question.mask[:, :, None]
        max_pooled = mismatch.amax(dim=1)
        mean_pooled = mismatch.sum(dim=1) / question.lengths[:, None]
        return torch.cat([max_pooled, mean_pooled], dim=1)
