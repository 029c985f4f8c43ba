"""What a model learns about its training data's words, beyond the pretrained vectors."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from qa_dist.data.examples.training_set import TrainingSet
from qa_dist.data.examples.windows import LARGEST_WINDOW
from qa_dist.data.store.pretrained import PRETRAINED_TOKENS

MAX_ALPHABET = 1000
PADDING_CHAR = 0
UNKNOWN_CHAR = 1
FIRST_CHAR = 2

SLOT, OTHER, LOWER, CAPITALISED, UPPER, PUNCTUATION, MIXED_DIGITS, NUMERAL = range(8)
_MAX_NUMERAL_LENGTH = 5
SHAPE_COUNT = NUMERAL + _MAX_NUMERAL_LENGTH


@dataclass(frozen=True)
class Vocabulary:
    """The defaults describe the models of format 1."""

    vector_width: int
    lookup: str
    no_answer: bool  # whether passages and questions begin with a slot that stands for "no answer"
    alphabet: str  # sorted
    tuned_words: list[str]
    tokens: str = "words"  # the tokenizer's name
    window_shape: tuple[int, int] = LARGEST_WINDOW
    must_answer: bool = False  # its slot stands only for a window that lacks the answer

    @property
    def can_abstain(self) -> bool:
        return self.no_answer and not self.must_answer


def build_vocabulary(
    training_set: TrainingSet, tokens: str, vector_width: int, lookup: str, tuned_word_count: int
) -> Vocabulary:
    train = training_set.corpus
    character_counts = Counter("".join(train.words)).most_common(MAX_ALPHABET)
    question_word_counts: Counter[str] = Counter()
    if tuned_word_count:
        for index, count in enumerate(np.bincount(train.questions.values).tolist()):
            question_word_counts[train.words[index].lower()] += count
    frequent_words = question_word_counts.most_common(tuned_word_count)
    return Vocabulary(
        vector_width=vector_width,
        lookup=lookup,
        no_answer=training_set.needs_no_answer_slot,
        # Characters that occur once are excluded, so that they train the unknown character.
        alphabet="".join(sorted(char for char, count in character_counts if count > 1)),
        tuned_words=[word for word, count in frequent_words if count],
        tokens=tokens,
        window_shape=training_set.window_shape,
        must_answer=not training_set.has_unanswerable_questions,
    )


def build_subword_vocabulary(training_set: TrainingSet) -> Vocabulary:
    """Describe an encoder's input, which has its own words, and its first token as the slot."""
    return Vocabulary(
        vector_width=0,
        lookup="",
        no_answer=True,
        alphabet="",
        tuned_words=[],
        tokens=PRETRAINED_TOKENS,
        window_shape=training_set.window_shape,
        must_answer=not training_set.has_unanswerable_questions,
    )


def classify_word_shape(word: str) -> int:
    if word.isdigit():
        return NUMERAL + min(len(word), _MAX_NUMERAL_LENGTH) - 1
    if word.isalpha():
        if word.islower():
            return LOWER
        if word.istitle():
            return CAPITALISED
        return UPPER if word.isupper() else OTHER
    if any(char.isdigit() for char in word):
        return MIXED_DIGITS
    return OTHER if any(char.isalpha() for char in word) else PUNCTUATION
