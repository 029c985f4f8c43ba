"""A search space, its trials, and their schedule under successive halving.

See Jamieson and Talwalkar, "Non-stochastic Best Arm Identification and Hyperparameter
Optimization".
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qa_dist.config.schema import KEYS, Settings, is_file_key, is_integer_key
from qa_dist.config.settings import flatten_settings
from qa_dist.errors import InputError

REDUCTION_FACTOR = 3
BUDGET_SHARE = 1 / 3  # of training every trial to the end
_SAMPLE_EXPONENT = 10  # enough Sobol points to find distinct trials among repeated ones
_SIGNIFICANT_DIGITS = 3


class Rung(NamedTuple):
    trial_count: int
    fraction: float  # of a full run's steps, at which its trials stop


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_logarithmic: bool
    is_integer: bool = False

    def get_value(self, quantile: float) -> float:
        if self.is_logarithmic:
            value = self.low * (self.high / self.low) ** quantile
        else:
            value = self.low + (self.high - self.low) * quantile
        if self.is_integer:
            return round(value)
        # A narrow range needs further digits, or its trials would merge.
        leading_digits = math.log10(max(abs(self.low), abs(self.high)) / (self.high - self.low))
        digit_count = _SIGNIFICANT_DIGITS + math.floor(max(leading_digits, 0))
        return min(max(float(f"{value:.{digit_count}g}"), self.low), self.high)


Space = dict[str, list[Any] | Range]


class Search(NamedTuple):
    space: Space
    trial_count: int


def parse_space(tree: dict[str, Any], origin: str) -> Space:
    space: Space = {}
    for key, entry in flatten_settings(tree, origin).items():
        if is_file_key(key) or key.startswith(("cluster.", "train.seed", "train.stop_at")):
            raise InputError(f"{origin}: {key} cannot be tuned; make it an axis")
        is_list = isinstance(entry, list) and entry
        space[key] = entry if is_list else _parse_range(key, entry, f"{origin}: {key}")
    return space


def sample_trials(space: Space, count: int) -> list[Settings]:
    """Return distinct points of a scrambled Sobol sequence, so a larger `count` only adds some."""
    from scipy.stats import qmc  # slow to import

    def get_value(key: str, quantile: float) -> Any:
        entry = space[key]
        if isinstance(entry, Range):
            return entry.get_value(quantile)
        return entry[int(quantile * len(entry))]

    points = qmc.Sobol(len(space), seed=0).random_base2(_SAMPLE_EXPONENT).tolist()
    trials = (dict(zip(space, map(get_value, space, point), strict=True)) for point in points)
    return list({str(trial): trial for trial in trials}.values())[:count]


def plan_rungs(trial_count: int) -> list[Rung]:
    """Return the rungs, each of which trains the best third of the trials three times as far."""
    counts = []
    while trial_count > 1:
        counts.append(trial_count)
        trial_count = math.ceil(trial_count / REDUCTION_FACTOR)
    if not counts:
        return []
    rungs = [
        Rung(count, REDUCTION_FACTOR ** (index + 1 - len(counts)))
        for index, count in enumerate(counts)
    ]
    scale = min(1, BUDGET_SHARE * counts[0] / count_full_runs(rungs))
    return [Rung(count, math.floor(1e4 * scale * fraction) / 1e4) for count, fraction in rungs]


def count_full_runs(rungs: Sequence[Rung]) -> float:
    """Return the cost of `rungs` in full runs, given that each continues the previous one."""
    pairs = itertools.pairwise([Rung(0, 0), *rungs])
    return sum(rung.trial_count * (rung.fraction - previous.fraction) for previous, rung in pairs)


def rank_trials(scores: Mapping[int, float]) -> list[int]:
    """Return the trials from the highest score down. Ties go to the lower trial index."""
    return sorted(scores, key=lambda trial: (-scores[trial], trial))


def _parse_range(key: str, entry: Any, origin: str) -> Range:
    try:
        [(scale, bounds)] = entry.items()
        low, high = map(float, bounds if isinstance(bounds, list) else [])
    except (AttributeError, TypeError, ValueError):
        scale = ""
        low = 0
        high = 0
    if scale not in ("log", "linear") or not -math.inf < low < high < math.inf:
        raise InputError(
            f"{origin}: expected a list of values, {{log: [low, high]}} or "
            f"{{linear: [low, high]}} with low < high, got {entry!r:.60}"
        )
    if scale == "log" and low <= 0:
        raise InputError(f"{origin}: a log range needs a positive low, got {low:g}")
    # A plug-in's option has no declared type, so the way that its bounds are written decides.
    has_integer_bounds = all(str(bound).lstrip("-").isdecimal() for bound in bounds)
    is_integer = is_integer_key(key) if key in KEYS else has_integer_bounds and high - low > 1
    return Range(low, high, scale == "log", is_integer)
