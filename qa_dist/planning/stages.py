"""Resolve a variant's `after` to the configuration whose runs it starts from."""

from collections.abc import Mapping

from qa_dist.errors import InputError
from qa_dist.planning.grid import GridPoint


def find_first_stages(points: Mapping[str, GridPoint]) -> dict[str, str]:
    """Return the first stage of each configuration that has one. Both are given by name."""
    first_stages = {}
    for name, point in points.items():
        if point.after:
            candidates = {
                other_name: other
                for other_name, other in points.items()
                if (other.grid, other.levels.get("variant")) == (point.grid, point.after)
            }
            levels = point.levels | {"variant": point.after}
            matches = [key for key in candidates if candidates[key].levels == levels]
            if len(matches := matches or list(candidates)) != 1:
                raise InputError(
                    f"{name!r}: after: {point.after} should have one configuration, or one at the "
                    f"same levels, but it has {len(matches)}"
                )
            first_stages[name] = matches[0]
    return first_stages


def list_stages(name: str, first_stages: Mapping[str, str]) -> list[str]:
    """Return the configuration and those before it, last first. Raise InputError for a cycle."""
    stages = [name]
    while earlier := first_stages.get(stages[-1]):
        if earlier in stages:
            raise InputError(f"{name!r}: `after` leads back to {earlier!r}")
        stages.append(earlier)
    return stages
