"""Format a leaderboard as a table for a paper. It needs only the booktabs package."""

from collections.abc import Sequence

from qa_dist.results.tables import Row

_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$"}
_ESCAPES |= {"[": "{[}", "]": "{]}", "*": "{*}"} | {char: "\\" + char for char in "&%$#_{}"}
_MARKS = {  # by verdict
    "worse": (r"\dagger", "worse than the best ($p<0.05$, corrected)"),
    "equivalent": (r"\approx", "equivalent to the best"),
    "unfinished": (r"\ast", "unfinished"),
}
_MAX_NAME_CHARACTERS = 26  # a longer name wraps, in the width that the other columns leave
_COLUMN_EMS = 7


def escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_ESCAPES))


def format_latex_table(
    title: str,
    cells: list[list[str]],
    columns: Sequence[str],
    rows: list[Row],
    is_numeric: Sequence[bool],
    score_columns: Sequence[str],
) -> str:
    """Format the header and the rows of `cells`, with each of `score_columns`' best in bold."""
    header, *body = (list(map(escape_latex, line)) for line in cells)
    used_marks = set()
    for index, column in enumerate(columns):
        if column not in score_columns:
            continue
        best = max((row.get(column, -1) for row in rows if "rank" in row), default=-1)
        for line, row in zip(body, rows, strict=True):
            if "rank" in row and row.get(column) == best:
                line[index] = rf"\textbf{{{line[index]}}}"
            if (
                "verdict" not in columns
                and (verdict := _get_verdict(row, column, columns)) in _MARKS
            ):
                line[index] += rf"\rlap{{$^{_MARKS[verdict][0]}$}}"
                used_marks.add(verdict)

    alignments = ["r" if flag else "l" for flag in is_numeric]
    if "name" in columns and any(len(row["name"]) > _MAX_NAME_CHARACTERS for row in rows):
        index = columns.index("name")
        other_ems = 2 + _COLUMN_EMS * min(len(columns) - 1, 4)
        alignments[index] = rf"p{{\dimexpr\linewidth-{other_ems}em}}"
        for line in body:
            name = line[index].replace(r"\_", r"\_\allowbreak{}").replace("=", r"=\allowbreak{}")
            line[index] = rf"\raggedright\hangindent=1em {name}"
    notes = [rf"$^{mark}$ {text}" for key, (mark, text) in _MARKS.items() if key in used_marks]
    if any(r"$\pm$" in cell for line in body for cell in line):
        notes.insert(0, r"Mean $\pm$ standard deviation over seeds")
    return "\n".join(
        [
            rf"\begin{{tabular}}{{{''.join(alignments)}}}% {title}",
            *(r"\toprule", _join_cells(header), r"\midrule", *map(_join_cells, body)),
            r"\bottomrule",
            *(rf"\multicolumn{{{len(header)}}}{{l}}{{\footnotesize {note}}} \\" for note in notes),
            r"\end{tabular}",
        ]
    )


def _get_verdict(row: Row, column: str, columns: Sequence[str]) -> str | None:
    """Return the verdict that rests on this cell's score."""
    if column not in row:
        return None
    if column == ("f1_cross_fit" if "f1_cross_fit" in columns else "f1"):
        return row.get("verdict", "unfinished")
    if column.endswith("_f1") and column != "answerable_f1":
        return row.get(f"{column.removesuffix('_f1')}_verdict", "unfinished")
    return None


def _join_cells(cells: list[str]) -> str:
    return " & ".join(cells) + (r" \tabularnewline" if r"\raggedright" in cells[-1] else r" \\")
