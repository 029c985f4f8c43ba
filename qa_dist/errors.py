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


class RestartError(RunError):
    """The ranks must start again from the last checkpoint, which should then succeed."""


class LostOwnershipError(RunError):
    """This process may no longer write to its run or sweep."""


def find_close_match(word: str, known: Iterable[str]) -> str | None:
    """Return the known word that `word` is probably a misspelling of, if there is one."""
    cutoff = min(0.7, 1 - 1 / max(len(word), 2))  # one character of a short word may differ
    return next(iter(difflib.get_close_matches(word, list(known), 1, cutoff)), None)


def format_suggestion(word: str, known: Iterable[str]) -> str:
    """Return the end of an error message that suggests a near spelling of `word`."""
    match = find_close_match(word, known)
    return f"; did you mean {match!r}?" if match else ""


def format_os_error(error: BaseException | None) -> str | None:
    """Return a one-line message for a file system error, even if a library has wrapped it."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _ERRNO_HINTS:
            path_suffix = f": {error.filename!r}" if error.filename else ""
            return f"{error.strerror}{path_suffix}{_ERRNO_HINTS[error.errno]}"
        error = error.__cause__ or error.__context__
    return None
