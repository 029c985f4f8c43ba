"""Stored records: unknown fields are ignored, and a corrupt file affects at most its own run."""

import json
import shutil

import pytest

from qa_dist.data.examples.vocabulary import Vocabulary
from qa_dist.storage import Record
from tests.helpers import get_cli_error, invoke_cli, list_runs, read_csv_rows, run_cli, write_grid

CORRUPT_CONTENTS = ['{"format": 1, "st', "", "[]", '{"format": 1, "step": "x", "id": 7}']
RUN_RECORDS = ["run.json", "result.json", "progress.json", "job.json", "attempts/*.json"]


@pytest.fixture(scope="module")
def finished_sweep(tiny_config_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("records")
    grid = write_grid(directory, tiny_config_path, "seeds: [1, 2]\ntrain.epochs: 1")
    run_cli("sweep", "--grid", grid, "--out", directory)
    return directory


@pytest.fixture
def sweep(finished_sweep, tmp_path):
    return shutil.copytree(finished_sweep, tmp_path / "copy")


def get_sweep_command(sweep):
    return "sweep", "--grid", sweep / "grid.yaml", "--out", sweep


def test_lone_surrogates_round_trip_through_a_record(tmp_path):
    class Sample(Record):
        path: str
        vocabulary: Vocabulary

    sample = Sample(path="caf\udce9", vocabulary=Vocabulary(1, "lower", True, "\ud83d", ["\ud83d"]))
    sample.write(tmp_path / "sample.json")
    assert Sample.read(tmp_path / "sample.json") == sample


@pytest.mark.slow
def test_unknown_fields_are_ignored(sweep, capsys):
    expected = read_csv_rows(sweep / "leaderboard.csv")
    for path in sweep.rglob("*.json"):
        if "format" in (record := json.loads(path.read_text())):
            path.write_text(json.dumps(record | {"from_a_later_version": 1}))
    assert "2 finished" in invoke_cli(capsys, *get_sweep_command(sweep), "--no-wait").out
    assert read_csv_rows(sweep / "leaderboard.csv") == expected
    invoke_cli(capsys, "predict", list_runs(sweep)[0].path, "--context=Oslo", "--question=Where?")


@pytest.mark.slow
@pytest.mark.parametrize("text", CORRUPT_CONTENTS)
@pytest.mark.parametrize(
    "pattern", [*(f"runs/*seed1*/{name}" for name in RUN_RECORDS), "jobs/*.json"]
)
def test_corrupt_record_does_not_affect_other_runs(sweep, capsys, pattern, text):
    [path] = sweep.glob(pattern)
    path.write_text(text)
    finished_count = 1 if path.name == "result.json" else 2
    assert f"{finished_count} done" in invoke_cli(capsys, "status", sweep).out
    invoke_cli(capsys, "leaderboard", sweep)
    assert read_csv_rows(sweep / "leaderboard.csv")[0]["seeds"] == str(finished_count)
    option = "--no-wait" if finished_count == 2 else "--dry-run"
    output = invoke_cli(capsys, *get_sweep_command(sweep), option).out
    assert f"{finished_count} finished" in output


@pytest.mark.slow
def test_repeating_the_sweep_repairs_every_record_without_training_again(sweep, capsys):
    expected = read_csv_rows(sweep / "leaderboard.csv")[0]["f1"]
    corrupt_run = list_runs(sweep)[0]
    for pattern in ("sweep.json", "jobs/*.json", *(f"runs/*seed1*/{name}" for name in RUN_RECORDS)):
        [path] = sweep.glob(pattern)
        path.write_text(CORRUPT_CONTENTS[0])
    assert "sweep.json is damaged" in get_cli_error(capsys, "status", sweep)
    assert "1 finished, 0 under way, 1 to start" in run_cli(*get_sweep_command(sweep)).stdout
    assert corrupt_run.read_result().resumed_from_step == corrupt_run.read_result().steps
    assert read_csv_rows(sweep / "leaderboard.csv")[0]["f1"] == expected
