"""The tables and the report, on a sweep with simulated answers."""

import json
import sys

import pandas
import pytest
import yaml

from fixtures.simulated import simulate_sweep
from qa_dist.config.site import Site
from qa_dist.data.formats import synthetic
from tests.helpers import get_cli_error, invoke_cli, run_process, write_grid

NAME_TO_ESCAPE = "=cmd() <script>alert(1)</script> a_b & $é$"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    directory = tmp_path_factory.mktemp("leaderboard")
    dev = synthetic.generate_questions(150, seed=2, unanswerable=True)
    (directory / "dev.json").write_text(json.dumps(dev))
    grid = {
        "base": "demo",
        "data.dev": "dev.json",
        "seeds": [1, 2, 3],
        "variants": {NAME_TO_ESCAPE: {"model.cell": "lstm"}, "plain": {}},
        "axes": {"model.modeling_layers": [0, 1, 2]},
    }
    (directory / "grid.yaml").write_text(yaml.safe_dump(grid))

    def get_accuracy(config):
        layers, is_plain = config.model.modeling_layers, config.model.cell == "gru"
        if is_plain and layers == 2 and config.train.seed == 3:
            return None
        if is_plain and layers == 0:
            return 0
        return [0.6, 0.8, 0.8][layers]

    simulate_sweep(directory / "grid.yaml", directory / "out", get_accuracy, Site())
    return directory / "out"


def test_leaderboard_separates_significant_differences_from_undecided_ones(sweep, capsys):
    output = invoke_cli(capsys, "leaderboard", sweep).out
    leaderboard = pandas.read_csv(sweep / "leaderboard.csv")
    assert leaderboard["rank"].tolist()[:5] == [1, 2, 3, 4, 5]
    assert leaderboard.verdict.tolist()[:5] == ["best", "undecided", "undecided", "worse", "worse"]
    assert leaderboard["model.modeling_layers"].tolist()[3:] == [0, 0, 2]
    ranked, unfinished = leaderboard[:5], leaderboard.iloc[5]
    assert ((ranked.f1_ci_low < ranked.f1) & (ranked.f1 < ranked.f1_ci_high)).all()
    assert ranked.f1_diff_from_best.tolist() == pytest.approx(
        (ranked.f1 - leaderboard.f1[0]).tolist(), abs=1e-3
    )
    assert (unfinished.seeds, unfinished.status) == (2, "new")
    assert pandas.isna(unfinished["rank"])
    assert leaderboard.beats_abstaining.tolist() == [True] * 4 + [False, True]
    assert "no better than abstaining" in output

    runs = pandas.read_csv(sweep / "runs.csv").groupby("name").f1
    assert leaderboard.f1.tolist() == pytest.approx(
        runs.mean()[leaderboard.name].tolist(), abs=1e-3
    )
    assert leaderboard.f1_std.tolist() == pytest.approx(
        runs.std()[leaderboard.name].tolist(), abs=1e-3
    )


def test_effects_give_the_variance_share_of_each_axis(sweep, capsys):
    invoke_cli(capsys, "leaderboard", sweep)
    effects, runs = (pandas.read_csv(sweep / name) for name in ("effects.csv", "runs.csv"))
    runs = runs[runs.name != "plain modeling_layers=2"]
    means = runs.groupby("model.modeling_layers").f1.transform("mean")
    layers = effects[effects.axis == "model.modeling_layers"]
    assert layers.share_of_variation.iloc[0] == pytest.approx(means.var() / runs.f1.var(), abs=1e-3)
    assert sorted(layers.f1) == pytest.approx(sorted(means.unique()), abs=1e-3)
    assert not layers.balanced.any()


def test_compare_tests_one_pair(sweep, capsys):
    def run_compare(a, b):
        return invoke_cli(capsys, "compare", sweep, a, b).out

    assert run_compare("plain modeling_layers=0", "plain*=1").count("B is better") == 2
    assert "leaderboard: p = 1, undecided" in run_compare("=cmd*=1", "plain*=1")
    assert "matches both" in get_cli_error(capsys, "compare", sweep, "plain", "cmd")
    assert "not both finished" in get_cli_error(capsys, "compare", sweep, "plain*=2", "plain*=1")


