"""What a run keeps on disk, and `qa-dist clean`."""

import shutil

import pytest

import qa_dist
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.standalone import claim_output_directory
from qa_dist.sweep.sweep_directory import SweepDirectory
from qa_dist.training.worker import train_run
from tests.helpers import (
    ROOT,
    StopRequestStub,
    assert_same_run,
    build_spec,
    get_cli_error,
    invoke_cli,
    list_runs,
    read_csv_rows,
    read_files,
    run_process,
    train_model,
    write_grid,
)

LINEAR = "train.schedule=linear"


def test_only_a_run_that_can_be_continued_keeps_a_checkpoint(tiny_config_path, tmp_path):
    cases = {(): 1, (LINEAR,): 0, (LINEAR, "train.stop_at=0.5"): 1}
    for index, (settings, count) in enumerate(cases.items()):
        run = train_model(
            tiny_config_path, tmp_path / str(index), "train.checkpoint_minutes=0", *settings
        )
        assert len(run.list_checkpoints()) == count


def test_a_stop_in_the_final_evaluation_loses_no_step(tiny_config_path, tmp_path):
    settings = LINEAR, "train.max_steps=2"
    run = train_model(tiny_config_path, tmp_path / "a", *settings, stop_after=2)
    assert (run.get_saved_step(), run.is_finished) == (2, False)
    train_model(tiny_config_path, run.path, *settings)
    assert run.list_checkpoints() == []
    assert_same_run(run, train_model(tiny_config_path, tmp_path / "b", *settings))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["result.json", "predictions.json", "questions.npz"])
def test_a_damaged_result_is_rebuilt_without_a_checkpoint(project, run_sweep, name):
    write_grid(project, "tiny.yaml")
    settings = LINEAR, "train.epochs=1", "data.test=dev.json"
    run_sweep(*settings)
    [run] = list_runs(project / "sweep")
    expected = run.read_result(), (run / name).read_bytes()
    (run / name).write_bytes(b"\0\0")
    run_sweep(*settings)
    assert (run.read_result(), (run / name).read_bytes()) == expected  # the times too
    assert run.is_finished

    (run / name).write_bytes(b"\0\0")
    run.result_backup_file.write_bytes(b"\0\0")
    run_sweep(*settings)
    assert run.read_result().f1 == expected[0].f1


def test_adding_a_test_set_trains_nothing_although_no_checkpoint_is_left(project, run_sweep):
    write_grid(project, "tiny.yaml")
    run_sweep(LINEAR)
    run_sweep(LINEAR, "data.test=dev.json")
    results = {
        bool(result.test_f1): result
        for result in map(RunDirectory.read_result, list_runs(project / "sweep"))
    }
    assert results[True].test_f1 == results[False].f1
    assert results[True].train_seconds == results[False].train_seconds

    direct = train_model("tiny.yaml", project / "direct", LINEAR)
    expected = direct.read_result()
    direct.result_file.write_text("")
    claim_output_directory(direct, spec := build_spec("tiny.yaml", LINEAR, "data.test=dev.json"))
    train_run(direct, spec, StopRequestStub())
    result = direct.read_result()
    assert (result.id, result.test_f1) == (spec.identity.id, expected.f1)
    assert result.train_seconds == expected.train_seconds


@pytest.mark.slow
def test_a_pruned_trial_keeps_its_score_and_no_weights(project, run_sweep):
    write_grid(
        project, "tiny.yaml", "seeds: [1]\ntune: {trials: 9, space: {train.lr: {log: [0.1, 2]}}}"
    )
    while "0 to start" not in run_sweep(LINEAR):
        pass
    sweep = SweepDirectory(project / "sweep")
    [configuration] = sweep.read_manifest().configurations
    [winner] = [trial for trial in configuration.trials if trial.is_chosen]
    runs = list_runs(sweep.path)
    assert all(run.read_result() and not run.list_checkpoints() for run in runs)
    assert {run.name for run in runs if run.has_weights} == {configuration.runs[0][1]}
    results = [sweep.get_run(name).read_result() for _, name in winner.runs]
    assert len(results) > 1
    assert [result.resumed_from_step for result in results[1:]] == [
        result.steps for result in results[:-1]
    ]


def test_clean_leaves_what_an_unfinished_run_an_open_rung_or_damaged_weights_need(
    project, run_sweep, capsys
):
    write_grid(
        project, "tiny.yaml", "seeds: [1]\ntune: {trials: 4, space: {train.lr: {log: [0.1, 2]}}}"
    )
    run_sweep()
    stopped = train_model("tiny.yaml", project / "sweep/runs/stopped", stop_after=1)
    assert stopped.list_checkpoints()
    damaged = train_model("tiny.yaml", project / "sweep/runs/damaged", "train.max_steps=1")
    damaged.weights_file.write_bytes(damaged.weights_file.read_bytes()[:-1])
    files = read_files(project / "sweep/runs")
    assert "freed 0 bytes" in invoke_cli(capsys, "clean", "sweep").out
    assert read_files(project / "sweep/runs") == files


@pytest.mark.parametrize("version", ["1-deepspeed", "2"])
def test_clean_frees_a_released_sweep_and_keeps_its_results(
    project, run_sweep, capsys, version, monkeypatch
):
    run_process("tar", "-xf", ROOT / f"tests/stored/format-{version}.tar.gz")
    monkeypatch.syspath_prepend(project)
    run_sweep()
    [run] = list_runs(project / "sweep")
    rows = read_csv_rows(project / "sweep/leaderboard.csv")
    files = read_files(project / "sweep")
    output = invoke_cli(capsys, "clean", "sweep", "--dry-run").out
    assert "a longer run would start again from step 0" in output
    assert read_files(project / "sweep") == files

    assert invoke_cli(capsys, "clean", "sweep").out == output.replace("would free", "freed")
    assert not run.list_checkpoints()
    assert qa_dist.load(run.path).answer(context="Oslo", question="Where?").probability > 0
    run.result_file.write_text("")
    run_sweep()
    assert read_csv_rows(project / "sweep/leaderboard.csv") == rows


def test_a_finished_run_without_a_checkpoint_is_not_replaced_by_a_shorter_one(project, capsys):
    shutil.rmtree(train_model("tiny.yaml", project / "run").checkpoints_directory)
    arguments = "train", "--config", "tiny.yaml", "--out", "run", "train.epochs=1"
    assert "holds a different run" in get_cli_error(capsys, *arguments)
