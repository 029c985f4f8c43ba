"""A system's scored answers on one data set: a directory of predictions and score arrays."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from qa_dist.runs.records import EvaluationResult, Scores
from qa_dist.storage import CorruptFileError, write_atomically, write_text

if TYPE_CHECKING:  # the leaderboard reads these files, and needs no corpus
    from qa_dist.runs.scored_answers import ScoredAnswers


@dataclass(frozen=True)
class Evaluation:
    """For the dev set, `directory` is the run's own."""

    directory: Path
    scores: Scores

    def read_passage_scores(self) -> np.ndarray:
        """(2, passages): the sums of F1, and the question counts."""
        return read_passage_scores(self.directory)

    def read_question_array(self, name: str) -> np.ndarray:
        """`f1` or `spans`, for each question."""
        with _name_corrupt_file(self.directory / "questions.npz") as path, np.load(path) as arrays:
            return arrays[name]

    def read_probabilities(self) -> np.ndarray | float:
        """NaN for outside predictions, and for runs of format 1."""
        try:
            return self.read_question_array("probability")
        except KeyError:
            return np.nan

    def read_predictions(self) -> dict[str, str]:
        with _name_corrupt_file(self.directory / "predictions.json") as path:
            return json.loads(path.read_bytes())


def read_evaluation(directory: Path) -> Evaluation | None:
    """None if it is not finished, or its data set has no answers."""
    result = EvaluationResult.read_if_valid(directory / "scores.json")
    return Evaluation(directory, result.scores) if result and result.scores else None


def write_evaluation(directory: Path, answers: ScoredAnswers, has_answers: bool) -> Scores | None:
    """scores.json is written last, and marks it as finished."""
    scores = answers.summarise_scores() if has_answers else None
    write_answer_files(directory, answers, has_answers)
    EvaluationResult(scores=scores).write(directory / "scores.json")
    return scores


def write_answer_files(directory: Path, answers: ScoredAnswers, has_answers: bool = True) -> None:
    write_text(directory / "predictions.json", json.dumps(answers.get_predictions()))
    if not has_answers:
        return
    f1 = np.array([100 * score.f1 if score else np.nan for score in answers.scores])
    outcomes, is_scored = answers.outcomes, ~np.isnan(f1)
    with write_atomically(directory / "questions.npz") as staging, staging.open("wb") as file:
        np.savez(
            file,
            f1=f1.astype(np.float32),
            spans=np.stack([outcomes["start"], outcomes["end"]], axis=1),
            probability=outcomes["probability"],
        )
    passages = np.unique(answers.key.corpus.passage_of[is_scored], return_inverse=True)[1]
    with write_atomically(directory / "passages.npy") as staging, staging.open("wb") as file:
        np.save(file, np.stack([np.bincount(passages, f1[is_scored]), np.bincount(passages)]))


def has_corrupt_arrays(directory: Path) -> bool:
    try:
        read_passage_scores(directory)
    except CorruptFileError:
        return True
    return not zipfile.is_zipfile(directory / "questions.npz")


def read_passage_scores(directory: Path) -> np.ndarray:
    with _name_corrupt_file(directory / "passages.npy") as path:
        return np.load(path)


@contextmanager
def _name_corrupt_file(path: Path) -> Iterator[Path]:
    try:
        yield path
    except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
        advice = "repeat the sweep command to rebuild it"
        raise CorruptFileError(f"{path} is missing or damaged; {advice}") from None
