"""Match the names of runs and configurations against the patterns that users type."""

import fnmatch
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TypeVar

from qa_dist.errors import InputError, format_suggestion

Item = TypeVar("Item")


def escape_controls(name: str) -> str:
    """Spell out the characters that would act in a terminal or in LaTeX, or invalidate an SVG."""
    pattern = r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]"
    return re.sub(pattern, lambda match: f"\\x{ord(match[0]):02x}", name)


def matches_pattern(pattern: str, name: str) -> bool:
    """Match a glob or a part of `name`. A final value must be whole: `seed=1` is not `seed=10`."""
    if "*" in pattern or "?" in pattern:
        return fnmatch.fnmatch(name, pattern)
    ends_in_value = re.search(r"=\S+$|\d$", pattern)
    return bool(re.search(re.escape(pattern) + (r"(?![\w.])" if ends_in_value else ""), name))


def find_name(pattern: str, names: Collection[str]) -> str:
    """Return the name that equals `pattern`, or else the only one that matches it."""
    matches = (
        [pattern]
        if pattern in names
        else [name for name in names if matches_pattern(pattern, name)]
    )
    if not matches:
        raise InputError(f"no configuration matches {pattern!r}{format_suggestion(pattern, names)}")
    if len(matches) > 1:
        raise InputError(f"{pattern!r} matches both {matches[0]!r} and {matches[1]!r}")
    return matches[0]


def select_by_pattern(named_runs: Iterable[tuple[Item, list[str]]], pattern: str) -> list[Item]:
    """Return the runs that `pattern` names exactly or, failing that, matches."""
    named_runs = list(named_runs)
    exact_names = {pattern, Path(pattern).name}
    matches = [run for run, names in named_runs if exact_names.intersection(names)] or [
        run for run, names in named_runs if any(matches_pattern(pattern, name) for name in names)
    ]
    if not matches:
        suggestion = format_suggestion(pattern, (names[0] for _, names in named_runs))
        raise InputError(f"no run matches {pattern!r}{suggestion}")
    return matches