def test_names_are_escaped_in_csv_latex_and_markdown(sweep, capsys):
    latex = invoke_cli(capsys, "leaderboard", sweep, "--format", "latex").out
    assert r"cmd() \textless{}script\textgreater{}alert(1)" in latex
    assert r"a\_b \& \$é\$" in latex.replace(r"\allowbreak{}", "")
    assert (
        r"\<script\>alert(1)\</script\> a\_b \&"
        in invoke_cli(capsys, "leaderboard", sweep, "--format", "markdown").out
    )
    for table in ("leaderboard.csv", "runs.csv"):
        assert f"'{NAME_TO_ESCAPE} modeling_layers=0" in set(pandas.read_csv(sweep / table).name)


@pytest.mark.slow
def test_commands_without_a_model_do_not_import_torch(sweep):
    predictions = next(sweep.glob("runs/*/predictions.json"))
    for arguments in (
        ["--help"],
        ["status", sweep],
        ["leaderboard", sweep],
        ["evaluate", sweep.parent / "dev.json", predictions],
        ["sweep", "--grid", "demo", "--dry-run"],
    ):
        imports = run_process(
            sys.executable, "-X", "importtime", "-m", "qa_dist", *arguments
        ).stderr
        assert " qa_dist.cli\n" in imports
        assert " torch\n" not in imports


def test_report_shows_published_scores_and_differing_settings(tiny_config_path, tmp_path, capsys):
    files = {
        f"data.{path.stem}": str(path)
        for path in tiny_config_path.parent.iterdir()
        if path != tiny_config_path
    }
    (tmp_path / "grid.yaml").write_text(
        yaml.safe_dump({"include": "papers", "seeds": 1, "train.epochs": 1} | files)
    )
    simulate_sweep(tmp_path / "grid.yaml", tmp_path, lambda _: 0.5, Site())
    invoke_cli(capsys, "report", tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    for text in (
        "60.93 / 64.40",
        "27.54 / 38.00",
        "train.epochs=1 (paper: 30)",
        "(paper: glove-6b-100d)",
    ):
        assert text in page


def test_only_the_papers_grids_show_published_scores(tiny_config_path, tmp_path, capsys):
    grid = write_grid(tmp_path, tiny_config_path, "model: {modeling_layers: 2, max_span: 15}")
    simulate_sweep(grid, tmp_path / "sweep", lambda _: 0.5, Site())
    invoke_cli(capsys, "report", tmp_path / "sweep")
    assert "Paper" not in (tmp_path / "sweep/report.html").read_text(encoding="utf-8")


def test_the_latex_table_uses_booktabs_and_the_chosen_columns(sweep, capsys):
    options = "--format", "latex", "--columns", "name,f1,model.modeling_layers"
    lines = invoke_cli(capsys, "leaderboard", sweep, *options).out.splitlines()
    assert lines[0].startswith(r"\begin{tabular}{p{\dimexpr\linewidth-16em}rr}")
    assert lines[2:4] == [r"configuration & F1 & model.modeling\_layers \\", r"\midrule"]
    assert [index for index, line in enumerate(lines) if r"\textbf" in line] == [4]
    assert "did you mean 'f1'" in get_cli_error(capsys, "leaderboard", sweep, "--columns", "f2")


@pytest.mark.slow
def test_figures_are_written_at_column_width(sweep, tmp_path, capsys):
    invoke_cli(capsys, "report", sweep, "--figures", tmp_path)
    figures = sorted(tmp_path.glob("*.svg"))
    assert {"cost", "curves-dev-f1", "scores-dev"} <= {figure.stem for figure in figures}
    for figure in figures:
        assert 'width="234pt"' in figure.read_text("utf-8")
        assert b"/MediaBox [ 0 0 234 " in figure.with_suffix(".pdf").read_bytes()
