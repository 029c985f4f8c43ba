"""The embedding layer: one vector per token of a batch."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding

from qa_dist.config.schema import ModelConfig
from qa_dist.data.examples import vocabulary as vocab
from qa_dist.model.batches import Batch
from qa_dist.model.kernels import CPU_KERNEL_SETTINGS
from qa_dist.model.layers import build_dropout
from qa_dist.model.ops.int16 import Linear

_SHAPE_WIDTH = 7


class CharCNN(nn.Module):
    """Kim's convolution over characters, max-pooled: (U, chars) → (U, width)."""

    def __init__(self, config: ModelConfig, alphabet_size: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(
            vocab.FIRST_CHAR + alphabet_size, config.char_size, padding_idx=vocab.PADDING_CHAR
        )
        filter_count = -(-width // len(config.char_widths))
        self.width = filter_count * len(config.char_widths)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(config.char_size, filter_count, kernel_size, padding=kernel_size // 2)
            for kernel_size in config.char_widths
        )
        self.kernels = "auto"

    def forward(self, chars: Tensor) -> Tensor:
        is_float32 = self.embedding.weight.dtype == torch.float32
        if chars.is_cpu and self.kernels in CPU_KERNEL_SETTINGS and is_float32:
            return self.forward_fused(chars)
        return self.forward_native(chars)

    def forward_fused(self, chars: Tensor) -> Tensor:
        from qa_dist.model.kernels.cpu_chars import convolve_and_pool

        alphabet = self.embedding(torch.arange(self.embedding.num_embeddings))
        features = [
            convolve_and_pool(chars, alphabet, *conv.parameters()) for conv in self.convolutions
        ]
        return torch.cat(features, dim=1)

    def forward_native(self, chars: Tensor) -> Tensor:
        x = self.embedding(chars).mT
        features = torch.cat([conv(x)[..., : x.shape[-1]] for conv in self.convolutions], dim=1)
        # The ReLU follows the pool, where it is cheaper. It makes zeros at the padding neutral.
        return (features * (chars != vocab.PADDING_CHAR)[:, None]).amax(dim=-1).relu()


class Highway(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = Linear(width, width)
        self.transform = Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        gate = self.gate(x).sigmoid()
        return torch.lerp(x.to(gate.dtype), self.transform(x).relu(), gate)


class Embedding(nn.Module):
    """Gives the passages (P, N, self.width) and the questions (B, M, self.width) of a batch."""

    width: int

    def __init__(self, config: ModelConfig, vocabulary: vocab.Vocabulary) -> None:
        super().__init__()

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


class WordEmbedding(Embedding):
    def __init__(self, config: ModelConfig, vocabulary: vocab.Vocabulary) -> None:
        super().__init__(config, vocabulary)
        width = vocabulary.vector_width
        self.unknown = nn.Parameter(0.1 * torch.randn(vocab.SHAPE_COUNT, width))
        self.tuning = None
        if vocabulary.tuned_words:
            offsets = torch.zeros(1 + len(vocabulary.tuned_words), width)
            self.tuning = nn.Embedding.from_pretrained(offsets, freeze=False, padding_idx=0)
        self.dropout = build_dropout("scores", config)

        char_width = config.hidden_size // 2 if config.characters else 0
        self.projection: nn.Module = nn.Identity()
        if config.projection:
            projected_width = config.hidden_size - char_width
            self.projection = Linear(width, projected_width, bias=False)
            width = projected_width
        self.chars = CharCNN(config, len(vocabulary.alphabet), char_width) if char_width else None
        width += self.chars.width if self.chars else 0
        self.highway = nn.Sequential(*(Highway(width) for _ in range(config.highway_layers)))

        self.shapes = nn.Embedding(vocab.SHAPE_COUNT, _SHAPE_WIDTH) if config.word_shape else None
        self.match_flag = config.match_flag
        self.width = width
        if config.word_shape:
            self.width += _SHAPE_WIDTH
        if config.match_flag:
            self.width += 1

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        # Features that depend only on the word are computed once per distinct word. Without
        # dropout, that includes the projection and the highway layers.
        tokens = torch.cat([batch.passages.flatten(), batch.questions.flatten()])
        word_features = [self._embed_words(batch)]
        if self.chars:
            word_features.append(self.chars(batch.chars))
        if self.training and self.dropout.probability:
            x = self._combine_features(*(embedding(tokens, part) for part in word_features))
        else:
            x = embedding(tokens, self._combine_features(*word_features))

        features = [self.shapes(batch.shapes[tokens])] if self.shapes else []
        if self.match_flag:
            features.append(_compute_match_flags(batch)[:, None])
        if features:
            x = torch.cat([x, *(feature.to(x.dtype) for feature in features)], dim=1)
        passages, questions = x.split([batch.passages.numel(), batch.questions.numel()])
        return (
            passages.unflatten(0, batch.passages.shape),
            questions.unflatten(0, batch.questions.shape),
        )

    def _embed_words(self, batch: Batch) -> Tensor:
        has_shape_vector = (batch.shapes == vocab.SLOT) | (batch.shapes >= vocab.MIXED_DIGITS)
        unknown_vectors = embedding(
            torch.where(has_shape_vector, batch.shapes, vocab.OTHER), self.unknown
        )
        vectors = torch.where(batch.unknown[:, None], unknown_vectors, batch.vectors)
        return vectors + self.tuning(batch.tuned) if self.tuning else vectors

    def _combine_features(self, vectors: Tensor, char_features: Tensor | None = None) -> Tensor:
        x = self.projection(self.dropout(vectors))
        return self.highway(x if char_features is None else torch.cat([x, char_features], dim=1))


def _compute_match_flags(batch: Batch) -> Tensor:
    """Flag each passage token, then each question token, that occurs in the other text."""
    passages = batch.folded[batch.passages]
    questions = batch.folded[batch.questions]
    is_match = (passages[:, :, None] == questions[:, None, :]) & (passages[:, :, None] != 0)
    return torch.cat([is_match.any(dim=2).flatten(), is_match.any(dim=1).flatten()])
