"""Format the leaderboard for a terminal, or as CSV, Markdown or LaTeX."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from qa_dist.errors import InputError, format_suggestion
from qa_dist.results.latex import format_latex_table
from qa_dist.results.leaderboard import Leaderboard
from qa_dist.results.sentences import (
    describe_claims,
    has_cross_fit,
    is_explained_by_selection,
    list_caveats,
)
from qa_dist.results.tables import Row, Table
from qa_dist.results.text_tables import format_text_table
from qa_dist.sweep.names import escape_controls

_TITLES = {"name": "configuration", "em": "EM", "f1": "F1", "interval": "95% interval"}
_TITLES |= {"verdict": "vs best", "f1_cross_fit": "cross-fit F1"}
_DERIVED_COLUMNS = ("interval", "note")
_TEXT_COLUMNS = (
    "name",
    "verdict",
    "note",
    "status",
    "cause",
    "same_runs_as",
    "dataset",
    "scoring",
    "best_run",
)
_SCORE_COLUMN = re.compile(r"(?:(\w[\w-]*)_)?(em|f1)")


@dataclass(frozen=True)
class _Section:
    """The rows of one data set."""

    title: str
    columns: Sequence[str]
    rows: list[Row]

    def format_cells(self, decimal_count: int = 2) -> list[list[str]]:
        """Return the header's cells, and then each row's."""
        body = [
            [_format_cell(row, column, decimal_count) for column in self.columns]
            for row in self.rows
        ]
        return [list(map(_format_title, self.columns)), *body]

    def is_numeric(self, index: int) -> bool:
        return self.columns[index] not in _TEXT_COLUMNS


def print_leaderboard(
    leaderboard: Leaderboard, style: str, set_name: str = "dev", columns: Sequence[str] = ()
) -> None:
    table = leaderboard.build_table(set_name)
    known_columns = [*table.columns, *(() if style == "csv" else _DERIVED_COLUMNS)]
    for column in columns:
        if column not in known_columns:
            suggestion = format_suggestion(column, known_columns)
            raise InputError(f"--columns: no column is named {column!r}{suggestion}")
    if style == "csv":
        print(Table(list(columns or table.columns), table.rows).format_csv(), end="")
        return
    columns = columns or _choose_columns(table, style, set_name)
    render = {"table": _format_plain, "markdown": _format_markdown, "latex": _format_latex}[style]
    for (dataset, scoring), group in itertools.groupby(table.rows, _get_section_key):
        rows = list(group)
        print(render(_Section(f"{dataset}, {scoring} scoring", columns, rows)))
        if style == "table" and set_name == "dev" and {"rank", "best_run"} <= rows[0].keys():
            print(f"best run: {leaderboard.sweep / rows[0]['best_run']}")
        print()
    claims = leaderboard.claims_table.rows if set_name == "dev" else []
    for note in (*describe_claims(leaderboard, claims), *list_caveats(leaderboard)):
        text = " ".join(note.split())
        print({"latex": f"% {text}", "markdown": f"{_escape_markdown(text)}\n"}.get(style, text))


def format_verdict(row: Row) -> str:
    verdict = row.get("verdict", "")
    count = row.get("seeds_needed")
    if verdict == "worse":
        return f"worse (p={row['p_value']:.2g})"
    if verdict == "undecided" and "p_value" in row:
        remedies = {1: "+1 seed", math.inf: "too few questions"}
        if is_explained_by_selection(row, "f1_diff_from_best"):
            return "undecided (selection on dev)"
        return f"undecided ({remedies.get(row['seeds_needed'], f'+{count} seeds')})"
    return verdict


def format_note(row: Row) -> str:
    status = row["status"]
    if status == "new":
        status = "test set pending" if "rank" in row else "not started"
    notes = {
        status: status != "done",
        "outside system": row.get("outside_system"),
        row.get("cause", ""): "cause" in row,
        f"same runs as {row.get('same_runs_as')}": "same_runs_as" in row,
        "no seeds": "rank" in row and not row["seeds"],
        "no better than abstaining": row.get("beats_abstaining") is False,
        "stale": row.get("stale"),
    }
    return ", ".join(text for text, applies in notes.items() if applies)


def _get_section_key(row: Row) -> tuple[str, str]:
    return row["dataset"], row["scoring"]


def _choose_columns(table: Table, style: str, set_name: str) -> list[str]:
    other_sets = [
        column
        for column in table.columns
        if (match := _SCORE_COLUMN.fullmatch(column))
        and match[1] not in (None, set_name, "answerable")
        and match[2] == "f1"
    ]
    scores = ["em", "f1", *(["f1_cross_fit"] if has_cross_fit(table.rows) else [])]
    if style == "latex":
        return ["name", *scores, *other_sets]
    return ["rank", "name", *scores, "interval", "seeds", "verdict", *other_sets, "note"]


def _format_title(column: str) -> str:
    if (match := _SCORE_COLUMN.fullmatch(column)) and match[1]:
        return f"{match[1]} {match[2].upper()}"
    return _TITLES.get(column, column)


def _format_cell(row: Row, column: str, decimal_count: int) -> str:
    if column == "interval":
        return f"{row['f1_ci_low']:.2f} to {row['f1_ci_high']:.2f}" if "rank" in row else ""
    if column in ("verdict", "note"):
        return format_verdict(row) if column == "verdict" else format_note(row)
    value = row.get(column, "")
    if not isinstance(value, float) or "." in column:  # settings are not rounded
        return escape_controls(str(value))
    if f"{column}_std" in row:
        return f"{value:.{decimal_count}f} ± {row[f'{column}_std']:.{decimal_count}f}"
    if column in ("p_value", "device_hours"):
        return f"{value:.2g}"
    return f"{value:.{decimal_count if 'f1' in column or 'em' in column else 2}f}"


def _format_plain(section: _Section) -> str:
    header, *body = section.format_cells()
    numeric_indices = list(filter(section.is_numeric, range(len(header))))
    return f"\n{section.title}\n{format_text_table(header, body, numeric_indices)}".rstrip()


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_<>\[\]|&~$])", r"\\\1", " ".join(text.split()))


def _format_markdown(section: _Section) -> str:
    lines = [list(map(_escape_markdown, cells)) for cells in section.format_cells()]
    lines.insert(1, ["--:" if section.is_numeric(i) else "---" for i in range(len(lines[0]))])
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return f"**{_escape_markdown(section.title)}**\n\n{table}"


def _format_latex(section: _Section) -> str:
    columns = section.columns
    is_numeric = list(map(section.is_numeric, range(len(columns))))
    scores = [name for name in columns if _SCORE_COLUMN.fullmatch(name) or name == "f1_cross_fit"]
    title = " ".join(section.title.split())
    cells = section.format_cells(decimal_count=1)
    return format_latex_table(title, cells, columns, section.rows, is_numeric, scores)
