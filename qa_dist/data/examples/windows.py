"""Cut passages into overlapping windows, which bound a model's memory."""

from typing import NamedTuple

import numpy as np

from qa_dist.data.encoding.corpus import UNANSWERABLE, Corpus, Indices


class WindowShape(NamedTuple):
    size: int  # in tokens
    overlap: int


class TokenBounds(NamedTuple):
    starts: Indices  # in the corpus's flat array of tokens
    lengths: Indices


# Passages were read whole, up to this limit, by the models and the runs of format 1.
LARGEST_WINDOW = WindowShape(size=20_000, overlap=1000)


class Windows:
    """A model's examples: each question of a corpus, with each window of its passage."""

    def __init__(self, corpus: Corpus, shape: WindowShape) -> None:
        self.corpus = corpus
        stride = shape.size - shape.overlap
        passage_lengths = corpus.get_passage_lengths(np.arange(len(corpus)))
        counts = 1 + -(-(passage_lengths - shape.size).clip(min=0) // stride)
        self.question_of: Indices = np.repeat(np.arange(len(corpus)), counts)
        first_windows = np.cumsum(counts) - counts
        positions = np.arange(len(self.question_of)) - first_windows[self.question_of]
        self.starts: Indices = positions * stride  # within the passage
        self.lengths = np.minimum(passage_lengths[self.question_of] - self.starts, shape.size)

    def __len__(self) -> int:
        return len(self.question_of)

    def select_windows(self, questions: Indices) -> Indices:
        """Return all windows of these questions."""
        return np.flatnonzero(np.isin(self.question_of, questions))

    def get_passage_bounds(self, windows: Indices) -> TokenBounds:
        passages = self.corpus.passage_of[self.question_of[windows]]
        starts = self.corpus.passages.bounds[passages] + self.starts[windows]
        return TokenBounds(starts, self.lengths[windows])

    def get_question_bounds(self, windows: Indices) -> TokenBounds:
        questions = self.corpus.questions
        rows = self.question_of[windows]
        return TokenBounds(questions.bounds[rows], questions.get_lengths(rows))

    def get_text_keys(self, windows: Indices) -> Indices:
        """Return keys that are equal for the same window of a passage, whatever the question."""
        passages = self.corpus.passage_of[self.question_of[windows]]
        return self.get_passage_bounds(windows).starts + passages  # empty passages share a start

    def get_answers(self, windows: Indices) -> Indices:
        """Return each answer's tokens within its window, or UNANSWERABLE if it lies outside."""
        answers = self.corpus.answers[self.question_of[windows]]
        shifted = answers - self.starts[windows, None]
        is_inside = (shifted[:, :1] >= 0) & (shifted[:, 1:] < self.lengths[windows, None])
        return np.where(answers < 0, answers, np.where(is_inside, shifted, UNANSWERABLE))

    def get_character_spans(self, windows: Indices, first: Indices, last: Indices) -> Indices:
        """Return (windows, 2): where a window's tokens `first` to `last` are in the passage."""
        starts = self.starts[windows]
        return self.corpus.get_character_spans(
            self.question_of[windows], first + starts, last + starts
        )
