import numpy as np
import pytest
from scipy import stats

from benchmarks.calibration import measure_rates
from benchmarks.selection import NULL_SCENARIOS, measure_verdicts
from qa_dist.planning.seeds import select_next_seed_counts
from qa_dist.scoring.cross_fit import update_cross_fit
from qa_dist.scoring.statistics import PairedScores, System
from qa_dist.scoring.verdicts import Family


@pytest.mark.slow
@pytest.mark.parametrize("gaps", [[0, 0, 0], [0, 1, 1]])
def test_interval_coverage_and_error_rates_are_nominal_for_any_seed_plan(gaps):
    for rates in measure_rates(gaps, study_count=300, seed_stds=[0.3, 0.6, 1]).values():
        assert 0.92 <= rates["coverage"] < 0.99
        assert max(rates[f"false {key}"] for key in ("worse", "equivalent", "claim")) <= 0.06


def test_further_seeds_find_a_difference_that_three_miss():
    rates = measure_rates([0, 1.5], study_count=60, seed_stds=[0.7, 0.7])
    assert rates["3 seeds"]["confirmed"] < 0.6
    assert rates["3 to 10 seeds"]["confirmed"] > 0.8


def build_scores(means, seed_std, question_std=0.0):
    """Three seeds of each, on 400 passages."""
    rng = np.random.default_rng(0)
    sums = []
    for mean in means:
        noise = rng.normal(size=400)
        sums.append(
            mean + seed_std * np.array([[-1], [0], [1]]) + question_std * (noise - noise.mean())
        )
    return PairedScores(list(map(System, sums)), np.ones(400))


@pytest.mark.parametrize(
    ("gap", "seed_std", "question_std", "verdict", "missing_seeds"),
    [
        (5, 0.1, 1, "worse", None),
        (0.1, 0.1, 1, "equivalent", None),
        (2, 1, 1, "undecided", 3),
        (0.5, 0.1, 20, "undecided", np.inf),
    ],
)
def test_a_verdict_says_what_is_known(gap, seed_std, question_std, verdict, missing_seeds):
    family = Family.of_leaderboard(
        build_scores([60, 60 - gap], seed_std, question_std), [[], []], 1
    )
    comparison = family.compare(1, 0)
    assert comparison.verdict == verdict
    assert family.count_missing_seeds(comparison) == pytest.approx(missing_seeds, abs=1)


def test_further_seeds_go_only_where_they_could_settle_a_comparison():
    stages = [[3, 5, 10]] * 3
    assert select_next_seed_counts(build_scores([60, 58, 20], 1), stages, 1, [], 0) == {0: 5, 1: 5}
    assert select_next_seed_counts(build_scores([60, 59.5, 20], 0.1, 20), stages, 1, [], 0) == {}
    claimed = select_next_seed_counts(build_scores([90, 60, 58], 1), stages, 1, [(1, 2)], 1)
    assert claimed == {1: 5, 2: 5}


def test_one_seed_and_one_question_per_passage_equals_the_paired_t_test():
    a, b = np.random.default_rng(0).uniform(0, 100, (2, 1, 40))
    difference = PairedScores([System(a), System(b)], np.ones(40)).estimate_difference(0, 1)
    assert difference.p_value == pytest.approx(stats.ttest_rel(a[0], b[0]).pvalue)
    assert not difference.covers_seeds


def test_perfectly_correlated_questions_count_as_one():
    scores = np.random.default_rng(0).uniform(0, 100, (1, 40))
    single, repeated = (
        PairedScores([System(count * scores)], np.full(40, count)).estimate_mean(0)
        for count in (1, 5)
    )
    assert repeated.interval == pytest.approx(single.interval)


def test_identical_results_have_a_p_value_of_one():
    scores = np.full((2, 10), 100.0)
    assert PairedScores([System(scores)] * 2, np.ones(10)).estimate_difference(0, 1).p_value == 1


@pytest.mark.slow
@pytest.mark.parametrize("title", list(NULL_SCENARIOS)[:4])
def test_selecting_a_checkpoint_gives_false_verdicts_only_without_the_correction(title):
    shares = measure_verdicts(NULL_SCENARIOS[title], study_count=40)
    assert shares["uncorrected"]["better"] > 0.25
    assert shares["10 seeds"]["better"] + shares["10 seeds"]["worse"] < 0.15


def test_a_fold_is_scored_at_the_evaluation_that_the_other_folds_choose():
    steady = np.full(20, 50.0)
    lucky = steady - 1
    lucky[3] = 100
    cross_fit = update_cross_fit(update_cross_fit(None, steady), lucky)
    assert cross_fit.passage_sums.tolist() == [50 if index % 5 == 3 else 49 for index in range(20)]


def test_tuning_one_side_costs_more_than_tuning_both():
    def get_p_value(*trial_counts):
        systems = build_scores([60, 58], 0.1, 10).systems
        pairs = zip(systems, trial_counts, strict=True)
        tuned = [system._replace(trial_count=count) for system, count in pairs]
        return PairedScores(tuned, np.ones(400)).estimate_difference(0, 1).p_value

    assert get_p_value(12, 0) > 10 * get_p_value(0, 0)
    assert get_p_value(12, 12) == pytest.approx(get_p_value(0, 0))
