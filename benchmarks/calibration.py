"""Measure the error rates, the power and the cost of the statistics on simulated studies.

    python -m benchmarks.calibration [STUDY_COUNT]

A run answers a question correctly if its ability exceeds the sum of four normal difficulty terms:
passage, question, configuration-by-question interaction, and per-run residual. The terms' sizes
reproduce the real runs of docs/results/noise.yaml on SQuAD 1.1 dev.
"""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri
from scipy.stats import norm

from benchmarks.tables import print_header, print_row
from qa_dist.planning import tuning
from qa_dist.planning.grid_file import SeedRange
from qa_dist.planning.seeds import select_next_seed_counts
from qa_dist.scoring.statistics import PairedScores, System
from qa_dist.scoring.verdicts import Family
from qa_dist.sweep.manifest import DEFAULT_MARGIN

# The variances sum to one.
PASSAGE_STD, QUESTION_STD, INTERACTION_STD, RESIDUAL_STD = np.sqrt([0.06, 0.75, 0.02, 0.17])
PASSAGE_COUNT = 2067
BEST_F1 = 61
SEED_STD = 0.35  # the residuals raise a run's deviation to 0.44
ADAPTIVE = SeedRange(min=3, max=10).stages
SEED_PLANS = {"3 seeds": [3], "10 seeds": [10], "3 to 10 seeds": ADAPTIVE}
# Gaps to the best, spread as in the first paper's grid. A rival is within 1 F1 of the best.
ONE_RIVAL = [0, 1, 2, 4.1, 5.7, 8.9, 14.1, 28.1, 33.7, 35.9, 3, 3]
THREE_RIVALS = [0, 0.3, 0.6, 1, 2, 4.1, 5.7, 8.9, 14.1, 28.1, 33.7, 35.9]


@dataclass
class Outcome:
    scores: PairedScores
    best: int
    verdicts: dict[int, str]  # against the best, by configuration
    claim: str  # that configuration 0 is better than 1


