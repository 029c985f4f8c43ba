"""The figures, one column of a paper wide, which also fits a phone. Intervals can be wider.

Line styles and markers repeat what colour says, so that they read in grey.
"""

import textwrap
from collections.abc import Iterator, Sequence
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from qa_dist.report.series import (
    CURVE_TITLES,
    Curves,
    Line,
    compute_tuning_progress,
    format_duration,
)
from qa_dist.results.ranking import Entry
from qa_dist.results.tables import Row

COLUMN_INCHES = 3.25
PAGE_INCHES = 8
MAX_INTERVALS = 20
_EMPHASES = (  # of the first configurations; the others are grey
    {"color": "#0b3d91", "linestyle": "-", "marker": "o"},
    {"color": "#c75b00", "linestyle": "--", "marker": "s"},
    {"color": "#00795b", "linestyle": "-.", "marker": "^"},
    {"color": "#9b4f96", "linestyle": ":", "marker": "D"},
)
_FURTHER_EMPHASES = (  # where each line is a variant, and there are few
    {"color": "#b3261e", "linestyle": "-", "marker": "v"},
    {"color": "#007c91", "linestyle": "--", "marker": "P"},
    {"color": "#6b5b00", "linestyle": "-.", "marker": "X"},
    {"color": "#202124", "linestyle": ":", "marker": "*"},
)
_BACKGROUND = {"color": "#b0b4b8", "linestyle": "-", "marker": ".", "linewidth": 0.6}
_LABEL_CHARACTERS = 44
_LABEL_LINES = 2
_INTERVAL_LABEL_CHARACTERS_PER_INCH = 7  # of the figure, of which labels take at most half
_INTERVAL_LABEL_LINES = 6
_MIN_LOGARITHMIC_RATIO = 8
_LINE_INCHES = 0.135


def draw_intervals(entries: list[Entry], set_name: str, inches: float) -> Figure | None:
    ranked = [entry for entry in entries if entry.ranked_rows[set_name].rank]
    ranked = sorted(ranked, key=lambda entry: entry.ranked_rows[set_name].rank or 0)[:MAX_INTERVALS]
    if not ranked:
        return None
    labels = [f"{entry.ranked_rows[set_name].rank}. {entry.name}" for entry in ranked]
    axes = _create_interval_axes(labels, f"F1 on {set_name}", inches)
    for index, entry in enumerate(ranked):
        ranked_row = entry.ranked_rows[set_name]
        seeds = [evaluation.ranking_f1 for evaluation in ranked_row.evaluations]
        assert ranked_row.f1_interval
        _draw_interval(
            axes,
            index,
            ranked_row.f1,
            ranked_row.f1_interval,
            entry.configuration.is_fixed(set_name),
        )
        axes.plot(seeds, [index] * len(seeds), "|", color="black", markersize=5, linewidth=0.5)
    return _get_figure(axes)


def draw_claims(rows: list[Row], margin: float, inches: float) -> Figure | None:
    if not (rows := [row for row in rows if "difference" in row][:MAX_INTERVALS]):
        return None
    labels = [f"{row['verdict']}: {row['better']} minus {row['than']}" for row in rows]
    axes = _create_interval_axes(labels, "Difference in F1", inches)
    axes.axvspan(-margin, margin, color="#e4e6e9", linewidth=0, zorder=0)
    axes.axvline(0, color="#80868b", linewidth=0.6, zorder=1)
    for index, row in enumerate(rows):
        _draw_interval(axes, index, row["difference"], (row["ci_low"], row["ci_high"]))
    return _get_figure(axes)


def draw_curves(entries: list[Entry], curves: list[Curves], key: str) -> Figure | None:
    lines = {index: curve.get_line(key) for index, curve in enumerate(curves)}
    if not (lines := {index: line for index, line in lines.items() if line[0]}):
        return None
    axes = _create_axes(entries, list(lines), "Epoch", CURVE_TITLES[key])
    for index, style in _iterate_styles(list(lines)):
        epochs, means, lows, highs = lines[index]
        if style is not _BACKGROUND:
            axes.fill_between(epochs, lows, highs, color=style["color"], alpha=0.12, linewidth=0)
        marker_stride = 1 + len(epochs) // (8 if style is not _BACKGROUND else 1)
        axes.plot(epochs, means, gid=_get_series_id(index), markevery=marker_stride, **style)
    return _get_figure(axes)


def draw_axis(lines: dict[str, Line], axis: str, set_name: str) -> Figure:
    styles = dict(zip(lines, _EMPHASES + _FURTHER_EMPHASES, strict=False))
    legend = {_wrap_label(label): style for label, style in styles.items() if label}
    x_label = "Training questions" if axis == "data.max_questions" else axis
    axes = _create_legend_axes(legend, len(lines) - len(styles), x_label, f"F1 on {set_name}")
    for label, (positions, means, lows, highs) in reversed(lines.items()):
        style = styles.get(label, _BACKGROUND)
        axes.fill_between(positions, lows, highs, color=style["color"], alpha=0.12, linewidth=0)
        axes.plot(positions, means, **style)
    values = sorted({value for positions, *_ in lines.values() for value in positions})
    if 0 < values[0] * _MIN_LOGARITHMIC_RATIO <= values[-1]:
        axes.set_xscale("log")
        axes.minorticks_off()
    ticks = _thin_ticks(values, axes.xaxis.get_transform().transform(values).tolist())
    axes.set_xticks(ticks, [f"{value:,g}" for value in ticks])
    return _get_figure(axes)


