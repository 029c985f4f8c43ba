"""Measure how often selection on the dev set gives a false verdict, on simulated studies.

    python -m benchmarks.selection [STUDY_COUNT]

The model is that of `benchmarks.calibration`. A run's evaluations differ only by noise, so choosing
among them, or among trials, truly gains nothing.
"""

import sys
from collections import Counter
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy.special import ndtri
from scipy.stats import norm

from benchmarks import calibration
from benchmarks.tables import print_header, print_row
from qa_dist.scoring.cross_fit import bound_selection_bias, update_cross_fit
from qa_dist.scoring.statistics import System

SEED_COUNT = 10
SMALL_PASSAGE_COUNT = 400  # about 2,000 questions


@dataclass(frozen=True)
class Side:
    evaluation_count: int = 1
    noise_share: float = 1  # of the residual variance that is new at each evaluation
    trial_count: int = 0
    gap: float = 0  # below the best true F1
    is_fixed: bool = False
    has_cross_fit: bool = True


@dataclass(frozen=True)
class Scenario:
    first: Side
    second: Side
    passage_count: int = SMALL_PASSAGE_COUNT
    interaction_share: float = 0.02  # of the variance; the residual has the rest of 0.19


NULL_SCENARIOS = {
    "30 evaluations against 3": Scenario(Side(30), Side(3)),
    "The same, in runs without a cross-fit": Scenario(Side(30, has_cross_fit=False), Side(3)),
    "A noisy curve against a smooth one": Scenario(Side(20), Side(20, noise_share=0.02)),
    "A run against outside predictions": Scenario(Side(30), Side(is_fixed=True)),
    "Tuned against untuned": Scenario(Side(3, trial_count=12), Side(3)),
    "The same, where settings matter more than seeds": Scenario(
        Side(3, trial_count=12), Side(3), interaction_share=0.15
    ),
    "30 evaluations against 3, the margin behind": Scenario(
        Side(30, noise_share=0.5, gap=1), Side(3, noise_share=0.5), calibration.PASSAGE_COUNT
    ),
}
POWER_SCENARIOS = {
    "10 evaluations each": Scenario(Side(10, 0.5), Side(10, 0.5, gap=1), calibration.PASSAGE_COUNT),
    "The same, and only the better one tuned": Scenario(
        Side(10, 0.5, trial_count=12), Side(10, 0.5, gap=1), calibration.PASSAGE_COUNT
    ),
}


class DevSet:
    def __init__(self, rng: np.random.Generator, scenario: Scenario) -> None:
        self.rng = rng
        self.question_counts = rng.integers(2, 9, scenario.passage_count)
        passage_terms = calibration.PASSAGE_STD * rng.normal(size=scenario.passage_count)
        self.difficulty = np.repeat(passage_terms, self.question_counts).astype(np.float32)
        self.difficulty += self._draw_terms(calibration.QUESTION_STD**2)
        self.interaction_variance = scenario.interaction_share
        self.residual_variance = 0.19 - scenario.interaction_share

    def simulate_side(self, side: Side) -> tuple[System, System]:
        """Return the side as the product judges it, and as its best evaluations alone show it."""
        settings = self._draw_terms(self.interaction_variance, max(side.trial_count, 1))
        trial_scores = [self._simulate_run(side, terms).sum(axis=1).max() for terms in settings]
        chosen = settings[np.argmax(trial_scores)]
        runs = [self._simulate_run(side, chosen) for _ in range(1 if side.is_fixed else SEED_COUNT)]
        curves = [run.sum(axis=1) / self.question_counts.sum() for run in runs]
        best = np.stack([run[curve.argmax()] for run, curve in zip(runs, curves, strict=True)])
        uncorrected = System(best, side.is_fixed)
        if not side.has_cross_fit:
            bound = np.mean([bound_selection_bias(list(curve)) for curve in curves])
            return uncorrected._replace(selection_bound=bound), uncorrected
        sums = np.stack([reduce(update_cross_fit, run, None).passage_sums for run in runs])
        return System(sums, side.is_fixed, trial_count=side.trial_count), uncorrected

    def _simulate_run(self, side: Side, interaction_terms: np.ndarray) -> np.ndarray:
        """Return (evaluations, passages) sums of F1."""
        threshold = ndtri((calibration.BEST_F1 - side.gap) / 100)
        ability_std = 0 if side.is_fixed else calibration.SEED_STD / 100 / norm.pdf(threshold)
        ability = threshold * np.sqrt(1 + ability_std**2) + ability_std * self.rng.normal()
        difficulty = self.difficulty + interaction_terms
        difficulty += self._draw_terms(self.residual_variance * (1 - side.noise_share))
        noise = self._draw_terms(self.residual_variance * side.noise_share, side.evaluation_count)
        starts = self.question_counts.cumsum() - self.question_counts
        return 100.0 * np.add.reduceat(difficulty + noise < ability, starts, axis=1, dtype=int)

    def _draw_terms(self, variance: float, *shape: int) -> np.ndarray:
        terms = self.rng.standard_normal((*shape, self.question_counts.sum()), np.float32)
        return float(variance) ** 0.5 * terms


def measure_verdicts(scenario: Scenario, study_count: int) -> dict[str, Counter[str]]:
    """Return the share of each verdict on the claim, by seed plan and for `uncorrected`."""
    rng = np.random.default_rng(0)
    shares = {name: Counter[str]() for name in (*calibration.SEED_PLANS, "uncorrected")}
    for _ in range(study_count):
        dev_set = DevSet(rng, scenario)
        sides = map(dev_set.simulate_side, (scenario.first, scenario.second))
        systems, uncorrected = zip(*sides, strict=True)
        studies = {name: (systems, stages) for name, stages in calibration.SEED_PLANS.items()}
        for name, (pair, stages) in (
            studies | {"uncorrected": (uncorrected, [SEED_COUNT])}
        ).items():
            verdict = calibration.run_study(pair, dev_set.question_counts, stages).claim
            shares[name][verdict] += 1 / study_count
    return shares


def print_tables(study_count: int) -> None:
    print_header("Scenario", "Verdict", *calibration.SEED_PLANS, "Uncorrected, 10 seeds")
    for title, scenario in (NULL_SCENARIOS | POWER_SCENARIOS).items():
        shares = measure_verdicts(scenario, study_count).values()
        verdicts = ["better", "equivalent" if scenario.first.gap else "worse"]
        for verdict in verdicts[:1] if title in POWER_SCENARIOS else verdicts:
            print_row(title, verdict, *(f"{plan[verdict]:.1%}" for plan in shares))


if __name__ == "__main__":
    print_tables(int(sys.argv[1]) if sys.argv[1:] else 1000)
