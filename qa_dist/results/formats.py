"""Format the leaderboard for a terminal, or as CSV, Markdown or LaTeX."""

import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from qa_dist.errors import InputError, format_suggestion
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
_LATEX_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
_LATEX_ESCAPES |= {"[": "{[}", "]": "{]}", "*": "{*}"} | {char: "\\" + char for char in "&%$#_{}"}


@dataclass(frozen=True)
class _Section:
    """The rows of one data set."""

    title: str
    columns: Sequence[str]
    rows: list[Row]

    def format_cells(self) -> list[list[str]]:
        """Return the header's cells, and then each row's."""
        body = [[_format_cell(row, column) for column in self.columns] for row in self.rows]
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
    notes = {
        row["status"]: row["status"] != "done",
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
    scores = ["em", "f1", *(["f1_cross_fit"] if has_cross_fit(table.rows) else []), "interval"]
    if style == "latex":
        return ["name", *scores, *other_sets, "seeds", "verdict"]
    return ["rank", "name", *scores, "seeds", "verdict", *other_sets, "note"]


def _format_title(column: str) -> str:
    if (match := _SCORE_COLUMN.fullmatch(column)) and match[1]:
        return f"{match[1]} {match[2].upper()}"
    return _TITLES.get(column, column)


def _format_cell(row: Row, column: str) -> str:
    if column == "interval":
        return f"{row['f1_ci_low']:.2f} to {row['f1_ci_high']:.2f}" if "rank" in row else ""
    if column in ("verdict", "note"):
        return format_verdict(row) if column == "verdict" else format_note(row)
    value = row.get(column, "")
    if not isinstance(value, float) or "." in column:  # settings are not rounded
        return escape_controls(str(value))
    if f"{column}_std" in row:
        return f"{value:.2f} ± {row[f'{column}_std']:.2f}"
    return f"{value:.2g}" if column in ("p_value", "device_hours") else f"{value:.2f}"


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
    """Format a table for the booktabs package, with each column's best ranked score in bold."""

    def escape_text(text: str) -> str:
        return " ".join(text.split()).translate(str.maketrans(_LATEX_ESCAPES))

    header, *body = (list(map(escape_text, cells)) for cells in section.format_cells())
    for index, column in enumerate(section.columns):
        scores = [row.get(column, -1) if "rank" in row else -1 for row in section.rows]
        if _SCORE_COLUMN.fullmatch(column) and max(scores) >= 0:
            for cells, score in zip(body, scores, strict=True):
                if score == max(scores):
                    cells[index] = rf"\textbf{{{cells[index]}}}"
    alignments = "".join("r" if section.is_numeric(i) else "l" for i in range(len(header)))
    title = rf"\multicolumn{{{len(header)}}}{{l}}{{{escape_text(section.title)}}}"
    title, header_line, *lines = (" & ".join(cells) + r" \\" for cells in ([title], header, *body))
    lines = [r"\toprule", title, header_line, r"\midrule", *lines, r"\bottomrule"]
    return "\n".join([rf"\begin{{tabular}}{{{alignments}}}", *lines, r"\end{tabular}"])
