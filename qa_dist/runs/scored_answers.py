"""A model's answers to a corpus, as character spans, with their official scores."""

from dataclasses import dataclass
from functools import cache, cached_property, lru_cache

import numpy as np

from qa_dist.data.encoding.corpus import Corpus
from qa_dist.data.examples.outcomes import PREDICTION
from qa_dist.data.formats.layouts import remove_sentinel
from qa_dist.runs.records import Scores
from qa_dist.scoring.metrics import SCORERS, Score, summarize_official_scores


class AnswerKey:
    """A corpus's gold answers. It caches scores, as most answers repeat between evaluations."""

    def __init__(self, corpus: Corpus, scoring: str) -> None:
        self.corpus = corpus
        self.scorer = SCORERS[scoring]
        self.get_record = cache(corpus.get_record)
        self.score_span = lru_cache(4 * len(corpus))(self._score_span)

    def score_text(self, example: int, text: str | None) -> Score | None:
        golds = self.get_record(example).golds
        return None if golds is None else self.scorer.score_answer(text, golds)

    def _score_span(self, example: int, start: int, end: int) -> Score | None:
        text = self.corpus.get_span_text(example, start, end)
        return self.score_text(example, remove_sentinel(text))


@dataclass
class ScoredAnswers:
    key: AnswerKey
    outcomes: np.ndarray  # of data.outcomes.PREDICTION

    @cached_property
    def spans(self) -> list[tuple[int, int, int]]:
        """Return each answer's example, start and end."""
        return self.outcomes[["example", "start", "end"]].tolist()

    @cached_property
    def scores(self) -> list[Score | None]:
        """Return each answer's score, or None for a question without a label."""
        return [self.key.score_span(*span) for span in self.spans]

    def get_predictions(self) -> dict[str, str]:
        """Return the answers by id, as the official script reads them."""
        key = self.key
        return {key.get_record(span[0]).id: key.corpus.get_span_text(*span) for span in self.spans}

    def summarize_scores(self) -> Scores:
        scores = list(filter(None, self.scores))
        official = summarize_official_scores(scores)
        losses = self.outcomes["nll"][~np.isnan(self.outcomes["nll"])]
        return Scores(
            em=official["exact"],
            f1=official["f1"],
            nll=float(losses.mean(dtype=float)) if len(losses) else None,
            avna=100 * sum(score.is_answerability_correct for score in scores) / len(scores),
            answerable_em=official.get("HasAns_exact"),
            answerable_f1=official.get("HasAns_f1"),
            unanswerable_em=official.get("NoAns_exact"),
            abstaining_f1=100 * official.get("NoAns_total", 0) / official["total"],
        )


@dataclass
class ScoredPredictions(ScoredAnswers):
    """Answers that were given as text, and so need not occur in their passages."""

    texts: list[str | None]  # None for a missing prediction

    @classmethod
    def from_texts(cls, key: AnswerKey, predictions: dict[str, str]) -> "ScoredPredictions":
        outcomes = np.zeros(len(key.corpus), PREDICTION)
        outcomes["example"] = np.arange(len(outcomes))
        outcomes["probability"] = outcomes["no_answer_probability"] = outcomes["nll"] = np.nan
        texts = [predictions.get(key.get_record(index).id) for index in range(len(outcomes))]
        for index, text in enumerate(texts):
            if text and (start := key.corpus.get_passage_text(index).find(text)) >= 0:
                outcomes["start"][index] = start
                outcomes["end"][index] = start + len(text)
        return cls(key, outcomes, texts)

    @cached_property
    def scores(self) -> list[Score | None]:
        return list(map(self.key.score_text, range(len(self.texts)), self.texts))

    def get_predictions(self) -> dict[str, str]:
        texts = enumerate(self.texts)
        return {self.key.get_record(index).id: text for index, text in texts if text is not None}
