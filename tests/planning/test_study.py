"""Test sets, outside predictions, claims, tuning and adaptive seeds."""

import json
import random
import shutil
import signal

import pandas
import pytest

import qa_dist
from fixtures.simulated import simulate_run
from qa_dist.config.site import Site
from qa_dist.control.reconcile import submit_next_round
from qa_dist.data.formats import synthetic
from qa_dist.planning.grid import expand_grid
from qa_dist.planning.plan import make_plan
from qa_dist.planning.study import TUNING_SEED
from qa_dist.planning.tuning import count_full_runs, plan_rungs, sample_trials
from qa_dist.sweep.sweep_directory import SweepDirectory
from tests.helpers import (
    assert_same_run,
    find_worker_processes,
    get_cli_error,
    invoke_cli,
    list_runs,
    read_csv_rows,
    read_files,
    run_cli,
    start_cli,
    train_model,
    use_cache_directory,
    wait_until,
    write_grid,
)

STUDY = """
variants: {a: {}, b: {model.cell: lstm}, poor: {model.modeling_layers: 0, train.lr: 0.5}}
tune: {trials: 6, space: {train.lr: {log: [1e-4, 1e-1]}, model.hidden_size: {log: [8, 64]}}}
seeds: {min: 2, max: 5}
claims: [{better: a, than: b}]
"""
CRASHING_PLUGIN = """
from qa_dist.model.attention import Dot

class Fragile(Dot):
    def __init__(self, config):
        super().__init__(config)
        if config.options["size"] > 1:
            raise ValueError("too large")
"""
MANY_TRIALS = "tune: {trials: 500, space: {train.lr: {log: [1e-4, 1e-1]}}}"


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


@pytest.mark.slow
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
    reached_fractions = [0] * trial_count
    for rung in rungs:  # the same trials lead in every rung, and continue from their checkpoints
        reached_fractions[: rung.trial_count] = [rung.fraction] * rung.trial_count
    assert round(sum(reached_fractions), 9) <= trial_count / 3
    assert sum(reached_fractions) == pytest.approx(count_full_runs(rungs))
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
        ("seeds: {min: 1, max: 5}", "seeds: min: should be greater than or equal to 2"),
        ("seeds: {min: 5, max: 3}", "max=3 should be at least min=5"),
        ("tune: {space: {train.lr: {log: [0, 1]}}}", "a log range needs a positive low"),
        ("tune: {space: {train.lr: {uniform: [1, 2]}}}", "expected a list of values"),
        ("tune: {space: {train.seed: [1, 2]}}", "cannot be tuned"),
        ("tune: {space: {model.dropout: [0.1, 2]}}", "model.dropout='2'"),
        ("tune: {trails: 3}", "did you mean 'trials'"),
        ("variants: {a: {tune: {trials: 3}}}", "unknown key 'trials'"),
        ("claims: [{better: demo, than: other}]", "no configuration matches 'other'"),
        ("claims: [{better: demo}]", "claims: than: is missing"),
        (
            f"axes: {{train.epochs: {list(range(1, 31))}}}\n{MANY_TRIALS}",
            "over 10,000 runs and trials",
        ),
        ("margin: wide", "margin: should be a valid number"),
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


@pytest.fixture
def finished_study(project, run_sweep):
    """Return a sweep that got a test set, outside predictions and a claim after it had finished."""
    answers = write_test_set(project, "dev", 1) | write_test_set(project, "news", 2)
    write_test_set(project, "held-out", 3)
    (project / "llm.json").write_text(json.dumps(answers))
    text = "seeds: [1, 2, 3]\ndata.test: held-out.json\ntrain: {epochs: 1, trackers: []}"
    write_grid(project, "tiny.yaml", text)
    run_sweep()
    sweep = project / "sweep"
    trained_files = {path: path.stat().st_mtime_ns for path in sweep.glob("runs/*/[cm]*/**/*.*")}
    text += "\ndata.evals.news: news.json\npredictions: {llm: {dev: llm.json, news: llm.json}}"
    write_grid(project, "tiny.yaml", f"{text}\nclaims: [{{better: tiny, than: llm}}]")
    assert "3 only answer test sets" in run_sweep()
    assert {path: path.stat().st_mtime_ns for path in trained_files} == trained_files
    return sweep


@pytest.fixture
def move_sweep(finished_study, tmp_path, monkeypatch):
    """Return a function that moves the study, and leaves neither its inputs nor its cache."""

    def move():
        monkeypatch.chdir(tmp_path)
        use_cache_directory(monkeypatch, tmp_path / "other-cache")
        moved = finished_study.rename(tmp_path / "moved")
        shutil.rmtree(finished_study.parent)
        return moved

    return move


