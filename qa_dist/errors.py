"""The kinds of error that are shown to users as one line, with no traceback."""

import difflib
import errno
from collections.abc import Iterable

_ERRNO_HINTS: dict[int | None, str] = {
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT), "; free some space, then repeat the command"),
    **dict.fromkeys((errno.EROFS, errno.EACCES, errno.EPERM), "; check the directory permissions"),
    **dict.fromkeys((errno.EISDIR, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG), ""),
}


class InputError(Exception):
    """The user's input is invalid. Commands exit with status 2."""


class RunError(Exception):
    """A failure that a retry would reproduce. Commands exit with status 1."""


class DivergenceError(RunError):
    """The loss or the model's output is not finite."""


class LostOwnershipError(RunError):
    """This process may no longer write to its run or sweep."""


def format_suggestion(word: str, known: Iterable[str]) -> str:
    """An error message suffix that suggests the closest match to `word` in `known`."""
    matches = difflib.get_close_matches(word, list(known), n=1, cutoff=0)
    return f"; did you mean {matches[0]!r}?" if matches else ""


def format_os_error(error: BaseException | None) -> str | None:
    """A one-line message for a file system error, even if a library has wrapped it."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _ERRNO_HINTS:
            path_suffix = f": {error.filename!r}" if error.filename else ""
            return f"{error.strerror}{path_suffix}{_ERRNO_HINTS[error.errno]}"
        error = error.__cause__ or error.__context__
    return None
