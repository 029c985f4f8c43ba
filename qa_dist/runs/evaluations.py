"""A system's scored answers on one data set: a directory of predictions and score arrays."""

from __future__ import annotations

import json
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING

import numpy as np

from qa_dist.config.code import hash_training_code
from qa_dist.runs.records import EvaluationResult, RunResult, Scores
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.scoring.cross_fit import bound_selection_bias
from qa_dist.storage import CorruptFileError, write_atomically, write_text

if TYPE_CHECKING:  # the leaderboard reads these files, and needs no corpus
    from qa_dist.runs.scored_answers import ScoredAnswers


PREDICTIONS = "predictions.json"
QUESTION_SCORES = "questions.npz"
SCORES = "scores.json"
PASSAGE_SCORES = "passages.npy"
CROSS_FIT_SCORES = "cross-fit.npy"
ANSWER_FILES = PREDICTIONS, QUESTION_SCORES, PASSAGE_SCORES, CROSS_FIT_SCORES


@dataclass(frozen=True)
class Evaluation:
    """For the dev set, `directory` is the run's own."""

    directory: Path
    scores: Scores
    selection_bound: float = 0  # the F1 that the choice of checkpoint may have added

    @property
    def ranking_f1(self) -> float:
        return self.scores.f1 if self.scores.f1_cross_fit is None else self.scores.f1_cross_fit

    def read_passage_scores(self) -> np.ndarray:
        """Return (2, passages): the sums that give `ranking_f1`, and the question counts."""
        name = PASSAGE_SCORES if self.scores.f1_cross_fit is None else CROSS_FIT_SCORES
        return self._read_sums(name, self.ranking_f1)

    def check_files(self) -> None:
        """Raise CorruptFileError if a file is missing or damaged."""
        self.read_passage_scores()
        self._read_sums(PASSAGE_SCORES, self.scores.f1)
        with (
            _name_corrupt_file(self.directory / QUESTION_SCORES) as path,
            zipfile.ZipFile(path) as archive,
        ):
            if archive.testzip():
                raise ValueError
        with _name_corrupt_file(self.directory / PREDICTIONS) as path:
            content = path.read_bytes()  # parsing would slow the launch of a large sweep
            if b"\0" in content or not content.endswith(b"}"):
                raise ValueError

    @property
    def is_intact(self) -> bool:
        try:
            self.check_files()
        except CorruptFileError:
            return False
        return True

    def _read_sums(self, name: str, expected_f1: float) -> np.ndarray:
        """Read a table of passages, whose checksum is the recorded score."""
        with _name_corrupt_file(self.directory / name) as path:
            sums, question_counts = table = np.load(path)
            if question_counts.min() < 1 or not math.isclose(
                sums.sum() / question_counts.sum(), expected_f1, abs_tol=1e-5
            ):
                raise ValueError
            return table

    def read_question_array(self, name: str) -> np.ndarray:
        """Return `f1`, `spans` or `probability` for each question."""
        with _name_corrupt_file(self.directory / QUESTION_SCORES) as path, np.load(path) as arrays:
            return arrays[name]

    def read_probabilities(self) -> np.ndarray | float:
        """Return each answer's probability, or NaN for outside predictions and format 1."""
        try:
            return self.read_question_array("probability")
        except KeyError:
            return np.nan

    def read_predictions(self) -> dict[str, str]:
        with _name_corrupt_file(self.directory / PREDICTIONS) as path:
            return json.loads(path.read_bytes())


def read_evaluation(directory: Path) -> Evaluation | None:
    """Return None if it is not finished, or its data set has no answers."""
    result = EvaluationResult.read_if_valid(directory / SCORES)
    return Evaluation(directory, result.scores) if result and result.scores else None


def read_dev_evaluation(run: RunDirectory, result: RunResult) -> Evaluation:
    if result.f1_cross_fit is not None:
        return Evaluation(run.path, result)
    scores = [line.dev_f1 or 0 for line in run.read_metrics(only_evaluations=True)]
    return Evaluation(run.path, result, bound_selection_bias(scores))


def write_evaluation(directory: Path, answers: ScoredAnswers, has_answers: bool) -> Scores | None:
    """Write the answers and then scores.json, which marks the evaluation as finished."""
    scores = answers.summarize_scores() if has_answers else None
    write_answer_files(directory, answers, has_answers)
    EvaluationResult(scores=scores, code=hash_training_code()).write(directory / SCORES)
    return scores


def write_answer_files(directory: Path, answers: ScoredAnswers, has_answers: bool = True) -> None:
    write_text(directory / PREDICTIONS, json.dumps(answers.get_predictions()))
    if not has_answers:
        return
    outcomes = answers.outcomes
    with write_atomically(directory / QUESTION_SCORES) as staging, staging.open("wb") as file:
        np.savez(
            file,
            f1=_get_question_f1(answers).astype(np.float32),
            spans=np.stack([outcomes["start"], outcomes["end"]], axis=1),
            probability=outcomes["probability"],
        )
    write_passage_scores(directory / PASSAGE_SCORES, sum_by_passage(answers))


def sum_by_passage(answers: ScoredAnswers) -> np.ndarray:
    """Return (2, passages): the sums of F1, and the counts of scored questions."""
    f1 = _get_question_f1(answers)
    is_scored = ~np.isnan(f1)
    passages = np.unique(answers.key.corpus.passage_of[is_scored], return_inverse=True)[1]
    return np.stack([np.bincount(passages, f1[is_scored]), np.bincount(passages)])


def write_passage_scores(path: Path, table: np.ndarray) -> None:
    with write_atomically(path) as staging, staging.open("wb") as file:
        np.save(file, table)


def _get_question_f1(answers: ScoredAnswers) -> np.ndarray:
    return np.array([100 * score.f1 if score else np.nan for score in answers.scores])


@contextmanager
def _name_corrupt_file(path: Path) -> Iterator[Path]:
    try:
        yield path
    except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile, TokenError):
        advice = "repeat the sweep command to rebuild it"
        raise CorruptFileError(f"{path} is missing or damaged; {advice}") from None
