"""A command writes only what it owns, and repairs what it has written."""

import json
import os

import numpy as np
import pytest

from qa_dist.errors import InputError
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.standalone import validate_output_directory
from tests.helpers import (
    abandon_staging_file,
    build_spec,
    get_cli_error,
    invoke_cli,
    list_runs,
    read_csv_rows,
    read_files,
    train_model,
    write_files,
    write_grid,
)


@pytest.fixture
def sweep(project, run_sweep):
    write_grid(project, "tiny.yaml", "seeds: [1, 2]\ntrain: {epochs: 1, trackers: []}")
    run_sweep()
    return project / "sweep"


@pytest.mark.parametrize(
    "name", ["source/main.c", "study.json", "claims.csv", "runs.csv", "report.html", "sweep.json"]
)
def test_a_sweep_refuses_a_directory_with_a_file_that_it_would_replace(project, capsys, name):
    write_files(project, {name: "mine", "grid.yaml": "base: tiny.yaml"})
    files = read_files(project)
    error = get_cli_error(capsys, "sweep", "--grid", "grid.yaml", "--out", ".")
    assert name.split("/")[0] in error
    assert read_files(project) == files


def test_a_sweep_leaves_the_users_files_whole(project, run_sweep, capsys):
    write_files(project, {"data/a.txt": "mine", "runs/b/c.txt": "mine", ".draft.tmp": "mine"})
    os.utime(project / ".draft.tmp", (0, 0))
    write_grid(project, "tiny.yaml", "train.epochs: 0")
    files = read_files(project)
    run_sweep(out=".")
    write_files(project, {"source/notes.txt": "mine", "source/grid.yaml": "edited"})
    run_sweep(out=".")
    write_files(project, {"claims.csv": "mine"})
    invoke_cli(capsys, "leaderboard", ".")
    files |= {"source/notes.txt": b"mine", "claims.csv": b"mine"}
    assert files.items() <= read_files(project).items()
    assert [path.read_text() for path in project.glob("replaced/*/grid.yaml")] == ["edited"]


def test_a_bundle_continues_from_its_own_source_directory(sweep, run_sweep, capsys, monkeypatch):
    invoke_cli(capsys, "bundle", sweep, "bundle", "--data")
    monkeypatch.chdir(source := sweep.parent / "bundle/source")
    with (source / "grid.yaml").open("a") as grid:
        grid.write("cluster.account: private  # my note\n")
    write_files(source, {"repeat/result.txt": "mine"})
    files = read_files(source)
    del files["launch.json"]
    assert "2 finished" in run_sweep(out="..")
    assert files.items() <= read_files(source).items()
    invoke_cli(capsys, "bundle", "..", again := sweep.parent / "again")
    assert "private" not in (again / "source/grid.yaml").read_text()


@pytest.mark.parametrize(
    "name", ["evaluations/notes.txt", "progress.json", "events.out.tfevents.1"]
)
def test_train_refuses_a_directory_with_a_file_that_it_would_replace(project, name):
    write_files(project, {name: "mine"})
    with pytest.raises(InputError, match="is not a run"):
        validate_output_directory(RunDirectory(project), build_spec("tiny.yaml"))


def test_predict_replaces_only_its_own_output(project, capsys):
    run = train_model("tiny.yaml", project / "run", "train.epochs=0")
    command = "predict", run.path, "--data", "dev.json", "--out"
    write_files(project, {"other.na_probs.json": "mine"})
    files = read_files(project)
    for output in ("train.json", "other.json", run / "predictions.json"):
        assert "not an output of this command" in get_cli_error(capsys, *command, output)
    assert read_files(project) == files
    for _ in range(2):
        invoke_cli(capsys, *command, "answers.json")


@pytest.mark.slow
def test_figures_replace_only_earlier_figures(sweep, capsys):
    figures = sweep.parent / "figures"
    write_files(figures, {"cost.pdf": "mine"})
    assert "cost.pdf" in get_cli_error(capsys, "report", sweep, "--figures", figures)
    assert read_files(figures) == {"cost.pdf": b"mine"}
    (figures / "cost.pdf").unlink()
    for _ in range(2):
        invoke_cli(capsys, "report", sweep, "--figures", figures)


def zero_scores(path):
    table = np.load(path)
    table[0] = 0
    np.save(path, table)


def truncate_file(path):
    os.truncate(path, 70)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "damage_file"),
    [
        ("runs/*/passages.npy", zero_scores),
        ("runs/*/cross-fit.npy", zero_scores),
        ("runs/*/predictions.json", truncate_file),
        ("questions/*/passages.npy", truncate_file),
        ("data/*/*/train.json", truncate_file),
    ],
)
def test_a_damaged_file_is_detected_and_rebuilt(sweep, run_sweep, capsys, pattern, damage_file):
    path = min(sweep.glob(pattern))
    content = path.read_bytes()
    interval = read_csv_rows(sweep / "leaderboard.csv")[0]["f1_ci_low"]
    damage_file(path)
    assert "repeat the sweep command" in get_cli_error(capsys, "bundle", sweep, "bundle", "--data")
    run_sweep()
    assert path.read_bytes() == content
    assert read_csv_rows(sweep / "leaderboard.csv")[0]["f1_ci_low"] == interval


@pytest.mark.parametrize("prefix", ["", "../../../../../../../../../../.."])
def test_a_path_in_a_received_sweep_cannot_leave_the_bundle(sweep, capsys, prefix):
    target = sweep.parent / "tiny.yaml"
    content = target.read_bytes()
    launch = json.loads((sweep / "source/launch.json").read_text())
    launch["data"][0]["paths"] = [f"{prefix}{target}"]
    (sweep / "source/launch.json").write_text(json.dumps(launch))
    assert "relative path" in get_cli_error(capsys, "bundle", sweep, "bundle", "--data")
    assert target.read_bytes() == content


def test_a_run_name_in_a_received_sweep_cannot_leave_the_bundle(sweep, capsys):
    manifest = json.loads((sweep / "sweep.json").read_text())
    manifest["configurations"][0]["runs"][0][1] = "../../outside"
    (sweep / "sweep.json").write_text(json.dumps(manifest))
    assert "relative path" in get_cli_error(capsys, "bundle", sweep, "bundle")


def test_a_link_in_a_received_sweep_adds_no_outside_file(sweep, capsys):
    link = list_runs(sweep)[0] / "test-predictions.json"
    link.symlink_to(sweep.parent / "train.json")
    assert "is a link" in get_cli_error(capsys, "bundle", sweep, "bundle")


@pytest.mark.parametrize("pattern", ["source/**/tiny.yaml", "data/**/train.json"])
def test_what_a_killed_launcher_was_copying_is_removed(sweep, run_sweep, pattern):
    [copy] = [path for path in sweep.glob(pattern) if not path.is_symlink()]
    copy.unlink()
    abandon_staging_file(copy)
    assert list(sweep.rglob("*.tmp"))
    run_sweep()
    assert copy.exists()
    assert not list(sweep.rglob("*.tmp"))
