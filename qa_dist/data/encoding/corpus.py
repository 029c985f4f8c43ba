"""A data set as flat arrays, which are stored once and then memory-mapped."""

import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cached_property, lru_cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from qa_dist.data.encoding.labels import AnswerLocator, TokenizedPassage, locate_answer
from qa_dist.data.encoding.tokens import TOKENIZERS, Tokenizer
from qa_dist.data.formats.layouts import Question
from qa_dist.errors import InputError

MAX_QUESTION_TOKENS = 1_000

UNANSWERABLE = -1
ANSWER_NOT_FOUND = -2  # the answer's text is not in the passage, or its position is ambiguous
UNLABELLED = -3  # the file gives no answer, or a blank one

Indices = NDArray[np.int64]


class QuestionRecord(NamedTuple):
    id: str
    text: str
    golds: list[str] | None  # empty if unanswerable, None if unlabelled


class TooLongError(InputError):
    """A question is over its limit."""


class Ragged:
    """Variable-length rows, concatenated in one array."""

    def __init__(self, values: np.ndarray, bounds: Indices) -> None:
        self.values = values
        self.bounds = bounds

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.bounds[row] : self.bounds[row + 1]]

    def get_lengths(self, rows: Indices) -> Indices:
        return self.bounds[rows + 1] - self.bounds[rows]

    def get_text(self, row: int) -> str:
        return self[row].tobytes().decode("utf-8", "surrogatepass")


class Corpus:
    """Deduplicated words and passages, and the questions that index into them."""

    def __init__(self, arrays: dict[str, np.ndarray], counts: dict[str, int]) -> None:
        def get_ragged(name: str) -> Ragged:
            return Ragged(arrays[name], arrays[f"{name}_bounds"])

        self.arrays = arrays
        self.counts = counts  # of repaired, widened and unlabelled answers, if it was just encoded
        self.passages = get_ragged("passages")  # indices into `words`
        self.offsets = get_ragged("offsets")
        self.passage_texts = get_ragged("passage_texts")
        self.questions = get_ragged("questions")
        self.records = get_ragged("records")  # QuestionRecord, as JSON
        self.passage_of: Indices = arrays["passage_of"]
        self.answers: Indices = arrays["answers"]  # first and last token, or a sentinel twice
        # Stored, so that the checks before each run need not read every passage.
        self.word_counts: Indices = arrays["word_counts"]  # over the passages
        self.passage_hashes = arrays["passage_hashes"]
        self._decode_passage = lru_cache(16)(self.passage_texts.get_text)

    def __len__(self) -> int:
        return len(self.passage_of)

    @cached_property
    def words(self) -> list[str]:
        return self.arrays["words"].tobytes().decode("utf-8", "surrogatepass").split(" ")

    def get_passage_lengths(self, examples: Indices) -> Indices:
        return self.passages.get_lengths(self.passage_of[examples])

    def get_record(self, example: int) -> QuestionRecord:
        return QuestionRecord(*json.loads(self.records.get_text(example)))

    def get_passage_text(self, example: int) -> str:
        return self._decode_passage(self.passage_of[example])

    def get_span_text(self, example: int, start: int, end: int) -> str:
        return self.get_passage_text(example)[start:end]

    def get_character_spans(self, examples: Indices, first: Indices, last: Indices) -> Indices:
        """Return the character spans (examples, 2) of tokens `first` to `last`, or (0, 0)."""
        spans = np.zeros((len(examples), 2), np.int64)
        is_span = (first >= 0) & (self.get_passage_lengths(examples) > 0)
        row_starts = self.offsets.bounds[self.passage_of[examples]]
        positions = np.stack([row_starts + 2 * first, row_starts + 2 * last + 1], axis=1)
        spans[is_span] = self.offsets.values[positions[is_span]]
        return spans

    def hash_content(self) -> str:
        hasher = xxhash.xxh3_64()
        for name in sorted(self.arrays):
            hasher.update(self.arrays[name].data)
        return hasher.hexdigest()

    def save(self, directory: Path) -> None:
        for name, values in self.arrays.items():
            np.save(directory / f"{name}.npy", values)

    @classmethod
    def open(cls, directory: Path) -> "Corpus":
        files = directory.glob("*.npy")
        return cls({file.stem: np.asarray(np.load(file, mmap_mode="r")) for file in files}, {})


