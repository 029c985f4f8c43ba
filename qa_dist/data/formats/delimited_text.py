"""Read a CSV or TSV table whose cells may hold lists, as pandas and `datasets` write them."""

import ast
import csv
import json
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from qa_dist.data.formats.sources import Source
from qa_dist.errors import InputError

_DELIMITERS = ",\t;|"
_HEADER_WORDS = {"context", "question", "id", "qid"}  # a header has at least one of these columns
_MAX_TITLE_LINES = 20
_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_LITERAL = re.compile(rf"{_STRING}|-?\d+(?:\.\d*)?")
_NUMPY_SYNTAX = re.compile(rf"({_STRING})|\b(?:array|np\.\w+)(?=\()|,\s*dtype=[^)]*")


def read_table_rows(source: Source) -> Iterator[dict[str, Any]]:
    csv.field_size_limit(2**31 - 1)
    with source.open_text(newline="") as text:
        header, dialect, line_count = _read_header(source, text)
        if dialect["delimiter"] == "\t" and not _has_valid_quoting(source):
            reader = csv.reader(text, quoting=csv.QUOTE_NONE, **dialect)
        else:
            reader = csv.reader(text, strict=True, **dialect)
        try:
            for cells in reader:
                if not "".join(cells).strip() or _normalize_names(cells) == header:
                    continue
                if len(cells) < len(header) or any(cells[len(header) :]):
                    raise ValueError(f"it has {len(cells)} cells, but the header has {len(header)}")
                row = {
                    name: _parse_cell(name, cell)
                    for name, cell in zip(header, cells, strict=False)
                    if name
                }
                if not row.get("context") == row.get("question") == "":  # as in a row of totals
                    yield row
        except UnicodeDecodeError:
            raise
        except (csv.Error, ValueError) as error:
            line_number = line_count + reader.line_num
            raise InputError(f"{source.path}: line {line_number}: {error}") from None


def _read_header(source: Source, text: IO[str]) -> tuple[list[str], dict[str, Any], int]:
    """Return the column names, the reader's options and the lines read. A title may come first."""
    first_line = ""
    for line_number, line in enumerate(islice(text, _MAX_TITLE_LINES), 1):
        first_line = first_line or line.strip()
        for delimiter in _DELIMITERS:
            names = _normalize_names(next(csv.reader([line], delimiter=delimiter), []))
            if len(names) > 1 and _HEADER_WORDS.intersection(names):
                if repeated := [name for name in names if name and names.count(name) > 1]:
                    raise InputError(f"{source.path}: the column {repeated[0]!r} repeats")
                while not names[-1]:
                    names.pop()
                has_spaces = line.count(f"{delimiter} ") >= max(len(names) - 1, 1)
                return names, {"delimiter": delimiter, "skipinitialspace": has_spaces}, line_number
    raise InputError(
        f"{source.path}: found the columns {first_line[:100]!r}; expected a header with "
        "'context', 'question' and 'answers'"
    )


def _has_valid_quoting(source: Source) -> bool:
    """Return whether a TSV quotes its cells as spreadsheets do, and not as plain text."""
    with source.open_text(newline="") as text:
        try:
            deque(csv.reader(text, delimiter="\t", strict=True), maxlen=0)
        except csv.Error:
            return False
    return True


def _normalize_names(cells: list[str]) -> list[str]:
    return [cell.strip().lower().replace(" ", "_") for cell in cells]


def _parse_cell(column: str, cell: str) -> Any:
    """Parse a cell of a column that may hold lists. Any other text stays text."""
    # A single answer may itself be text such as "[1]", but hardly a list of quoted strings.
    openings = ("['", '["') if column in ("answer", "answer_text", "text") else ("[", "{")
    if not (column.startswith("answer") or column == "text") or not cell.lstrip().startswith(
        openings
    ):
        return cell
    try:
        return json.loads(cell)
    except RecursionError:
        raise ValueError(f"{column!r} is nested too deeply: {cell[:60]!r}") from None
    except ValueError:
        pass
    try:
        python = _NUMPY_SYNTAX.sub(lambda match: match[1] or "", cell.strip())
        if python.lstrip("[").startswith("{"):
            return ast.literal_eval(python)
        if _LITERAL.sub("", python).strip(" ,\r\n[]()"):
            return cell  # such as "[sic] text"
        # NumPy prints no commas, and Python would join its adjacent strings.
        return list(map(ast.literal_eval, _LITERAL.findall(python)))
    except (ValueError, SyntaxError, RecursionError):
        raise ValueError(f"{column!r} is not valid JSON or Python: {cell[:60]!r}") from None
