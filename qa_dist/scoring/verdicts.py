"""Decide what a difference shows, and whether more seeds would show more.

docs/statistics.md explains the method.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from scipy.special import ndtr

from qa_dist.scoring.statistics import SIGNIFICANCE_LEVEL, Estimate, PairedScores

Verdict = Literal["better", "worse", "equivalent", "undecided"]

_INTERIM_ERROR_SHARE = 0.2  # of the significance level; the last stage has the rest
_PROJECTED_SEED_COUNTS = (*range(2, 11), 12, 15, 20, 30, 50, 100, 200, 500, 1000)


@dataclass(frozen=True)
class Comparison:
    first: int
    second: int
    difference: Estimate  # first - second
    p_value: float | None  # corrected; None if either has a single seed
    verdict: Verdict

    @property
    def selection_allowance(self) -> float:
        """Return the F1 by which selection may have favoured the side that leads."""
        difference = self.difference
        return difference.upward_bias if difference.value > 0 else difference.downward_bias


@dataclass(frozen=True)
class Family:
    """Comparisons that share one error rate, through Bonferroni's correction."""

    scores: PairedScores
    seed_stages: Sequence[Sequence[int]]  # of each configuration; empty if its seeds are fixed
    margin: float
    difference_count: int  # the tests that could show a false difference
    equivalence_count: int

    @classmethod
    def of_leaderboard(
        cls, scores: PairedScores, seed_stages: Sequence[Sequence[int]], margin: float
    ) -> "Family":
        """Return the family of all pairs, since the data selects the best."""
        count = max(len(scores.means), 2)
        return cls(scores, seed_stages, margin, count * (count - 1) // 2, count - 1)

    def compare(self, first: int, second: int) -> Comparison:
        difference = self.scores.estimate_difference(first, second)
        if not difference.covers_seeds:
            return Comparison(first, second, difference, None, "undecided")
        share = self._get_error_share(first, second)
        p_value = min(1, difference.p_value * self.difference_count / share)
        return Comparison(first, second, difference, p_value, self._judge(difference, share))

    def count_missing_seeds(self, comparison: Comparison) -> float | None:
        """Return how many more seeds would settle it if the difference stays, possibly infinity."""
        if comparison.verdict != "undecided":
            return None
        pair = comparison.first, comparison.second
        current_count = min(self.scores.get_seed_counts(pair), default=math.inf)
        if not comparison.difference.covers_seeds:
            return 1  # the least that gives any verdict
        for count in _PROJECTED_SEED_COUNTS:
            if count > current_count:
                difference = self.scores.estimate_difference(*pair, min_seed_count=count)
                if self._judge(difference, self._get_error_share(*pair, count)) != "undecided":
                    return count - current_count
        return math.inf

    def estimate_settling_probability(self, comparison: Comparison) -> float:
        """Return the predictive power: the chance of a verdict once both have all their seeds."""
        pair = (comparison.first, comparison.second)
        now = comparison.difference
        count = max(max(self.seed_stages[index], default=0) for index in pair)
        final = self.scores.estimate_difference(*pair, min_seed_count=count)
        lower, upper = self._get_thresholds(final, self._get_error_share(*pair, count))
        drift = math.sqrt(max(now.standard_error**2 - final.standard_error**2, 1e-12))

        low, high = now.unbiased_range
        lower = min(lower, upper)
        differs = ndtr((low - upper) / drift) + ndtr((-high - upper) / drift)
        is_equivalent = ndtr((lower - high) / drift) - ndtr((-lower - low) / drift)
        return float(differs + max(is_equivalent, 0))

    def _judge(self, difference: Estimate, error_share: float) -> Verdict:
        lower, upper = self._get_thresholds(difference, error_share)
        low, high = difference.unbiased_range
        if low > upper:
            return "better"
        if high < -upper:
            return "worse"
        return "equivalent" if -lower < low and high < lower else "undecided"

    def _get_thresholds(self, difference: Estimate, error_share: float) -> tuple[float, float]:
        """Return the difference under which it is equivalent, and that over which it differs."""
        level = SIGNIFICANCE_LEVEL * error_share
        return (
            self.margin - difference.get_critical_distance(level / self.equivalence_count),
            difference.get_critical_distance(level / self.difference_count / 2),
        )

    def _get_error_share(self, first: int, second: int, min_seed_count: int = 0) -> float:
        """Return this stage's share of the significance level. All stages' shares add up to one."""
        shares = [1.0]
        for index in (first, second):
            if len(stages := self.seed_stages[index]) > 1:
                is_last = max(self.scores.seed_counts[index], min_seed_count) >= stages[-1]
                interim_share = _INTERIM_ERROR_SHARE / (len(stages) - 1)
                shares.append(1 - _INTERIM_ERROR_SHARE if is_last else interim_share)
        return min(shares)