def test_test_sets_and_predictions_join_a_finished_sweep(finished_study, capsys):
    llm, model = read_csv_rows(finished_study / "leaderboard.csv")
    assert [llm[key] for key in ("news_f1", "seeds", "verdict", "test_f1")] == [
        "100.0000",
        "0",
        "best",
        "",
    ]
    assert (
        float(model["test_f1_ci_low"]) < float(model["test_f1"]) < float(model["test_f1_ci_high"])
    )
    assert read_csv_rows(finished_study / "claims.csv")[0]["verdict"] == "refuted"
    assert "no seeds" in invoke_cli(capsys, "leaderboard", finished_study, "--on", "news").out
    output = invoke_cli(capsys, "compare", finished_study, "tiny", "llm", "--on=news", "--json").out
    assert json.loads(output)["difference"] == pytest.approx(
        float(model["news_f1"]) - 100, abs=1e-3
    )
    assert json.loads(output)["verdict"] == "worse"


@pytest.mark.slow
def test_a_moved_sweep_gives_its_answers_report_and_runs(move_sweep, tmp_path, capsys):
    moved = move_sweep()
    invoke_cli(capsys, "report", moved)
    assert "Where they disagree" in (moved / "report.html").read_text("utf-8")
    table = qa_dist.read_answers(moved, on="news")
    expected_f1 = float(read_csv_rows(moved / "leaderboard.csv")[1]["news_f1"])
    assert table[table.name == "tiny"].f1.mean() == pytest.approx(expected_f1, abs=1e-3)
    assert table.groupby("seed", dropna=False).size().tolist() == [80] * 4
    run = list_runs(moved)[0]
    repeated = train_model(run / "config.yaml", tmp_path / "repeated")
    assert repeated.read_result().id == run.read_result().id


@pytest.mark.slow
def test_bundles_give_the_same_tables_and_their_models_answer(move_sweep, tmp_path, capsys):
    moved = move_sweep()
    invoke_cli(capsys, "bundle", moved, "bundle.zip")
    invoke_cli(capsys, "bundle", moved, "full", "--data", "--weights")
    shutil.unpack_archive("bundle.zip", "unpacked")
    tables = {path.name: path.read_bytes() for path in moved.glob("[cel]*.csv")}
    bundle = tmp_path / "unpacked/bundle"
    for name in tables:
        (bundle / name).unlink()
    invoke_cli(capsys, "report", bundle)
    assert {name: (bundle / name).read_bytes() for name in tables} == tables
    assert not any(b"Where does" in content for content in read_files(bundle).values())
    reader = qa_dist.load(list_runs(tmp_path / "full")[0].path)
    assert reader.answer(context="In Oslo.", question="Where?").probability > 0


def test_a_test_set_is_refused_for_a_bundle_without_weights(finished_study, capsys):
    invoke_cli(capsys, "bundle", finished_study, "bundle")
    write_test_set(finished_study.parent, "more", 4)
    command = "sweep", "--grid", "grid.yaml", "--out", "bundle", "data.evals.more=more.json"
    assert "has no weights" in get_cli_error(capsys, *command)
    assert "3 done" in invoke_cli(capsys, "status", "bundle").out


@pytest.mark.slow
def test_a_trial_that_always_crashes_loses_with_its_error(project):
    (project / "fragile.py").write_text(CRASHING_PLUGIN)
    text = "model.attention: fragile:Fragile\ncluster.retries: 1\ntrain.epochs: 1"
    write_grid(project, "tiny.yaml", f"{text}\ntune: {{space: {{model.options.size: [1, 2]}}}}")
    run_cli("sweep", "--grid", "grid.yaml", "--out", "sweep")
    trials = {row["model.options.size"]: row for row in read_csv_rows(project / "sweep/tuning.csv")}
    assert (trials["1"]["status"], trials["2"]["status"]) == ("chosen", "failed")
    assert trials["2"]["error"] == "ValueError: too large"
    assert read_csv_rows(project / "sweep/leaderboard.csv")[0]["seeds"] == "1"


@pytest.mark.slow
def test_the_launcher_submits_a_round_that_a_job_may_not(cluster, project, install_script):
    refusal = '[ -n "$ON_NODE" ] && echo "sbatch: error: Access/permission denied" >&2 && exit 1'
    install_script("sbatch", f'{refusal}\nexec {shutil.which("sbatch")} "$@"')
    write_grid(project, "tiny.yaml", "train.max_steps: 3\ntune: {space: {train.lr: [0.1, 0.5]}}")
    options = "--cluster=slurm", "--site=sandbox", "cluster.setup=export ON_NODE=1"
    run_cli("sweep", "--grid", "grid.yaml", "--out", "sweep", *options)
    assert read_csv_rows(project / "sweep/leaderboard.csv")[0]["status"] == "done"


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


def test_a_study_that_is_cancelled_between_rounds_waits_for_a_launcher(project, run_sweep, capsys):
    write_grid(project, "tiny.yaml", "train.max_steps: 3\ntune: {space: {train.lr: [0.1, 0.5]}}")
    run_sweep()
    (project / "sweep/jobs").mkdir(exist_ok=True)
    invoke_cli(capsys, "cancel", "sweep")
    submit_next_round(SweepDirectory(project / "sweep"), False, None)
    assert len(list_runs(project / "sweep")) == 2
    run_sweep()
    assert len(list_runs(project / "sweep")) == 3
