"""How much each axis of a grid matters."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from qa_dist.results.ranking import Ranking
from qa_dist.results.tables import Row, Table

_COLUMNS = (
    *("dataset", "grid", "axis", "level", "f1", "f1_ci_low", "f1_ci_high", "configurations"),
    *("share_of_variation", "balanced", "scoring"),
)


def build_effects_table(rankings: list[Ranking]) -> Table:
    return Table(list(_COLUMNS), [row for ranking in rankings for row in _compute_effects(ranking)])


def get_level_sort_key(level: str) -> tuple[float, str]:
    """Return a key that sorts numbers in numeric order, and text after them."""
    try:
        return float(level), ""
    except ValueError:
        return float("inf"), level


def _compute_effects(ranking: Ranking) -> Iterator[Row]:
    """Yield the mean F1 at each level of each axis, for each included grid separately."""
    configurations = [entry.configuration for entry in ranking.entries]
    score_indices = [ranking.indices[configuration.name] for configuration in configurations]
    scores = ranking.family.scores
    run_scores = [scores.run_scores[index] for index in score_indices]
    axes: dict[tuple[str, str], dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, configuration in enumerate(configurations):
        for axis, level in configuration.levels.items():
            axes[configuration.grid, axis][level].append(index)

    for (grid, axis), indices_by_level in axes.items():
        if len(indices_by_level) < 2:
            continue
        groups = list(indices_by_level.values())
        variation_share = _compute_variation_share(
            [np.concatenate([run_scores[index] for index in group]) for group in groups]
        )
        # Levels are comparable only if each is combined with the same levels of the other axes.
        combinations = {
            frozenset(str(configurations[index].levels | {axis: ""}) for index in group)
            for group in groups
        }
        for level in sorted(indices_by_level, key=get_level_sort_key):
            mean = scores.estimate_mean(*(score_indices[i] for i in indices_by_level[level]))
            yield {
                "dataset": configurations[0].dataset,
                "grid": grid,
                "axis": axis,
                "level": level,
                "f1": mean.value,
                "f1_ci_low": mean.clipped_interval[0],
                "f1_ci_high": mean.clipped_interval[1],
                "configurations": len(indices_by_level[level]),
                "share_of_variation": variation_share,
                "balanced": len(combinations) == 1,
                "scoring": configurations[0].scoring,
            }


def _compute_variation_share(groups: list[np.ndarray]) -> float | None:
    """Return eta squared: the sum of squares between the groups, over the total."""
    all_scores = np.concatenate(groups)
    between = sum(len(group) * (group.mean() - all_scores.mean()) ** 2 for group in groups)
    total = len(all_scores) * all_scores.var()
    return float(between / total) if total > 1e-12 else None
