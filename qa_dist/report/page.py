"""Assemble the page from the leaderboard and the run directories."""

from collections import defaultdict
from datetime import datetime
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
from matplotlib.figure import Figure

from qa_dist.report import charts, series, settings
from qa_dist.report.figures import (
    draw_figures,
    draw_interval_figures,
    render_inline_svg,
    use_figure_style,
)
from qa_dist.report.questions import QuestionScores
from qa_dist.results import formats, sentences
from qa_dist.results.effects import get_level_sort_key
from qa_dist.results.leaderboard import Leaderboard, refresh_leaderboard
from qa_dist.results.ranking import Entry
from qa_dist.results.tables import Row
from qa_dist.storage import write_text
from qa_dist.sweep.inputs import open_scored_corpus
from qa_dist.sweep.publication import remove_directories
from qa_dist.sweep.sweep_directory import SweepDirectory


def write_report(sweep: SweepDirectory) -> list[dict[str, Figure]]:
    """Refresh the tables, write report.html, and return each dev set's figures by name."""
    with sweep.hold_lock("report"), use_figure_style():
        leaderboard = refresh_leaderboard(sweep)
        environment = jinja2.Environment(
            loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
            autoescape=True,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
        environment.globals.update(
            formats=formats, sentences=sentences, charts=charts, series=series
        )
        sections = [_build_section(leaderboard, group) for group in leaderboard.group_by_dev_set()]
        page = environment.get_template("page.html").render(
            leaderboard=leaderboard,
            margin=leaderboard.manifest.margin,
            timestamp=datetime.now().strftime("%Y-%m-%d %H:%M"),
            sections=sections,
        )
        write_text(sweep / "report.html", page)
    return [section["drawings"] for section in sections]


def _build_section(leaderboard: Leaderboard, entries: list[Entry]) -> dict[str, Any]:
    configuration = entries[0].configuration
    names = {entry.name for entry in entries}
    effects = [
        row for row in leaderboard.effects_table.rows if row["dataset"] == configuration.dataset
    ]
    curves = list(map(series.Curves, entries))
    figures = draw_figures(leaderboard, entries, curves)
    wide_figures = draw_interval_figures(leaderboard, entries, charts.PAGE_INCHES)
    section: dict[str, Any] = {
        "dataset": configuration.dataset,
        "scoring": configuration.scoring,
        "entries": entries,
        "rows": [row for row in leaderboard.table.rows if row["name"] in names],
        "claims": [row for row in leaderboard.claims_table.rows if row["better"] in names],
        "trials": [
            remove_directories(row) for row in leaderboard.tuning_table.rows if row["name"] in names
        ],
        "test_sets": {
            name: rows
            for name in leaderboard.test_set_names
            if (rows := [row for row in leaderboard.build_table(name).rows if row["name"] in names])
        },
        "published": [entry.configuration.published for entry in entries],
        "drawings": figures,
        "figures": {name: render_inline_svg(figure) for name, figure in figures.items()},
        "wide_figures": {name: render_inline_svg(figure) for name, figure in wide_figures.items()},
        "settings": settings.list_varying_settings(entries),
        "common_settings": settings.list_common_settings(entries),
        "curves": [curve.list_rows() for curve in curves],
        "effects": effects,
        "heat_maps": _build_heat_maps([entry for entry in entries if entry.dev.rank], effects),
        "scored": (scored := [entry for entry in entries if entry.dev.evaluations]),
    }
    if scored and (corpus := open_scored_corpus(leaderboard.sweep, configuration, "dev")):
        scores = QuestionScores(scored, corpus)
        section |= {
            "breakdowns": scores.compute_breakdowns(),
            "labels": settings.shorten_names(scored),
            "browser": scores.find_disagreements(),
        }
    return section


def _build_heat_maps(entries: list[Entry], effects: list[Row]) -> list[dict[str, Any]]:
    """Return each grid's mean F1 over the two axes that explain the most variation."""
    shares: dict[str, dict[str, float]] = defaultdict(dict)
    for effect in effects:
        shares[effect["grid"]][effect["axis"]] = effect["share_of_variation"] or 0
    heat_maps = []
    for grid, share_by_axis in shares.items():
        axes = sorted(share_by_axis, key=lambda axis: -share_by_axis[axis])
        if len(axes) < 2:
            continue
        scores = defaultdict(list)
        for entry in entries:
            levels = entry.configuration.levels
            if entry.configuration.grid == grid and levels.keys() >= set(axes[:2]):
                scores[levels[axes[0]], levels[axes[1]]].append(entry.dev.f1)
        heat_maps.append(
            {
                "axes": axes,
                "levels": [
                    sorted(set(axis_levels), key=get_level_sort_key)
                    for axis_levels in zip(*scores, strict=True)
                ],
                "f1": {cell: fmean(values) for cell, values in scores.items()},
            }
        )
    return heat_maps