def _thin_ticks(values: list[float], positions: Sequence[float]) -> list[float]:
    """Return the values that are far enough apart for their labels."""
    kept = [0]
    for index, position in enumerate(positions):
        if position - positions[kept[-1]] > (positions[-1] - positions[0]) / 7:
            kept.append(index)
    return [values[index] for index in kept]


def draw_cost(entries: list[Entry]) -> Figure | None:
    if not (indices := [index for index, entry in enumerate(entries) if entry.results]):
        return None
    seconds = {
        i: 3600 * fmean(result.device_hours for result in entries[i].results) for i in indices
    }
    axes = _create_axes(entries, indices, "Device time of one run", "F1 on dev", has_lines=False)
    for index, style in _iterate_styles(indices):
        point_style = {**style, "linestyle": "none", "markersize": 5, "clip_on": False}
        axes.plot(seconds[index], entries[index].dev.f1, gid=_get_series_id(index), **point_style)
    axes.set_xlim(0, 1.08 * max(seconds.values()) or 1)
    axes.locator_params(axis="x", nbins=4)
    axes.xaxis.set_major_formatter(lambda value, _: format_duration(value))
    return _get_figure(axes)


def draw_tuning(entries: list[Entry]) -> Figure | None:
    progress = {index: compute_tuning_progress(entry) for index, entry in enumerate(entries)}
    if not (indices := [index for index in progress if progress[index]]):
        return None
    axes = _create_axes(entries, indices, "Tuning budget, in full runs", "Best F1 on dev so far")
    for index, style in _iterate_styles(indices):
        budgets, scores = zip(*progress[index], strict=True)
        axes.plot(budgets, scores, gid=_get_series_id(index), drawstyle="steps-post", **style)
    axes.set_xlim(left=0)
    return _get_figure(axes)


def _create_interval_axes(labels: list[str], x_label: str, inches: float) -> Axes:
    """Create axes with a row for each label, and the labels in a column of their own."""
    width = int(inches * _INTERVAL_LABEL_CHARACTERS_PER_INCH)
    options: dict = {"max_lines": _INTERVAL_LABEL_LINES, "placeholder": "…"}
    labels = [textwrap.fill(label, width, **options) for label in labels]
    row_inches = 0.07 + _LINE_INCHES * max(label.count("\n") + 1 for label in labels)
    axes = Figure((inches, 0.55 + row_inches * len(labels))).subplots()
    axes.set_yticks(range(len(labels)), labels)
    axes.set(xlabel=x_label, ylim=(len(labels) - 0.5, -0.5))
    axes.locator_params(axis="x", nbins=int(1.3 * inches))
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    return axes


def _draw_interval(
    axes: Axes, index: int, value: float, interval: tuple[float, float], is_hollow: bool = False
) -> None:
    colour = _EMPHASES[0]["color"]
    axes.plot(interval, [index, index], color=colour, linewidth=1.5)
    axes.plot(value, index, "o", color=colour, markerfacecolor="white" if is_hollow else colour)


def _create_axes(
    entries: list[Entry], indices: list[int], x_label: str, y_label: str, has_lines: bool = True
) -> Axes:
    styles = {
        _wrap_label(_number_entry(entries[i])): _get_style(i) for i in indices if i < len(_EMPHASES)
    }
    return _create_legend_axes(styles, len(indices) - len(styles), x_label, y_label, has_lines)


def _create_legend_axes(
    styles: dict[str, dict], other_count: int, x_label: str, y_label: str, has_lines: bool = True
) -> Axes:
    if other_count:
        styles[f"{other_count} more"] = _BACKGROUND
    legend_inches = sum(0.04 + _LINE_INCHES * (label.count("\n") + 1) for label in styles)
    figure = Figure((COLUMN_INCHES, 2.3 + legend_inches))
    line_style = {} if has_lines else {"linestyle": "none", "markersize": 5}
    handles = [Line2D([], [], **{**style, **line_style}) for style in styles.values()]
    if handles:
        figure.legend(handles, styles, loc="outside lower left", frameon=False, labelspacing=0.3)
    return figure.subplots(subplot_kw={"xlabel": x_label, "ylabel": y_label})


def _iterate_styles(indices: list[int]) -> Iterator[tuple[int, dict]]:
    """Yield each index and its style in the order of drawing, so that the best is on top."""
    return ((index, _get_style(index)) for index in reversed(indices))


def _get_style(index: int) -> dict:
    return _EMPHASES[index] if index < len(_EMPHASES) else _BACKGROUND


def _get_series_id(index: int) -> str:
    return f"series-{index}"


def _get_figure(axes: Axes) -> Figure:
    assert isinstance(axes.figure, Figure)
    return axes.figure


def _number_entry(entry: Entry) -> str:
    return f"{entry.dev.rank or '–'}. {entry.name}"


def _wrap_label(label: str) -> str:
    return textwrap.fill(label, _LABEL_CHARACTERS, max_lines=_LABEL_LINES, placeholder="…")
