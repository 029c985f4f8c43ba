"""Test sets, outside predictions, claims, tuning and adaptive seeds."""

import json
import random
import shutil
import signal

import pandas
import pytest

import qa_dist
from benchmarks.simulated import simulate_run
from qa_dist.config.site import Site
from qa_dist.data import synthetic
from qa_dist.planning.grid import expand_grid
from qa_dist.planning.plan import make_plan
from qa_dist.planning.study import TUNING_SEED
from qa_dist.sweep.sweep_directory import SweepDirectory
from qa_dist.planning.tuning import BUDGET_SHARE, count_full_runs, plan_rungs, sample_trials
from tests.helpers import (
    assert_same_run,
    find_worker_processes,
    get_cli_error,
    invoke_cli,
    list_runs,
    read_csv_rows,
    run_cli,
    start_cli,
    train_model,
    wait_until,
    write_grid,
)

STUDY = """
variants: {a: {}, b: {model.cell: lstm}, poor: {model.modeling_layers: 0, train.lr: 0.5}}
tune: {trials: 6, space: {train.lr: {log: [1e-4, 1e-1]}, model.hidden_size: {log: [8, 64]}}}
seeds: {min: 2, max: 5}
claims: [{better: a, than: b}]
"""


def plan_study(directory, text, overrides=None):
    sweep, grid = SweepDirectory(directory / "sweep"), write_grid(directory, "demo", text)
    return make_plan(expand_grid(str(grid), {}, overrides or {}), Site(), sweep, print), sweep


def run_simulated_study(directory, order_seed):
    """Finish one random run at a time, and replay the study after each."""
    directory.mkdir()
    (plan, sweep), rng = plan_study(directory, STUDY), random.Random(order_seed)
    while True:
        current = plan.advance(sweep)
        sweep.write_manifest(current.manifest)
        if not (
            pending := [name for name in current.specs if not sweep.get_run(name).path.exists()]
        ):
            return current, sweep
        run = sweep.get_run(rng.choice(pending))
        run.create(spec := current.specs[run.name])
        if spec.config.train.lr > 0.03 and spec.config.model.modeling_layers:
            run.divergence_marker.touch()
        else:
            accuracy = (
                0.8 - abs(spec.config.train.lr - 0.003) - 0.02 * (spec.config.model.cell == "lstm")
            )
            simulate_run(run, spec, accuracy)


def test_a_study_makes_the_same_decisions_in_any_job_order(tmp_path, capsys):
    (plan, sweep), (other_plan, _) = (
        run_simulated_study(tmp_path / str(seed), seed) for seed in (1, 2)
    )
    assert plan.manifest == other_plan.manifest
    assert not plan.manifest.has_further_rounds

    invoke_cli(capsys, "report", sweep.path, "--figures", tmp_path / "figures")
    assert (tmp_path / "figures/tuning.pdf").read_bytes().startswith(b"%PDF")
    trials = pandas.read_csv(sweep / "tuning.csv")
    leaderboard = pandas.read_csv(sweep / "leaderboard.csv").set_index("name")
    assert trials.groupby("name").size().tolist() == [6, 6, 6]
    assert set(trials.status) == {"chosen", "stopped early", "diverged"}
    for _, trial in trials[trials.status == "chosen"].iterrows():
        assert leaderboard["train.lr"][trial["name"]] == trial.fillna(0.5)["train.lr"]
    assert leaderboard.verdict["poor"] == "worse"
    assert leaderboard.seeds["poor"] < 5
    assert TUNING_SEED not in set(pandas.read_csv(sweep / "runs.csv").seed)


@pytest.mark.parametrize("trial_count", [2, 3, 4, 9, 12, 27, 100])
def test_halving_costs_at_most_a_third_of_a_full_search(trial_count):
    rungs = plan_rungs(trial_count)
    assert count_full_runs(rungs) <= BUDGET_SHARE * trial_count
    assert rungs[0].trial_count == trial_count
    assert 0 < rungs[0].fraction <= rungs[-1].fraction <= 1


def test_a_run_continued_from_a_rung_equals_an_uninterrupted_one(tiny_config_path, tmp_path):
    schedule = "train.schedule=linear"
    train_model(tiny_config_path, tmp_path / "rung", schedule, "train.stop_at=0.3")
    continued = train_model(tiny_config_path, tmp_path / "next", schedule, predecessors=["rung"])
    assert continued.read_result().resumed_from_step == 5
    assert_same_run(continued, train_model(tiny_config_path, tmp_path / "whole", schedule))


