"""Join each question and passage window into one sequence of subword ids."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qa_dist.data.encoding.corpus import Indices
from qa_dist.data.encoding.subwords import SubwordTokenizer
from qa_dist.data.examples.batch_plans import plan_evaluation
from qa_dist.data.examples.windows import TokenBounds, Windows
from qa_dist.data.store.pretrained import InputFormat
from qa_dist.model.core.padding import get_targets, round_geometrically, round_up
from qa_dist.model.core.transfer import Arrays, Tensors

_INFERENCE_TOKENS = {"cpu": 2048, "cuda": 32_768}
_LENGTH_MULTIPLES = {"cpu": 4, "cuda": 8}


@dataclass
class SubwordBatch:
    tokens: Tensor  # (B, T)
    lengths: Tensor  # (B,)
    passage_starts: Tensor  # (B,) the position of the window's first token
    passage_lengths: Tensor  # (B,)
    targets: Tensor  # (B, 2) 0 for no answer, or else 1 + the token of the window
    is_blank: Tensor  # (B, T) 1 for each token of the window that is only whitespace
    type_ids: Tensor | None = None  # (B, T) if the encoder takes them

    def get_encoder_inputs(self) -> Tensors:
        """Return the keyword arguments of a `transformers` model, as its tokenizer would."""
        positions = torch.arange(self.tokens.shape[1], device=self.tokens.device)
        mask = positions < self.lengths[:, None]
        inputs = {"input_ids": self.tokens, "attention_mask": mask.long()}
        return inputs if self.type_ids is None else inputs | {"token_type_ids": self.type_ids}

    def select_window(self, x: Tensor) -> Tensor:
        """Reorder (B, T, width) so that the window follows the first token. The rest is padding."""
        positions = torch.arange(x.shape[1] - 1, device=x.device)
        # A rotation, so that no two positions add to one gradient, which would be nondeterministic.
        sources = (self.passage_starts[:, None] + positions - 1) % len(positions)
        window = x[:, 1:].gather(1, sources[:, :, None].expand(-1, -1, x.shape[2]))
        return torch.cat([x[:, :1], window], dim=1)


_FIELD_NAMES = SubwordBatch.__annotations__.keys()


class SubwordFeaturizer:
    def __init__(
        self,
        windows: Windows,
        tokenizer: SubwordTokenizer,
        input_format: InputFormat,
        device: torch.device,
    ) -> None:
        self.windows = windows
        self.device = device
        self._template = tokenizer.get_pair_template()
        self._padding_id = tokenizer.encoder_config.get("pad_token_id") or 0
        self._max_tokens = input_format.max_tokens
        self._has_type_ids = input_format.has_type_ids
        if self._has_type_ids is None:
            self._has_type_ids = tokenizer.encoder_config.get("type_vocab_size", 0) > 1
        self._ids = np.array([int(word) for word in windows.corpus.words if word], np.int64)

    def compute_indices(
        self, examples: Indices, for_inference: bool = False, pad_to_bucket: bool = False
    ) -> Arrays:
        corpus = self.windows.corpus
        (questions, passages) = self._get_bounds(examples)
        lengths = self._get_lengths(examples)
        width = round_up(lengths.max(), _LENGTH_MULTIPLES[self.device.type])
        if pad_to_bucket:
            width = round_geometrically(width, sizes_per_doubling=8, minimum=64)
        positions = np.arange(min(width, self._max_tokens))
        tokens = np.full((len(examples), len(positions)), self._padding_id)
        type_ids = np.zeros_like(tokens)
        starts = np.zeros(len(examples), np.int64)
        texts = iter([(corpus.questions.values, questions), (corpus.passages.values, passages)])
        for special_id, type_id in self._template:
            offsets = positions - starts[:, None]
            if special_id is None:
                words, bounds = next(texts)
                is_part = (offsets >= 0) & (offsets < bounds.lengths[:, None])
                tokens[is_part] = self._ids[words[(bounds.starts[:, None] + offsets)[is_part]]]
                passage_starts = starts  # the passage is the last text
            else:
                is_part = offsets == 0
                tokens[is_part] = special_id
            type_ids[is_part] = type_id
            starts = starts + is_part.sum(axis=1)
        indices = {
            "tokens": tokens,
            "lengths": lengths,
            "passage_starts": passage_starts,
            "passage_lengths": passages.lengths,
            "targets": get_targets(self.windows.get_answers(examples), has_slot=True),
            "is_blank": self._find_blank_tokens(passages, positions),
        }
        return indices | {"type_ids": type_ids} if self._has_type_ids else indices

    def build_batch(self, indices: Tensors) -> SubwordBatch:
        return SubwordBatch(**{name: indices[name] for name in indices if name in _FIELD_NAMES})

    def plan_inference(self, examples: Indices) -> list[Indices]:
        max_tokens = _INFERENCE_TOKENS[self.device.type]
        plan = plan_evaluation(self._get_lengths(examples), examples, max_tokens)
        return [examples[batch] for batch in plan]

    def _get_bounds(self, examples: Indices) -> tuple[TokenBounds, TokenBounds]:
        """Return the bounds of the questions, cut to fit, and of their windows."""
        questions = self.windows.get_question_bounds(examples)
        passages = self.windows.get_passage_bounds(examples)
        room = self._max_tokens - self._special_count - passages.lengths
        return questions._replace(lengths=np.minimum(questions.lengths, room)), passages

    def _find_blank_tokens(self, passages: TokenBounds, positions: Indices) -> Indices:
        is_token = positions < passages.lengths[:, None]
        offsets = self.windows.corpus.offsets.values.reshape(-1, 2)
        starts, ends = offsets[(passages.starts[:, None] + positions)[is_token]].T
        is_blank = np.zeros(is_token.shape, np.int64)
        is_blank[is_token] = starts == ends
        return is_blank

    def _get_lengths(self, examples: Indices) -> Indices:
        questions, passages = self._get_bounds(examples)
        return questions.lengths + passages.lengths + self._special_count

    @property
    def _special_count(self) -> int:
        return len(self._template) - 2
