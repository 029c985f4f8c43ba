"""Draw all the figures of a sweep, and render them for the page or as files."""

import io
import itertools
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.text import Text

from qa_dist.report import charts
from qa_dist.report.fonts import choose_fonts
from qa_dist.report.series import CURVE_TITLES, Curves, compute_axis_lines
from qa_dist.results.leaderboard import Leaderboard
from qa_dist.results.ranking import Entry
from qa_dist.storage import check_output_file, write_atomically

_STYLE = {
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
    "text.parse_math": False,  # a `$` in a name is text
    "font.size": 8,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e8eaed",
    "figure.constrained_layout.use": True,
}
_CREATOR = "qa-dist report"  # it marks the files that this command may replace
_NO_SVG_METADATA = dict.fromkeys(("Date", "Creator", "Type", "Format"))
_FILE_METADATA = {
    "svg": _NO_SVG_METADATA | {"Creator": _CREATOR},
    "pdf": {"CreationDate": None, "Creator": _CREATOR},
}


@contextmanager
def use_figure_style() -> Iterator[None]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # `write_figures` names what is missing
        yield


def draw_figures(
    leaderboard: Leaderboard, entries: list[Entry], curves: list[Curves]
) -> dict[str, Figure]:
    """Draw the figures that have data for the entries of one dev set, and return them by name."""
    figures = {
        **draw_interval_figures(leaderboard, entries, charts.COLUMN_INCHES),
        **{
            f"axis-{re.sub(r'[^a-zA-Z0-9]', '-', axis)}-{name}": charts.draw_axis(lines, axis, name)
            for name in leaderboard.rankings
            for axis, lines in compute_axis_lines(entries, name).items()
        },
        "tuning": charts.draw_tuning(entries),
        "cost": charts.draw_cost(entries),
        **{f"curves-{key}": charts.draw_curves(entries, curves, key) for key in CURVE_TITLES},
    }
    return {name: figure for name, figure in figures.items() if figure}


def draw_interval_figures(
    leaderboard: Leaderboard, entries: list[Entry], inches: float
) -> dict[str, Figure]:
    names = {entry.name for entry in entries}
    claims = [row for row in leaderboard.claims_table.rows if row["better"] in names]
    figures = {
        f"scores-{name}": charts.draw_intervals(entries, name, inches)
        for name in leaderboard.rankings
    }
    figures["claims"] = charts.draw_claims(claims, leaderboard.manifest.margin, inches)
    return {name: figure for name, figure in figures.items() if figure}


def write_figures(figure_sets: list[dict[str, Figure]], directory: Path) -> list[Path]:
    """Write each figure as PDF and SVG. With several dev sets, a name has the set's number."""
    files = {}
    for number, figures in enumerate(figure_sets, 1):
        prefix = f"{number}-" if len(figure_sets) > 1 else ""
        for (name, figure), suffix in itertools.product(figures.items(), _FILE_METADATA):
            files[directory / f"{prefix}{name.replace('_', '-')}.{suffix}"] = figure
    texts = [text for figure in set(files.values()) for text in figure.findobj(Text)]
    fonts = choose_fonts("".join(text.get_text() for text in texts))
    if fonts.missing_characters:
        print(f"warning: {fonts.describe_missing_font()}", file=sys.stderr)
    for text in texts:
        text.set_fontfamily([*fonts.families, "sans-serif"])
    with use_figure_style():
        for path in files:
            check_output_file(path, lambda content: _CREATOR.encode() in content)
        for path, figure in files.items():
            with write_atomically(path) as staging:
                suffix = path.suffix[1:]
                figure.savefig(staging, format=suffix, metadata=_FILE_METADATA[suffix])
    return list(files)


def render_inline_svg(figure: Figure) -> Markup:
    """Return SVG markup whose series have `data-series`, since ids would repeat in a page."""
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg", metadata=_NO_SVG_METADATA)
    svg = re.sub(r'<g id="series-(\d+)"', r'<g data-series="\1"', buffer.getvalue())
    svg = re.sub(r'<g id="[\w.]+_\d+"', "<g", svg[svg.index("<svg") :])
    return Markup(re.sub(r"\s*\n\s*", " ", svg))