class _RaggedBuilder:
    def __init__(self, typecode: str) -> None:
        self.values = array(typecode)
        self.bounds = array("q", [0])

    def add(self, row: list[int] | str) -> None:
        if isinstance(row, str):
            self.values.frombytes(row.encode("utf-8", "surrogatepass"))
        else:
            self.values.fromlist(row)
        self.bounds.append(len(self.values))


def encode_corpus(
    questions: Iterable[Question],
    tokenizer: Tokenizer = TOKENIZERS["words"],
    locator: AnswerLocator = locate_answer,
) -> Corpus:
    builders = {name: _RaggedBuilder("i") for name in ("passages", "offsets", "questions")}
    builders |= {name: _RaggedBuilder("B") for name in ("passage_texts", "records")}
    word_index: dict[str, int] = defaultdict(count().__next__)
    passage_index: dict[str, int] = {}
    passage_of = array("q")
    answers = array("q")
    counts = Counter[str]()
    passage = TokenizedPassage("", [], [])

    for question in questions:
        if (row := passage_index.get(question.passage)) is None:
            row = passage_index[question.passage] = len(passage_index)
            tokens, offsets = tokenizer.tokenize_with_offsets(question.passage)
            builders["passages"].add([word_index[token] for token in tokens])
            builders["offsets"].add(offsets)
            builders["passage_texts"].add(question.passage)
        passage_of.append(row)
        if len(tokens := tokenizer.tokenize(question.text)) > MAX_QUESTION_TOKENS:
            raise TooLongError(
                f"id {question.id!r}: the question has {len(tokens):,} tokens; "
                f"the limit is {MAX_QUESTION_TOKENS:,}"
            )
        builders["questions"].add([word_index[token] for token in tokens])
        golds = None if question.answers is None else [gold.text for gold in question.answers]
        builders["records"].add(json.dumps([question.id, question.text, golds]))

        if question.passage != passage.text:  # slicing is linear in the passage's length
            low, high = builders["offsets"].bounds[row : row + 2]
            values = builders["offsets"].values
            passage = TokenizedPassage(
                question.passage, values[low:high:2], values[low + 1 : high : 2]
            )
        answers.extend(_find_answer_tokens(question, passage, locator, counts))

    arrays = {name: np.asarray(builder.values) for name, builder in builders.items()}
    arrays |= {f"{name}_bounds": np.asarray(builder.bounds) for name, builder in builders.items()}
    words = " ".join(word_index).encode("utf-8", "surrogatepass")
    passages = (text.encode("utf-8", "surrogatepass") for text in passage_index)
    return Corpus(
        arrays
        | {
            "words": np.frombuffer(words, np.uint8),
            "passage_of": np.asarray(passage_of),
            "answers": np.asarray(answers).reshape(-1, 2),
            "word_counts": np.bincount(arrays["passages"], minlength=len(word_index)),
            "passage_hashes": hash_items(passages),
        },
        counts,
    )


def hash_items(items: Iterable[bytes] | np.ndarray) -> np.ndarray:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, items), np.uint64)


def _find_answer_tokens(
    question: Question, passage: TokenizedPassage, locator: AnswerLocator, counts: dict[str, int]
) -> tuple[int, int]:
    """Return the first and last token of the first answer that is found, and add to `counts`."""
    if question.answers is None:
        counts["unlabelled"] += 1
        return UNLABELLED, UNLABELLED
    if not question.answers:
        return UNANSWERABLE, UNANSWERABLE
    for gold in [question.label] if question.label else question.answers:
        if span := locator(gold, passage):
            first, last = passage.find_tokens(span)
            if first <= last:
                counts["repaired"] += gold.start is not None and span[0] != gold.start
                counts["widened"] += not passage.is_aligned(span)
                return first, last
    return ANSWER_NOT_FOUND, ANSWER_NOT_FOUND