def test_more_trials_add_to_the_earlier_ones_and_an_override_is_not_tuned(tmp_path):
    def list_trials(count, overrides=None):
        plan, _ = plan_study(tmp_path, STUDY.replace("trials: 6", f"trials: {count}"), overrides)
        return [trial.values for trial in plan.study.manifest.configurations[0].trials]

    assert list_trials(9)[:4] == list_trials(4)
    assert list(list_trials(4, {"train.lr": "0.1"})[0]) == ["model.hidden_size"]


def test_excluded_seeds_end_the_stages_and_options_keep_their_type(tmp_path):
    text = "seeds: {min: 2, max: 5}\nexclude: {train.seed: [4, 5]}\n"
    space = "model.options.real: {log: [0.01, 2]}, model.options.whole: {linear: [1, 9]}"
    assert plan_study(tmp_path, text)[0].manifest.configurations[0].seed_stages == [2, 3]
    [point] = expand_grid(
        str(write_grid(tmp_path, "demo", f"tune: {{space: {{{space}}}}}")), {}, {}
    ).points
    [trial] = sample_trials(point.search.space, 1)
    assert list(map(type, trial.values())) == [float, int]


def test_a_dry_run_gives_the_least_and_the_most(tmp_path, capsys):
    grid = write_grid(tmp_path, "demo", STUDY)
    output = invoke_cli(capsys, "sweep", "--grid", grid, "--out", tmp_path / "out", "--dry-run").out
    assert f"at least {3 * (6 + 2 + 2)} runs" in output
    assert f"at most {3 * (6 + 2 + 5)} runs" in output
    assert output.count("GPU-hours") == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seeds: {min: 1, max: 5}", "min: expected a whole number from 2"),
        ("seeds: {min: 5, max: 3}", "max: expected a whole number from 5"),
        ("tune: {space: {train.lr: {log: [0, 1]}}}", "a log range needs a positive low"),
        ("tune: {space: {train.lr: {uniform: [1, 2]}}}", "expected a list of values"),
        ("tune: {space: {train.seed: [1, 2]}}", "cannot be tuned"),
        ("tune: {space: {model.dropout: [0.1, 2]}}", "model.dropout='2'"),
        ("tune: {trails: 3}", "did you mean 'trials'"),
        ("variants: {a: {tune: {trials: 3}}}", "unknown key 'trials'"),
        ("claims: [{better: demo, than: other}]", "no configuration matches 'other'"),
        ("claims: [{better: demo}]", "'than' is missing"),
        ("margin: wide", "expected F1 points"),
        ("data.evals.dev: synthetic-dev", "already use that name"),
        ("predictions: {llm: {test: answers.json}}", "'dev' is missing"),
        ("predictions: {llm: answers.json}", "has 0 of the 600 ids"),
    ],
)
def test_an_invalid_study_is_refused_before_any_run(tmp_path, capsys, text, cause):
    (tmp_path / "answers.json").write_text('{"other": "x"}')
    grid = write_grid(tmp_path, "demo", text)
    assert cause in get_cli_error(capsys, "sweep", "--grid", grid, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_papers_grids_carry_their_claims(tmp_path):
    data = {f"data.{role}": f"synthetic-{role}" for role in ("train", "dev", "vectors")}
    for overrides, count in ({}, 9), ({"model.modeling_layers": "1"}, 4):
        plan = make_plan(
            expand_grid("papers", {}, data | overrides), Site(), SweepDirectory(tmp_path), print
        )
        assert len(plan.manifest.claims) == count


def write_test_set(directory, name, seed):
    """Returns the right answers."""
    data = synthetic.generate_questions(20, seed)
    (directory / f"{name}.json").write_text(json.dumps(data))
    entries = [entry for paragraph in data["data"][0]["paragraphs"] for entry in paragraph["qas"]]
    return {entry["id"]: entry["answers"][0]["text"] for entry in entries}


@pytest.mark.slow
def test_test_sets_and_predictions_join_a_finished_sweep_which_then_moves(
    tiny_config_path, tmp_path, capsys, monkeypatch
):
    project = shutil.copytree(tiny_config_path.parent, tmp_path / "project")
    answers = write_test_set(project, "dev", 1) | write_test_set(project, "news", 2)
    write_test_set(project, "held-out", 3)
    (project / "llm.json").write_text(json.dumps(answers))
    text, sweep = "seeds: [1, 2, 3]\ndata.test: held-out.json", project / "sweep"
    run_cli("sweep", "--grid", write_grid(project, "tiny.yaml", text), "--out", sweep)
    trained_files = {path: path.stat().st_mtime_ns for path in sweep.glob("runs/*/[cm]*/**/*.*")}

    text += "\ndata.evals.news: news.json\npredictions: {llm: {dev: llm.json, news: llm.json}}"
    text += "\nclaims: [{better: tiny, than: llm}]"
    output = run_cli(
        "sweep", "--grid", write_grid(project, "tiny.yaml", text), "--out", sweep
    ).stdout
    assert "3 only answer test sets" in output
    assert {path: path.stat().st_mtime_ns for path in trained_files} == trained_files
    llm, model = read_csv_rows(sweep / "leaderboard.csv")
    assert (llm["news_f1"], llm["seeds"], llm["verdict"], llm["test_f1"]) == (
        "100.0000",
        "0",
        "best",
        "",
    )
    assert (
        float(model["test_f1_ci_low"]) < float(model["test_f1"]) < float(model["test_f1_ci_high"])
    )
    assert read_csv_rows(sweep / "claims.csv")[0]["verdict"] == "refuted"
    assert "no seeds" in invoke_cli(capsys, "leaderboard", sweep, "--on", "news").out
    comparison = json.loads(
        invoke_cli(capsys, "compare", sweep, "tiny", "llm", "--on=news", "--json").out
    )
    assert comparison["difference"] == pytest.approx(float(model["news_f1"]) - 100, abs=1e-3)
    assert comparison["verdict"] == "worse"

    invoke_cli(capsys, "bundle", sweep, tmp_path / "bundle.zip")
    invoke_cli(capsys, "bundle", sweep, tmp_path / "full", "--data", "--weights")
    tables = {path.name: path.read_bytes() for path in sweep.glob("[cel]*.csv")}
    moved = sweep.rename(tmp_path / "moved")
    shutil.rmtree(project)
    monkeypatch.setenv("QA_DIST_DATA", str(tmp_path / "other-cache"))
    shutil.unpack_archive(tmp_path / "bundle.zip", tmp_path / "unpacked")
    for directory in (moved, bundle := tmp_path / "unpacked/bundle"):
        for name in tables:
            (directory / name).unlink()
        invoke_cli(capsys, "report", directory)
        assert {name: (directory / name).read_bytes() for name in tables} == tables
    assert "Where they disagree" in (moved / "report.html").read_text("utf-8")
    assert not [path for path in bundle.rglob("*.*") if b"Where does" in path.read_bytes()]
    table = qa_dist.read_answers(moved, on="news")
    assert table[table.name == "tiny"].f1.mean() == pytest.approx(float(model["news_f1"]), abs=1e-3)
    assert table.groupby("seed", dropna=False).size().tolist() == [80] * 4
    run = list_runs(tmp_path / "full")[0]
    assert qa_dist.load(run.path).answer(context="In Oslo.", question="Where?").probability > 0
    repeated = train_model(list_runs(moved)[0] / "config.yaml", tmp_path / "repeated")
    assert repeated.read_result().id == run.read_result().id
    preview = run_cli(
        "sweep", "--grid", "grid.yaml", "--out", "..", "--dry-run", cwd=tmp_path / "full/source"
    )
    assert "3 finished" in preview.stdout


@pytest.mark.slow
def test_a_study_runs_unattended_under_slurm_as_it_does_locally(
    cluster, tiny_config_path, tmp_path
):
    text = "variants: {a: {}, b: {model.cell: gru, train.lr: 0.3}}\nseeds: {min: 2, max: 3}"
    text += "\nmargin: 30\ntune: {trials: 2, space: {train.lr: [0.5, 1e30]}}"
    text += "\nclaims: [{better: a, than: b}]"
    arguments = "sweep", "--grid", write_grid(tmp_path, tiny_config_path, text), "--out"
    launcher = start_cli(*arguments, tmp_path / "slurm", "--cluster=slurm", "--site=sandbox")
    worker = wait_until(lambda: find_worker_processes(tmp_path / "slurm"))[0]
    launcher.kill()
    worker.send_signal(signal.SIGKILL)
    run_cli(*arguments, tmp_path / "local")

    def read_final_tables(sweep):
        if not (sweep / "report.html").exists() or "provisional" in (
            sweep / "report.html"
        ).read_text("utf-8"):
            return None
        rows = [
            row
            for name in ("leaderboard", "claims", "tuning")
            for row in read_csv_rows(sweep / f"{name}.csv")
        ]
        return [
            {key: row[key] for key in row.keys() - {"train_seconds", "device_hours"}}
            for row in rows
        ]

    expected = read_final_tables(tmp_path / "local")
    assert wait_until(lambda: read_final_tables(tmp_path / "slurm"), 300) == expected
    assert [row["status"] for row in expected if "trial" in row].count("diverged") == 1
