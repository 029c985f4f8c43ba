"""The figures and the table that go into a paper."""

import re

import pytest
import yaml
from matplotlib import font_manager

from fixtures.simulated import simulate_sweep
from qa_dist.config.site import Site
from qa_dist.report.figures import draw_figures, write_figures
from qa_dist.results.leaderboard import build_leaderboard
from qa_dist.sweep.sweep_directory import SweepDirectory
from tests.helpers import invoke_cli, read_csv_rows, require_programs, run_process

NAMES = "my_model & 50% of $é$ ~[x]^ {#1} <a|b> \\", "*plain"


def simulate_grid(directory, names):
    grid = {
        "base": "demo",
        "seeds": [1, 2],
        "variants": {names[0]: {"model.cell": "lstm"}, names[1]: {}},
        "axes": {"data.max_questions": [30, 300, None]},
    }
    (directory / "grid.yaml").write_text(yaml.safe_dump(grid))

    def get_accuracy(config):
        accuracy = {30: 0.2, 300: 0.5, None: 0.7}[config.data.max_questions]
        return accuracy + 0.2 * (config.model.cell == "lstm")

    simulate_sweep(directory / "grid.yaml", directory, get_accuracy, Site())
    return SweepDirectory(directory)


def draw_all_figures(sweep):
    leaderboard = build_leaderboard(sweep)
    return draw_figures(leaderboard, leaderboard.entries, curves=[])


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return simulate_grid(tmp_path_factory.mktemp("paper"), NAMES)


def test_the_learning_curve_has_a_line_and_a_band_for_each_variant(sweep):
    figure = draw_all_figures(sweep)["axis-data-max-questions-dev"]
    [axes] = figure.axes
    assert [text.get_text() for text in figure.legends[0].texts] == list(NAMES)
    assert (axes.get_xscale(), len(axes.collections)) == ("log", 2)
    for line, expected in zip(axes.lines, ([20, 50, 70], [40, 70, 90]), strict=True):
        assert list(line.get_xdata()) == [30, 300, 3000]  # the last is the whole set
        assert list(line.get_ydata()) == pytest.approx(expected, abs=7)


@pytest.mark.slow
@pytest.mark.parametrize("columns", [(), ("--columns", "f1,name")])
def test_the_latex_table_compiles_within_the_text_width(sweep, tmp_path, capsys, columns):
    require_programs("pdflatex")
    table = invoke_cli(capsys, "leaderboard", sweep.path, "--format", "latex", *columns).out
    verdicts = [row["verdict"] for row in read_csv_rows(sweep / "leaderboard.csv")]
    assert table.count(r"\rlap{$^\dagger$}") == verdicts.count("worse") > 0
    assert not re.search(r"seeds\)|p=|synthetic", re.sub(r"(?<!\\)%.*", "", table))
    (tmp_path / "table.tex").write_text(table)
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}"
        r"\begin{table}\centering\input{table}\caption{Scores}\end{table}\end{document}"
    )
    log = run_process(
        "pdflatex", "-interaction=nonstopmode", "paper", cwd=tmp_path, errors="replace"
    ).stdout
    assert "Overfull" not in log


@pytest.mark.slow
def test_figures_draw_any_script_or_name_the_missing_font(tmp_path, capsys, monkeypatch):
    figure = draw_all_figures(simulate_grid(tmp_path, ["模型", "plain"]))["scores-dev"]
    with monkeypatch.context() as patch:
        patch.setattr(font_manager, "findSystemFonts", list)
        write_figures([{"scores": figure}], tmp_path / "without")
    assert "no installed font has '型模' (CJK)" in capsys.readouterr().err

    require_programs("fc-list")
    if not run_process("fc-list", ":lang=zh").stdout:
        require_programs("a Chinese font")
    write_figures([{"scores": figure}], tmp_path / "with")
    assert not capsys.readouterr().err
    assert (
        len(set(re.findall(rb"/BaseFont /(\S+)", (tmp_path / "with/scores.pdf").read_bytes()))) == 2
    )
    assert b"LastResort" not in (tmp_path / "with/scores.pdf").read_bytes()
