"""Per-question scores: the breakdowns, and where configurations disagree."""

import re
from typing import Any

import numpy as np

from qa_dist.data.encoding.corpus import Corpus
from qa_dist.results.ranking import Entry

_QUESTION_WORD = re.compile(r"\b(what|who|when|where|which|why|how)(?:m|se)?\b", re.IGNORECASE)
_ANSWER_LENGTH_RANGES = {"1": (1, 1), "2": (2, 2), "3–5": (3, 5), "6+": (6, np.inf)}
_PASSAGE_LENGTH_RANGES = {
    "≤100": (0, 100),
    "101–150": (101, 150),
    "151–250": (151, 250),
    "251+": (251, np.inf),
}

# These limit the file's size.
_MAX_BROWSER_QUESTIONS = 2000
_MAX_BROWSER_ANSWERS = 250_000
_MAX_BROWSER_CHARACTERS = 1_500_000


class QuestionScores:
    def __init__(self, entries: list[Entry], corpus: Corpus) -> None:
        self.entries = entries
        self.corpus = corpus
        self.records = [corpus.get_record(example) for example in range(len(corpus))]
        self.f1 = np.stack(  # (configurations, questions), averaged over seeds
            [
                np.mean(
                    [evaluation.read_question_array("f1") for evaluation in entry.dev.evaluations],
                    axis=0,
                )
                for entry in entries
            ]
        )

    def compute_breakdowns(self) -> dict[str, list[dict[str, Any]]]:
        """Return each group's size and each configuration's F1, for each grouping of questions."""
        matches = (_QUESTION_WORD.search(question) for _, question, _ in self.records)
        question_words = np.array([match[1].lower() if match else "other" for match in matches])
        answer_lengths = np.array(
            [len(golds[0].split()) if golds else 0 for _, _, golds in self.records]
        )
        passage_lengths = self.corpus.get_passage_lengths(np.arange(len(self.corpus)))
        is_scored = ~np.isnan(self.f1[0])
        groupings = {
            "Question word": {
                word: question_words == word for word in np.unique(question_words).tolist()
            },
            "Answer length, in words": _mask_ranges(answer_lengths, _ANSWER_LENGTH_RANGES),
            "Passage length, in tokens": _mask_ranges(passage_lengths, _PASSAGE_LENGTH_RANGES),
            "Answerability": {
                "answerable": answer_lengths > 0,
                "unanswerable": answer_lengths == 0,
            },
        }
        return {
            title: [
                _summarize_group(label, self.f1[:, mask])
                for label, members in groups.items()
                if (mask := members & is_scored).any()
            ]
            for title, groups in groupings.items()
        }

    def find_disagreements(self) -> dict[str, Any]:
        """Return the questions on which the first seeds' scores differ most, with every answer."""
        evaluations = [entry.dev.evaluations[0] for entry in self.entries]
        f1 = np.stack([evaluation.read_question_array("f1") for evaluation in evaluations], axis=1)
        spans = np.stack(
            [evaluation.read_question_array("spans") for evaluation in evaluations], axis=1
        )
        outside_texts = {  # which need not be spans of the passage
            index: entry.dev.evaluations[0].read_predictions()
            for index, entry in enumerate(self.entries)
            if entry.is_outside_system
        }
        disputed = np.array(
            [
                example
                for example in np.flatnonzero(~np.isnan(f1[:, 0])).tolist()
                if self._has_different_texts(example, spans[example], outside_texts)
            ],
            int,
        )
        count = min(_MAX_BROWSER_QUESTIONS, _MAX_BROWSER_ANSWERS // len(evaluations))
        selected = disputed[np.argsort(-f1[disputed].std(axis=1), kind="stable")][:count]
        gold_spans = self.corpus.get_character_spans(selected, *self.corpus.answers[selected].T)

        passages: dict[int, str] = {}
        questions = []
        character_count = 0
        for example, gold_span in zip(selected.tolist(), gold_spans.tolist(), strict=True):
            if (passage := int(self.corpus.passage_of[example])) not in passages:
                if character_count > _MAX_BROWSER_CHARACTERS:
                    continue
                passages[passage] = self.corpus.get_passage_text(example)
                character_count += len(passages[passage])
            record = self.records[example]
            scores = np.floor(f1[example] + 1e-3).astype(int)  # so that only a full score is 100
            answers: list[tuple] = list(
                zip(*spans[example].T.tolist(), scores.tolist(), strict=True)
            )
            for index, texts in outside_texts.items():
                answers[index] += (texts.get(record.id, ""),)
            indices = {answer: index for index, answer in enumerate(dict.fromkeys(answers))}
            questions.append(
                {
                    "question": record.text,
                    "passage": passage,
                    "golds": list(dict.fromkeys(record.golds or ())),
                    "gold": gold_span,
                    "answers": list(indices),  # start, end, F1, and an outside system's text
                    "choices": [indices[answer] for answer in answers],  # of each configuration
                }
            )
        counts = {"total": len(disputed), "question_count": len(self.corpus)}
        return {"passages": passages, "questions": questions} | counts

    def _has_different_texts(
        self, example: int, spans: np.ndarray, outside_texts: dict[int, dict[str, str]]
    ) -> bool:
        passage = self.corpus.get_passage_text(example)
        own_spans = np.delete(spans, list(outside_texts), axis=0).tolist()
        texts = {passage[start:end] for start, end in own_spans}
        texts.update(
            answers.get(self.records[example].id, "") for answers in outside_texts.values()
        )
        return len(texts) > 1


def _summarize_group(label: str, f1: np.ndarray) -> dict[str, Any]:
    means = f1.mean(axis=1).tolist()
    return {
        "title": f"{label} ({f1.shape[1]:,})",
        "f1": means,
        "low": min(means),
        "high": max(means),
    }


def _mask_ranges(values: np.ndarray, ranges: dict[str, Any]) -> dict[str, np.ndarray]:
    return {label: (low <= values) & (values <= high) for label, (low, high) in ranges.items()}
