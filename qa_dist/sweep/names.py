"""Match the names of runs and configurations against the patterns that users type."""

import fnmatch
import re
from collections.abc import Collection

from qa_dist.errors import InputError, format_suggestion


def matches_pattern(pattern: str, name: str) -> bool:
    """A pattern that ends in a value matches whole values, so `seed=1` is not `seed=10`."""
    if "*" in pattern or "?" in pattern:
        return fnmatch.fnmatch(name, pattern)
    ends_in_value = re.search(r"=\S+$|\d$", pattern)
    return bool(re.search(re.escape(pattern) + (r"(?![\w.])" if ends_in_value else ""), name))


def find_name(pattern: str, names: Collection[str]) -> str:
    """The name that equals `pattern`, or else the only one that matches it."""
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
