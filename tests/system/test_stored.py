"""Files stored by every format version still load.

An archive holds a sweep of one tiny run on synthetic data, that data, the exported model, and one
of its answers. Add one for each new format, and never rewrite an old one.
"""

import json
import sys
from dataclasses import asdict

import pytest

import qa_dist
from qa_dist.storage import FORMAT
from tests import helpers
from tests.helpers import ROOT, invoke_cli, list_runs, read_csv_rows

SWEEP = "sweep", "--grid", "grid.yaml", "--out", "sweep"


# The last also has a test set and a plug-in.
@pytest.fixture(params=[*range(1, FORMAT + 1), "1-deepspeed"])
def archive_directory(request, tmp_path, monkeypatch):
    helpers.run_process(
        "tar", "-xf", ROOT / f"tests/stored/format-{request.param}.tar.gz", cwd=tmp_path
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "my_attention", raising=False)
    return tmp_path


@pytest.mark.slow
def test_stored_sweep_is_not_retrained_and_its_answers_are_unchanged(archive_directory, capsys):
    [stored_row] = read_csv_rows(archive_directory / "sweep/leaderboard.csv")
    stored_files = {path: path.read_bytes() for path in archive_directory.glob("sweep/runs/**/*.*")}
    assert "1 finished, 0 under way, 0 to start" in invoke_cli(capsys, *SWEEP).out
    assert {path: path.read_bytes() for path in stored_files} == stored_files
    [current_row] = read_csv_rows(archive_directory / "sweep/leaderboard.csv")
    for column in ("em", "f1", "nll", "test_em", "test_f1"):
        assert current_row.get(column, "") == stored_row.get(column, "")

    stored = json.loads((archive_directory / "answer.json").read_text())
    text = stored["answer"].pop("text")
    for model in (archive_directory / "exported", list_runs(archive_directory / "sweep")[0].path):
        answer = asdict(qa_dist.load(model).answer(**stored["asked"]))
        assert answer.pop("text") == text
        assert answer == pytest.approx(stored["answer"], rel=1e-3)


@pytest.mark.slow
def test_stored_checkpoint_resumes(archive_directory):
    helpers.run_cli(*SWEEP, "train.epochs=3")
    results = (run.read_result() for run in list_runs(archive_directory / "sweep"))
    step_ranges = {(result.resumed_from_step, result.steps) for result in results}
    stored_steps = min(end for _, end in step_ranges)
    assert step_ranges == {(0, stored_steps), (stored_steps, stored_steps * 3 // 2)}
