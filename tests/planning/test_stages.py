"""Variants that start from another variant's runs."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from fixtures.tiny_encoders import write_tiny_encoder
from qa_dist.sweep.sweep_directory import SweepDirectory
from tests.helpers import (
    get_cli_error,
    invoke_cli,
    list_runs,
    read_csv_rows,
    run_cli,
    wait_until,
    write_grid,
)

CHAIN = """
seeds: [1, 2]
train: {max_steps: 2, ema: 0}
variants:
  third: {after: second, train.epochs: 0}
  second: {after: first, data.train: dev.json}
  sibling: {after: first}
  first: {}
claims: [{better: sibling, than: first}]
"""


def get_runs(sweep):
    return {run.name.rpartition("-")[0]: run for run in list_runs(sweep)}


def read_weights(run):
    return load_file(run.model_directory / "weights.safetensors")


def assert_chain_is_whole(sweep):
    runs = get_runs(sweep)
    assert len(list_runs(sweep)) == 8
    assert {row["status"] for row in read_csv_rows(sweep / "leaderboard.csv")} == {"done"}
    for seed in (1, 2):
        first, second, third = (runs[f"{name}-seed{seed}"] for name in ("first", "second", "third"))
        assert second.read_config().model.init_from == f"../{first.name}"
        torch.testing.assert_close(read_weights(third), read_weights(second), atol=0, rtol=0)


@pytest.mark.slow
def test_each_stage_starts_from_its_seeds_run_even_after_a_move(project, run_sweep, capsys):
    write_grid(project, "tiny.yaml", CHAIN)
    assert "needs at least 8 runs" in run_sweep("--dry-run")
    assert "2 to start" in run_sweep(out="elsewhere")
    rows = read_csv_rows(project / "elsewhere/leaderboard.csv")
    assert {row["name"] for row in rows if row["status"] == "new"} == {"second", "sibling", "third"}
    shutil.move("elsewhere", "sweep")
    assert "4 to start" in run_sweep()
    assert "2 to start" in run_sweep()
    assert "8 finished, 0 under way, 0 to start" in run_sweep()
    assert_chain_is_whole(project / "sweep")

    for pattern in ("*", "first"):
        assert "2 to start" in run_sweep("--rerun", pattern)
        assert "4 to start" in run_sweep()
        assert "2 to start" in run_sweep()
    assert_chain_is_whole(project / "sweep")

    invoke_cli(capsys, "bundle", "sweep", "bundle", "--data", "--weights")
    assert "after: first" in (project / "bundle/source/grid.yaml").read_text()
    # A change to the first stage changes the ids of those after it.
    write_grid(project, "tiny.yaml", CHAIN.replace("first: {}", "first: {train.lr: 0.1}"))
    run_sweep()
    assert "4 to start" in run_sweep()


@pytest.mark.slow
@pytest.mark.soak
def test_stages_run_unattended_under_slurm(project, cluster):
    write_grid(project, "tiny.yaml", CHAIN)
    run_cli("sweep", "--grid", "grid.yaml", "--out", "sweep", "--cluster", "slurm", "--no-wait")
    wait_until(lambda: (project / "sweep/report.html").exists())
    assert_chain_is_whole(project / "sweep")


@pytest.mark.slow
def test_stages_work_with_tuning_and_adaptive_seeds(project, run_sweep):
    text = """
seeds: {min: 2, max: 3}
margin: 0
train: {max_steps: 4}
tune: {trials: 2}
variants:
  first: {data.dev: train.json, tune: {space: {train.lr: [0.1, 0.5]}}}
  tuned: {after: first, tune: {space: {train.lr: [0.2, 0.4]}}}
  plain: {after: first}
"""
    write_grid(project, "tiny.yaml", text)
    assert any(" 0 to start" in run_sweep() for _ in range(12))
    runs = get_runs(project / "sweep")
    for label, first_label in (
        ("tuned-trial1-seed1000000", "first-seed1"),
        ("plain-seed3", "first-seed3"),
    ):
        assert runs[label].read_config().model.init_from == f"../{runs[first_label].name}"
    rows = read_csv_rows(project / "sweep/leaderboard.csv")
    assert {(row["status"], row["seeds"]) for row in rows} == {("done", "3")}


@pytest.mark.slow
@pytest.mark.parametrize("is_hybrid", [False, True])
def test_an_encoders_first_stage_is_scored_on_another_dev_set(project, run_sweep, is_hybrid):
    write_tiny_encoder(project / "encoder")
    text = f"""
seeds: [1]
data: {{train: train.json, dev: dev.json}}
model: {{pretrained: encoder, hybrid: {is_hybrid}}}
variants:
  first: {{train.max_steps: 2, data.evals.other: train.json}}
  transfer: {{after: first, train.epochs: 0, data.dev: train.json}}
"""
    write_grid(project, "transformer", text)
    run_sweep()
    run_sweep()
    rows = {row["name"]: row for row in read_csv_rows(project / "sweep/leaderboard.csv")}
    assert float(rows["transfer"]["f1"]) == float(rows["first"]["other_f1"]) > 0


def test_a_diverged_first_stage_ends_the_study(project, run_sweep):
    text = "seeds: [1]\nvariants: {first: {train.lr: 1e30, train.clip: 0}, second: {after: first}}"
    write_grid(project, "tiny.yaml", text)
    run_sweep()
    run_sweep()
    [run] = list_runs(project / "sweep")
    assert run.divergence_marker.exists()
    rows = read_csv_rows(project / "sweep/leaderboard.csv")
    assert {row["name"]: row["status"] for row in rows}["second"] == "failed"
    assert not SweepDirectory(project / "sweep").read_manifest().has_further_rounds


@pytest.mark.parametrize(
    ("variants", "message"),
    [
        ("first: {}, second: {after: frist}", "no variant is named 'frist'"),
        ("a: {after: b}, b: {after: a}", "`after` leads back to 'a'"),
        ("a: {}, b: {after: a, model.hidden_size: 4}", "has model.hidden_size=8, not 4"),
        ("a: {}, b: {after: a, data.vectors: null}", "must have the same data.vectors"),
    ],
)
def test_stages_that_do_not_fit_are_refused(project, capsys, variants, message):
    write_grid(project, "tiny.yaml", f"variants: {{{variants}}}")
    assert message in get_cli_error(capsys, "sweep", "--grid", "grid.yaml", "--out", "sweep")
    assert not (project / "sweep/runs").exists()
