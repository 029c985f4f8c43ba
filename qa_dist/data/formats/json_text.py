"""Read JSON or JSON Lines, with errors that give the line and column."""

import json
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from qa_dist.data.formats.sources import Source
from qa_dist.errors import InputError

MAX_VALUE_LENGTH = 10**9  # in characters; parsing needs several times as much memory


def read_json_values(source: Source) -> Iterator[Any]:
    """Yield the single value of a JSON file, or stream one value per line of JSON Lines.

    The extension does not identify the format: `datasets` saves JSON Lines as .json.
    """
    with source.open_text() as text:
        numbered_lines = enumerate(iter(partial(text.readline, MAX_VALUE_LENGTH + 1), ""))
        lines = ((line_index, line) for line_index, line in numbered_lines if not line.isspace())
        try:
            for index, (line_index, line) in enumerate(lines):  # noqa: B007 (used in errors)
                if index == 0:
                    yield _parse_first_value(source, line, text)
                else:
                    yield _parse_value(source, line.removesuffix("\n"))
        except RecursionError:
            raise InputError(
                f"{source.path}: the JSON is nested too deeply to be questions"
            ) from None
        except json.JSONDecodeError as error:
            raise InputError(
                f"{source.path}: line {line_index + error.lineno}{_format_syntax_error(error)}"
            ) from None


def _parse_first_value(source: Source, line: str, remaining_text: IO[str]) -> Any:
    try:
        return _parse_value(source, line)
    except json.JSONDecodeError:  # a multi-line value, or a syntax error that this will locate
        return _parse_value(source, line + remaining_text.read(MAX_VALUE_LENGTH))


def _parse_value(source: Source, text: str) -> Any:
    if len(text) > MAX_VALUE_LENGTH:
        raise InputError(
            f"{source.path}: a JSON value has over {MAX_VALUE_LENGTH:,} characters; save the "
            "questions as JSON Lines or Parquet"
        )
    return json.loads(text)


def _format_syntax_error(error: json.JSONDecodeError) -> str:
    if error.doc.lstrip()[:1] not in "{[":
        return (
            ": not valid JSON; expected JSON, or the extension .parquet, .arrow, .csv or .tsv, "
            f"but it begins {error.doc[:30]!r}"
        )
    is_truncated = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
    cause = "the text is cut off" if is_truncated else error.msg
    return f", column {error.colno}: not valid JSON: {cause}"
