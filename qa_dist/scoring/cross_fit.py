"""A dev score that the choice of checkpoint cannot raise.

The best of many evaluations is biased upwards on the questions that chose it. So the passages are
split into fixed folds, and each fold is scored at the evaluation that the other folds choose.
"""

from typing import NamedTuple

import numpy as np

FOLD_COUNT = 5  # with more, the choice is better informed, but the score varies more


class CrossFit(NamedTuple):
    passage_sums: np.ndarray  # of F1, each from the evaluation chosen for the passage's fold
    selection_scores: np.ndarray  # for each fold: that evaluation's sum over the other folds


def update_cross_fit(previous: CrossFit | None, passage_sums: np.ndarray) -> CrossFit:
    """Add an evaluation, given as sums of F1 by passage. Ties go to the earlier evaluation."""
    folds = np.arange(len(passage_sums)) % FOLD_COUNT
    fold_sums = np.bincount(folds, passage_sums, FOLD_COUNT)
    # Not the total minus the fold's own sum, through whose rounding the fold would break ties.
    selection_scores = np.where(np.eye(FOLD_COUNT, dtype=bool), 0, fold_sums).sum(axis=1)
    if previous is None:
        return CrossFit(passage_sums, selection_scores)
    is_better = selection_scores > previous.selection_scores
    return CrossFit(
        np.where(is_better[folds], passage_sums, previous.passage_sums),
        np.maximum(selection_scores, previous.selection_scores),
    )


def bound_selection_bias(scores: list[float]) -> float:
    """Return how much of the best of `scores` selection could explain, for want of a cross-fit.

    The last quarter of a run's evaluations was not selected, and the kept weights are on average
    no worse than theirs.
    """
    if not scores:
        return np.inf
    return max(scores) - float(np.mean(scores[-max(len(scores) // 4, 1) :]))
