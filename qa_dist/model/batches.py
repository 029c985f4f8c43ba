"""Turn chosen examples into the tensors that a model reads."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qa_dist.config.plugins import list_plugins
from qa_dist.config.schema import ModelConfig
from qa_dist.data.encoding.corpus import Corpus, Indices
from qa_dist.data.encoding.vectors import MISSING, VectorStore, compute_hashed_vectors
from qa_dist.data.examples import vocabulary as vocab
from qa_dist.data.examples.batch_plans import plan_evaluation
from qa_dist.data.examples.windows import TokenBounds, Windows, WindowShape
from qa_dist.model.core.padding import get_targets, round_geometrically, round_up
from qa_dist.model.core.transfer import Arrays, Tensors, upload_arrays

WORD_CHARS = 16
_CPU_INFERENCE_TOKENS = 12_000  # a larger batch would not fit in the cache
_GPU_INFERENCE_TOKENS = 64_000  # up to 200 hidden units; wider models get fewer, to bound memory
# oneDNN compiles, and keeps, a kernel for every shape that it meets, so sizes are rounded up.
_PASSAGE_MULTIPLE = 8
_QUESTION_MULTIPLE = 16
_WORD_MULTIPLE = 128


@dataclass
class Batch:
    """B questions on P passages, which between them use U distinct words.

    Word 0 is the no-answer slot, and also fills the padding.
    """

    vectors: Tensor  # (U, width) pretrained; arbitrary for a word that has none
    unknown: Tensor  # (U,) whether it has none
    shapes: Tensor  # (U,)
    chars: Tensor  # (U, WORD_CHARS)
    tuned: Tensor  # (U,) place among the tuned words, from 1; else 0
    folded: Tensor  # (U,) equal for words that differ only in case
    passages: Tensor  # (P, N) indices into the U words
    passage_lengths: Tensor  # (P,)
    questions: Tensor  # (B, M)
    question_lengths: Tensor  # (B,)
    targets: Tensor  # (B, 2) start and end positions, or NO_TARGET
    passage_of: Tensor | None = None  # (B,) unless each question has its own row of `passages`


_FIELD_NAMES = Batch.__annotations__.keys()


class WordFeaturizer:
    """Makes batches from one corpus: the host computes indices, and the device looks them up.

    The pretrained vectors travel in the batch, not in the model. So any word of the vectors file
    is known at prediction time, and no checkpoint or gradient exchange ever carries the table.
    """

    def __init__(
        self,
        corpus: Corpus,
        config: ModelConfig,
        vocabulary: vocab.Vocabulary,
        store: VectorStore | None,
        device: torch.device,
    ) -> None:
        self.corpus = corpus
        self.config = config
        self.device = device
        self.windows = Windows(corpus, WindowShape(*vocabulary.window_shape))
        # One encoding serves all of a passage's questions, unless the embedding may read them.
        has_plain_embedding = not list_plugins(config).keys() & {"network", "embedding"}
        self._shares_passages = has_plain_embedding and not config.match_flag
        self.slot = int(vocabulary.no_answer)
        words = corpus.words
        lowered = [word.lower() for word in words]
        tuned = {word: index for index, word in enumerate(vocabulary.tuned_words, 1)}
        folded = {word: index for index, word in enumerate(lowered, 1)}
        self._vectors, self._vector_rows, is_unknown = _load_vectors(
            store, words, vocabulary, device
        )
        tables = {
            "unknown": is_unknown,
            "shapes": np.array([vocab.SLOT, *map(vocab.classify_word_shape, words)]),
            "chars": _encode_characters(["", *words], vocabulary.alphabet),
            "tuned": np.array([0, *(tuned.get(word, 0) for word in lowered)]),
            "folded": np.array([0, *(folded[word] for word in lowered)]),
        }
        self._tables = {name: torch.from_numpy(table).to(device) for name, table in tables.items()}

    def __call__(self, examples: Indices, for_inference: bool = False) -> Batch:
        indices = self.compute_indices(examples, for_inference)
        return self.build_batch(upload_arrays(indices, self.device))

    def compute_indices(
        self, examples: Indices, for_inference: bool = False, pad_to_bucket: bool = False
    ) -> Arrays:
        corpus = self.corpus
        windows = self.windows
        indices = {}
        rows = examples
        if for_inference and self._shares_passages:
            _, first_rows, indices["passage_of"] = np.unique(
                windows.get_text_keys(examples), return_index=True, return_inverse=True
            )
            rows = examples[first_rows]
        passage_bounds = windows.get_passage_bounds(rows)
        question_bounds = windows.get_question_bounds(examples)
        # An empty text is one blank word.
        passage_lengths = np.maximum(passage_bounds.lengths + self.slot, 1)
        question_lengths = np.maximum(question_bounds.lengths + self.slot, 1)
        passage_width = round_up(passage_lengths.max(), _PASSAGE_MULTIPLE)
        question_width = round_up(question_lengths.max(), _QUESTION_MULTIPLE)
        if pad_to_bucket:
            passage_width = round_geometrically(passage_width, sizes_per_doubling=4, minimum=64)
            question_width = round_geometrically(question_width, sizes_per_doubling=1, minimum=32)
        passages = self._pad_texts(corpus.passages.values, passage_bounds, passage_width)
        questions = self._pad_texts(corpus.questions.values, question_bounds, question_width)

        is_used = np.zeros(len(self._vector_rows), bool)
        is_used[0] = is_used[passages] = is_used[questions] = True
        words = np.flatnonzero(is_used)
        local_index = np.empty(len(is_used), np.int64)
        local_index[words] = np.arange(len(words))
        word_count = round_up(len(words), _WORD_MULTIPLE)
        if pad_to_bucket:  # usually under a third of the tokens are distinct
            third = round_up((passages.size + questions.size) // 3, _WORD_MULTIPLE)
            word_count = round_up(word_count, third)
        return indices | {
            "words": np.concatenate([words, np.zeros(word_count - len(words), np.int64)]),
            "passages": local_index[passages],
            "passage_lengths": passage_lengths,
            "questions": local_index[questions],
            "question_lengths": question_lengths,
            "targets": get_targets(windows.get_answers(examples), bool(self.slot)),
        }

    def build_batch(self, indices: Tensors) -> Batch:
        words = indices["words"]
        fields = {name: table.index_select(0, words) for name, table in self._tables.items()}
        fields["chars"] = fields["chars"].long()
        fields["vectors"] = self._vectors.index_select(0, self._vector_rows.index_select(0, words))
        return Batch(**fields, **{name: indices[name] for name in indices if name in _FIELD_NAMES})

    def plan_inference(self, examples: Indices) -> list[Indices]:
        max_tokens = _CPU_INFERENCE_TOKENS
        if self.device.type == "cuda":
            gpu_tokens = _GPU_INFERENCE_TOKENS * 200 // max(self.config.hidden_size, 200)
            max_tokens = max(max_tokens, gpu_tokens)
        lengths = self.windows.lengths[examples]
        keys = self.windows.get_text_keys(examples)
        plan = plan_evaluation(lengths, keys, max_tokens)
        return [examples[batch] for batch in plan]

    def _pad_texts(self, tokens: np.ndarray, bounds: TokenBounds, width: int) -> Indices:
        positions = np.arange(width) - self.slot
        real = (positions >= 0) & (positions < bounds.lengths[:, None])
        padded = np.zeros(real.shape, np.int64)
        padded[real] = tokens[(bounds.starts[:, None] + positions)[real]] + 1
        return padded


def _load_vectors(
    store: VectorStore | None, words: list[str], vocabulary: vocab.Vocabulary, device: torch.device
) -> tuple[Tensor, Tensor, np.ndarray]:
    """Return a table, the rows in it of the slot and each word, and which have no vector."""
    rows = np.full(1 + len(words), MISSING)
    if store:
        rows[1:] = store.look_up_rows(words, vocabulary.lookup)
    is_unknown = rows == MISSING
    # Pieces of words are often missing from a vectors file, and must not all look the same.
    hashes_unknown_words = store is None or vocabulary.tokens != "words"
    if store and device.type == "cpu" and not hashes_unknown_words:
        with warnings.catch_warnings(action="ignore"):  # the mapped file is only read
            return torch.from_numpy(store.table), torch.from_numpy(rows.clip(min=0)), is_unknown
    table = np.zeros((len(rows), vocabulary.vector_width), np.float32)
    if hashes_unknown_words:
        table[1:] = compute_hashed_vectors(words, vocabulary.vector_width)
    if store:
        table[~is_unknown] = store.table[rows[~is_unknown]]
    if hashes_unknown_words:
        is_unknown[1:] = False
    return torch.from_numpy(table).to(device), torch.arange(len(rows), device=device), is_unknown


def _encode_characters(words: list[str], alphabet: str) -> np.ndarray:
    """Return the first WORD_CHARS characters of each word, as indices for their embedding."""
    index = np.full(0x110000, vocab.UNKNOWN_CHAR, np.int16)
    index[[ord(char) for char in alphabet]] = vocab.FIRST_CHAR + np.arange(len(alphabet))
    index[0] = vocab.PADDING_CHAR
    return index[np.array(words, f"U{WORD_CHARS}").view(np.uint32).reshape(-1, WORD_CHARS)]
