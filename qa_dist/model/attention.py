"""The attentions. To add one, write its class here and name it in BUILTIN_PARTS.

As in the papers, `c` is the passage (B, N, 2h), `q` the question (B, M, 2h), and `a` the
attention-weighted sum of question states at each passage position.
"""

import torch
from torch import Tensor, nn

from qa_dist.config.schema import ModelConfig
from qa_dist.model.layers import RecurrentLayer, Text, build_dropout, mask_logits, masked_softmax
from qa_dist.model.ops.int16 import Linear


class Attention(nn.Module):
    """Computes a question-aware passage representation of shape (B, N, self.width)."""

    width: int

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.size = 2 * config.hidden_size  # of c and q
        self.drop_in_scores = build_dropout("scores", config)
        self.drop_a = build_dropout("inputs", config)

    def forward(self, passage: Text, question: Text) -> Tensor:
        raise NotImplementedError


class Dot(Attention):
    """[c; a], scored by c qᵀ."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.width = 2 * self.size

    def scores(self, c: Tensor, q: Tensor) -> Tensor:
        return c @ q.mT

    def forward(self, passage: Text, question: Text) -> Tensor:
        c = passage.states
        q = question.states
        scores = self.scores(self.drop_in_scores(c), self.drop_in_scores(q))
        a = masked_softmax(scores, question.mask[:, None, :], dim=2) @ q
        return torch.cat([c, self.drop_a(a)], dim=2)


class Quadratic(Dot):
    """[c; a], scored by c W qᵀ."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        # From a random W, some seeds stay on a plateau until identical tokens get high scores.
        self.weight = nn.Parameter(torch.eye(self.size))

    def scores(self, c: Tensor, q: Tensor) -> Tensor:
        return c @ (q @ self.weight.T).mT  # the question is the shorter side


class Semidefinite(Quadratic):
    """[c; a], scored by c W Wᵀ qᵀ: positive semidefinite without a constraint to enforce."""

    def scores(self, c: Tensor, q: Tensor) -> Tensor:
        return super().scores(c, q @ self.weight)


class BiDAF(Attention):
    """[c; a; c∘a; c∘b], scored by wᵀ[c; q; c∘q]."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.width = 4 * self.size
        self.question_to_context = config.question_to_context
        bound = (6 / (self.size + 1)) ** 0.5
        # Add `bound` to the initial `w_cq`, so that the scores include a dot-product term and
        # identical tokens get high attention weights from step 0.
        dot_product_offset = torch.tensor([[0], [0], [bound]])
        self.weight = nn.Parameter(
            torch.empty(3, self.size).uniform_(-bound, bound) + dot_product_offset
        )

    def forward(self, passage: Text, question: Text) -> Tensor:
        c = passage.states
        q = question.states
        w_c, w_q, w_cq = self.weight
        keys = self.drop_in_scores(q)
        scores = self.drop_in_scores(c) @ (keys * w_cq + w_c).mT + (keys @ w_q)[:, None, :]

        row_weights = masked_softmax(scores, question.mask[:, None, :], dim=2)
        a = self.drop_a(row_weights @ q)
        if self.question_to_context == "max":
            max_scores = mask_logits(scores, question.mask[:, None, :]).amax(dim=2)
            b = masked_softmax(max_scores, passage.mask, dim=1)[:, None, :] @ c
        else:
            column_weights = masked_softmax(scores, passage.mask[:, :, None], dim=1)
            b = row_weights @ (column_weights.mT @ c)  # in this order, there is no N × N matrix
        return torch.cat([c, a, c * a, c * b], dim=2)


class Coattention(Attention):
    """[s; a] through two bidirectional GRUs, with Xiong et al.'s second-level attention `s`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        size = config.coattention_size or 2 * self.size
        self.width = 2 * size
        self.projection = Linear(self.size, self.size)
        # With random initialization, attention takes epochs to align identical tokens.
        nn.init.eye_(self.projection.weight)
        nn.init.zeros_(self.projection.bias)
        self.sentinels = nn.Parameter(torch.randn(2, self.size) / self.size**0.5)
        self.layers = nn.ModuleList(
            RecurrentLayer(config, input_size, "gru", size)
            for input_size in (2 * self.size, self.width)
        )

    def forward(self, passage: Text, question: Text) -> Tensor:
        c, c_mask = _prepend_sentinel(self.sentinels[0], passage.states, passage.mask)
        projected = self.projection(question.states).tanh()
        q, q_mask = _prepend_sentinel(self.sentinels[1], projected, question.mask)

        affinity = self.drop_in_scores(c) @ self.drop_in_scores(q).mT
        alpha = masked_softmax(affinity[:, 1:], q_mask[:, None, :], dim=2)
        beta = masked_softmax(affinity, c_mask[:, :, None], dim=1)
        x = torch.cat([alpha @ (beta.mT @ c), self.drop_a(alpha @ q)], dim=2)
        for layer in self.layers:
            x = layer(x, passage.lengths)
        return x


def _prepend_sentinel(sentinel: Tensor, states: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    sentinel_states = sentinel.to(states.dtype).expand(len(states), 1, -1)
    return torch.cat([sentinel_states, states], dim=1), nn.functional.pad(mask, (1, 0), value=True)


class Dual(Attention):
    """BiDAF's attention concatenated with coattention."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.bidaf = BiDAF(config)
        self.coattention = Coattention(config)
        self.width = self.bidaf.width + self.coattention.width

    def forward(self, passage: Text, question: Text) -> Tensor:
        return torch.cat([self.bidaf(passage, question), self.coattention(passage, question)], 2)
