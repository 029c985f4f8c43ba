"""The uncertainty of a difference in F1, given that both the seeds and the questions are samples.

Every estimate is a weighted sum of configurations' mean scores. Its variance is the seed variance
plus the question variance, and its distribution is Student's t with Satterthwaite's degrees of
freedom. docs/statistics.md explains and measures the method.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

CONFIDENCE_LEVEL = 0.95
SIGNIFICANCE_LEVEL = 1 - CONFIDENCE_LEVEL
_OUTLIER_VARIANCE_RATIO = 4  # to the typical seed variance; a larger one is not pooled


@dataclass(frozen=True)
class Estimate:
    value: float
    standard_error: float
    degrees_of_freedom: float
    covers_seeds: bool  # false if some configuration has a single seed
    # By how much selection on the same questions may have raised the value, or lowered it.
    upward_bias: float = 0
    downward_bias: float = 0

    @property
    def unbiased_range(self) -> tuple[float, float]:
        return self.value - self.upward_bias, self.value + self.downward_bias

    @property
    def interval(self) -> tuple[float, float]:
        distance = self.get_critical_distance(SIGNIFICANCE_LEVEL / 2)
        low, high = self.unbiased_range
        return low - distance, high + distance

    def get_critical_distance(self, tail_probability: float) -> float:
        """Return the error that is exceeded in one direction with this probability."""
        quantile = -float(special.stdtrit(self.degrees_of_freedom, tail_probability))
        return self.standard_error * quantile

    @property
    def clipped_interval(self) -> tuple[float, float]:
        """Return the interval within 0 to 100, the range of a score."""
        low, high = self.interval
        return max(low, 0.0), min(high, 100.0)

    @property
    def p_value(self) -> float:
        """Return the two-sided p-value against a true value of zero."""
        low, high = self.unbiased_range
        distance = max(low, -high, 0)
        if self.standard_error == 0:
            return 1.0 if distance == 0 else 0.0
        t_statistic = distance / self.standard_error
        return 2 * float(special.stdtr(self.degrees_of_freedom, -t_statistic))


class System(NamedTuple):
    passage_sums: np.ndarray  # (seeds, passages) sums of F1
    is_fixed: bool = False  # it has one set of answers, and so no seed noise to estimate
    selection_bound: float = 0  # the F1 that a choice of checkpoint without a cross-fit may add
    trial_count: int = 0  # among which these questions chose its settings


class PairedScores:
    """Configurations scored on the same questions, which are clustered by passage."""

    def __init__(self, systems: Sequence[System], question_counts: np.ndarray) -> None:
        passage_sums = [system.passage_sums for system in systems]
        self.systems = systems
        self.is_fixed = np.array([system.is_fixed for system in systems])
        total_count = question_counts.sum()
        self.run_scores = [sums.sum(axis=1) / total_count for sums in passage_sums]
        self.seed_counts = np.array([len(scores) for scores in self.run_scores])
        self.means = np.array([scores.mean() for scores in self.run_scores])
        passage_residuals = [
            (sums - scores[:, None] * question_counts) / total_count
            for sums, scores in zip(passage_sums, self.run_scores, strict=True)
        ]
        self._mean_passage_residuals = np.stack(
            [residuals.mean(axis=0) for residuals in passage_residuals]
        )
        # The seed variance and the question variance both include the seed-by-passage
        # interaction. It is subtracted from the question variance to avoid double counting.
        self._seed_passage_interaction_variance = np.array(
            [
                residuals.var(axis=0).sum() / max(len(residuals) - 1, 1)
                for residuals in passage_residuals
            ]
        )
        sample_variances = np.array(
            [scores.var(ddof=1) if len(scores) > 1 else 0 for scores in self.run_scores]
        )
        self._seed_variances, self._unpooled_degrees, self._pooled_degrees = _pool_seed_variances(
            sample_variances, self.seed_counts - 1
        )

    def get_seed_counts(self, indices: Sequence[int]) -> list[int]:
        """Return the seed counts of those configurations that are not fixed."""
        return [int(self.seed_counts[index]) for index in indices if not self.is_fixed[index]]

    def estimate_weighted_sum(
        self, weight_by_index: dict[int, float], min_seed_count: int = 0
    ) -> Estimate:
        """Estimate a weighted sum of the configurations' means.

        With `min_seed_count`, it is what further seeds would give if they changed no mean or
        variance.
        """
        indices = np.array(list(weight_by_index))
        weights = np.array(list(weight_by_index.values()))
        passage_count = self._mean_passage_residuals.shape[1]
        residuals = weights @ self._mean_passage_residuals[indices]
        interaction_variance = weights**2 @ self._seed_passage_interaction_variance[indices]
        question_variance = max(residuals @ residuals - interaction_variance, 0)
        question_variance *= passage_count / max(passage_count - 1, 1)
        is_fixed = self.is_fixed[indices]
        added_counts = (min_seed_count - self.seed_counts[indices]).clip(min=0) * ~is_fixed
        seed_counts = self.seed_counts[indices] + added_counts
        seed_variances = weights**2 * self._seed_variances[indices] / seed_counts

        is_unpooled = self._unpooled_degrees[indices] > 0
        unpooled_degrees = self._unpooled_degrees[indices] + added_counts
        pooled_degrees = self._pooled_degrees + added_counts.sum() / 2
        components = np.array(
            [question_variance, seed_variances[~is_unpooled].sum(), *seed_variances[is_unpooled]]
        )
        degrees = np.array([passage_count - 1, pooled_degrees, *unpooled_degrees[is_unpooled]])
        variance = components.sum()
        degrees_of_freedom = 1.0
        if variance:
            degrees_of_freedom = variance**2 / (components**2 / degrees.clip(min=1)).sum()
        biases = weights * [self.systems[index].selection_bound for index in indices]
        tuning_bias = self._estimate_tuning_bias(weight_by_index, question_variance)
        return Estimate(
            value=float(weights @ self.means[indices]),
            standard_error=float(variance**0.5) if passage_count > 1 else np.inf,
            degrees_of_freedom=float(degrees_of_freedom),
            covers_seeds=bool((is_fixed | (seed_counts > 1)).all()),
            upward_bias=float(biases.clip(min=0).sum()) + max(tuning_bias, 0),
            downward_bias=float((-biases).clip(min=0).sum()) + max(-tuning_bias, 0),
        )

    def _estimate_tuning_bias(
        self, weight_by_index: dict[int, float], question_variance: float
    ) -> float:
        """Return the winner's curse in a difference, from settings that suit these questions.

        The chosen trial leads by the expected maximum of its noise. New seeds remove the seed's
        share of that lead, and keep the share of the setting-by-question interaction. A single
        mean shows no such interaction, so it gets no estimate.
        """
        if min(weight_by_index.values()) > 0 or not question_variance:
            return 0
        interaction_variance = question_variance / 2  # each side has half
        bias = 0.0
        for index, weight in weight_by_index.items():
            if (trial_count := self.systems[index].trial_count) > 1:
                # Blom's approximation, for standard normal values.
                expected_maximum = special.ndtri((trial_count - 0.375) / (trial_count + 0.25))
                deviation = (interaction_variance + self._seed_variances[index]) ** 0.5
                bias += weight * expected_maximum * interaction_variance / deviation
        return float(bias)

    def estimate_mean(self, *indices: int) -> Estimate:
        weights = {index: count / len(indices) for index, count in Counter(indices).items()}
        return self.estimate_weighted_sum(weights)

    def estimate_difference(self, first: int, second: int, min_seed_count: int = 0) -> Estimate:
        return self.estimate_weighted_sum({first: 1, second: -1}, min_seed_count)


def _pool_seed_variances(
    variances: np.ndarray, degrees: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Floor each seed variance at the typical one, since a few seeds estimate it poorly.

    Returns the floored variances, the degrees of freedom of each outlier (zero for the others),
    and the pooled degrees of freedom of the others.
    """
    is_known = degrees > 0
    if not is_known.any():
        return variances, degrees, 1
    chi_square_medians = special.chdtri(degrees[is_known], 0.5) / degrees[is_known]
    typical_variance = np.median(variances[is_known] / chi_square_medians)
    is_outlier = variances > _OUTLIER_VARIANCE_RATIO * typical_variance
    # A median is about half as efficient as a mean.
    pooled_degrees = max(degrees.sum() / 2, degrees.max())
    floored_variances = np.where(is_known, np.maximum(variances, typical_variance), 0)
    return floored_variances, degrees * is_outlier, pooled_degrees