def simulate_passage_sums(
    rng: np.random.Generator, gaps: Sequence[float], seed_count: int, seed_stds: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """(configurations, seeds, passages) sums of F1, and each passage's question count."""
    counts = rng.integers(2, 9, PASSAGE_COUNT)
    shape = (len(gaps), seed_count)
    thresholds = ndtri((BEST_F1 - np.array(gaps)) / 100)
    ability_stds = np.array(seed_stds) / 100 / norm.pdf(thresholds)
    abilities = thresholds * np.sqrt(1 + ability_stds**2)
    difficulty = np.repeat(PASSAGE_STD * rng.normal(size=PASSAGE_COUNT), counts).astype(np.float32)
    for std, size in (QUESTION_STD, ()), (INTERACTION_STD, (len(gaps), 1)), (RESIDUAL_STD, shape):
        difficulty = difficulty + float(std) * rng.standard_normal(
            (*size, counts.sum()), np.float32
        )
    run_abilities = abilities[:, None] + ability_stds[:, None] * rng.normal(size=shape)
    is_correct = run_abilities[..., None] > difficulty
    return 100.0 * np.add.reduceat(is_correct, counts.cumsum() - counts, axis=2, dtype=int), counts


def run_study(systems: Sequence[System], question_counts: np.ndarray, stages: list[int]) -> Outcome:
    """Apply the product's own seed policy and verdicts, with one claim."""
    seed_counts = dict.fromkeys(range(len(systems)), stages[0])
    all_stages = [[] if system.is_fixed else stages for system in systems]
    while True:
        current = [
            system._replace(passage_sums=system.passage_sums[: seed_counts[index]])
            for index, system in enumerate(systems)
        ]
        scores = PairedScores(current, question_counts)
        if not (
            changes := select_next_seed_counts(scores, all_stages, DEFAULT_MARGIN, [(0, 1)], 1)
        ):
            break
        seed_counts |= changes
    best = int(scores.means.argmax())
    family = Family.of_leaderboard(scores, all_stages, DEFAULT_MARGIN)
    verdicts = {
        index: family.compare(index, best).verdict for index in seed_counts if index != best
    }
    claim = Family(scores, all_stages, DEFAULT_MARGIN, 1, 1).compare(0, 1).verdict
    return Outcome(scores, best, verdicts, claim)


def measure_rates(
    gaps: Sequence[float], study_count: int, seed_stds: Sequence[float] = ()
) -> dict[str, Counter[str]]:
    """For each seed plan, the mean over studies of each figure. All plans see the same runs."""
    rng = np.random.default_rng(0)
    rates = {name: Counter[str]() for name in SEED_PLANS}
    for _ in range(study_count):
        sums, counts = simulate_passage_sums(rng, gaps, 10, seed_stds or [SEED_STD] * len(gaps))
        systems = list(map(System, sums))
        outcomes = {name: run_study(systems, counts, stages) for name, stages in SEED_PLANS.items()}
        for name, outcome in outcomes.items():
            for key, value in _describe_outcome(outcome, gaps, outcomes["10 seeds"]).items():
                rates[name][key] += value / study_count
    return rates


def _describe_outcome(outcome: Outcome, gaps: Sequence[float], reference: Outcome) -> dict:
    def is_false(verdict: str, true_gap: float) -> bool:
        """`true_gap` is by how much the first configuration is truly lower."""
        return {
            "worse": true_gap <= 0,
            "better": true_gap >= 0,
            "equivalent": abs(true_gap) >= DEFAULT_MARGIN,
        }.get(verdict, False)

    def get_verdict(study: Outcome, index: int) -> str:
        return study.verdicts.get(index, "best")

    indices = range(len(gaps))
    intervals = [outcome.scores.estimate_mean(index).interval for index in indices]
    false_verdicts = {
        verdict
        for index, verdict in outcome.verdicts.items()
        if is_false(verdict, gaps[index] - gaps[outcome.best])
    }
    decided = [
        index for index in indices if get_verdict(reference, index) in ("worse", "equivalent")
    ]
    kept = [get_verdict(outcome, index) == get_verdict(reference, index) for index in decided]
    return {
        "coverage": np.mean(
            [low <= BEST_F1 - gap <= high for (low, high), gap in zip(intervals, gaps, strict=True)]
        ),
        "false worse": "worse" in false_verdicts,
        "false equivalent": "equivalent" in false_verdicts,
        "false claim": is_false(outcome.claim, gaps[0] - gaps[1]) and outcome.claim != "worse",
        "confirmed": outcome.claim == "better",
        "worse": outcome.verdicts.get(1) == "worse",
        "runs": outcome.scores.seed_counts.sum(),
        "kept": np.mean(kept) if kept else 1,
    }


def measure_tuning(search_count: int, trial_count: int = 12) -> tuple[float, float, float]:
    """The F1 that halving and a full-length search lose to the best trial, and the steps' ratio.

    F1 falls with the squared distance from the best log learning rate. Early in a run the best
    rate is a higher one, and scores are noisier.
    """
    rng = np.random.default_rng(0)
    rungs = tuning.plan_rungs(trial_count)
    losses = []
    space = {"train.lr": tuning.Range(2e-4, 1e-2, is_logarithmic=True)}
    rates = np.log10([trial["train.lr"] for trial in tuning.sample_trials(space, trial_count)])
    for _ in range(search_count):
        best_rate = rng.uniform(-3.3, -2.2)
        noise = rng.normal(size=(len(rungs) + 1, trial_count))

        def observe(fraction: float, row: int, best_rate=best_rate, noise=noise) -> np.ndarray:
            distances = rates - best_rate + 0.3 * np.log10(fraction)
            return -8 * distances**2 + SEED_STD / fraction**0.5 * noise[row]

        survivors = list(range(trial_count))
        for row, (rung, next_count) in enumerate(
            zip(rungs, [*(rung.trial_count for rung in rungs[1:]), 1], strict=True)
        ):
            scores = observe(rung.fraction, row)
            survivors = tuning.rank_trials({index: scores[index] for index in survivors})[
                :next_count
            ]
        true_losses = 8 * (rates - best_rate) ** 2
        losses.append(true_losses[[survivors[0], observe(1, -1).argmax()]] - true_losses.min())
    return *np.mean(losses, axis=0), tuning.count_full_runs(rungs) / trial_count


def print_tables(study_count: int) -> None:
    twelve_equal = [0] * 12
    at_margin = [0, DEFAULT_MARGIN] * 6
    scenarios = {
        "12 equal": (twelve_equal, ()),
        "12 equal, seed noise 0.3 to 1.5": (twelve_equal, list(np.linspace(0.3, 1.5, 12))),
        "12 equal, one with seed noise 4": (twelve_equal, [4] + [SEED_STD] * 11),
        "6 and 6, the margin apart": (at_margin, ()),
        "2 equal": ([0, 0], ()),
        "2, the margin apart": (at_margin[:2], ()),
    }
    errors = "false worse", "false equivalent", "false claim"
    print_header("Configurations", "Seeds", "Coverage", *(error.capitalize() for error in errors))
    results = {}
    for title, (gaps, seed_stds) in scenarios.items():
        results[title] = measure_rates(gaps, study_count, seed_stds)
        for name, rates in results[title].items():
            print_row(title, name, *(f"{rates[key]:.1%}" for key in ("coverage", *errors)))

    print()
    twelve = measure_rates(ONE_RIVAL, study_count)
    print_header("A gap of 1 F1 is found", "as a claim", "in a leaderboard of 2", "of 12")
    for name, rates in results["2, the margin apart"].items():
        print_row(
            name,
            *(
                f"{rate:.0%}"
                for rate in (rates["confirmed"], rates["worse"], twelve[name]["worse"])
            ),
        )

    print()
    print_header("12 configurations", "Seeds", "Runs", "Of the verdicts of 10 seeds")
    grids = {"One rival": twelve, "Three rivals": measure_rates(THREE_RIVALS, study_count)}
    for title, rates_by_plan in grids.items():
        for name, rates in rates_by_plan.items():
            print_row(title, name, f"{rates['runs']:.0f}", f"{rates['kept']:.1%}")

    print()
    halving_loss, full_loss, step_share = measure_tuning(study_count)
    print_header("12 trials", "F1 lost to the best trial", "Steps")
    print_row("Full length", f"{full_loss:.2f}", "100%")
    print_row("Successive halving", f"{halving_loss:.2f}", f"{step_share:.0%}")


if __name__ == "__main__":
    print_tables(int(sys.argv[1]) if sys.argv[1:] else 1000)
