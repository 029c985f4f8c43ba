"""The wheel, installed outside the checkout, and the manual's commands as a new user runs them."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from fixtures.tiny_encoders import write_tiny_encoder
from qa_dist.data.formats import synthetic
from tests.helpers import (
    ROOT,
    find_worker_processes,
    read_code_blocks,
    read_csv_rows,
    run_process,
    share_compiled_kernels,
    wait_until,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def installed_cli(tmp_path_factory):
    """A .pth file exposes this environment's dependencies, so that the test needs no network."""
    directory = tmp_path_factory.mktemp("installed")
    run_process(
        sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", directory, ROOT
    )
    run_process(sys.executable, "-m", "venv", "--without-pip", directory / "env")
    python = directory / "env/bin/python"
    [wheel] = directory.glob("*.whl")
    run_process(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel
    )
    [packages] = directory.glob("env/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    code = "from qa_dist.jobs.snapshot import *; print(create_code_snapshot([])['PYTHONPATH'])"
    snapshot_path = run_process(python, "-c", code, cwd=directory).stdout.strip()
    for package_parent in (packages, Path(snapshot_path.split(os.pathsep)[0])):
        share_compiled_kernels(package_parent)
    module_path = run_process(
        python, "-c", "import qa_dist; print(qa_dist.__file__)", cwd=directory
    ).stdout
    assert Path(module_path).is_relative_to(packages)
    for name, module in (
        ("accelerate", "accelerate.commands.accelerate_cli"),
        ("torchrun", "torch.distributed.run"),
    ):
        python.with_name(name).write_text(f'#!/bin/sh\nexec {python} -m {module} "$@"\n')
        python.with_name(name).chmod(0o755)
    return directory / "env/bin/qa-dist"


@pytest.fixture
def run_script(installed_cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(installed_cli.parent), prepend=os.pathsep)
    return lambda script, directory=tmp_path: (
        run_process("bash", "-ec", script, cwd=directory).stdout
    )


@pytest.mark.soak
def test_the_demo_runs_from_the_wheel_under_slurm(cluster, run_script, tmp_path):
    settings = "train.max_steps=2 train.seed=1 model.attention=dot"
    run_script(f"qa-dist sweep --grid demo --cluster slurm --site sandbox {settings}")
    leaderboard = read_csv_rows(tmp_path / "sweeps/demo/leaderboard.csv")
    assert [row["rank"] for row in leaderboard] == ["1", "2"]
    assert (tmp_path / "sweeps/demo/report.html").exists()


def test_readme_commands_run(run_script, tmp_path):
    output = run_script("".join(read_code_blocks("README.md", "sh")) + "qa-dist --version")
    leaderboard = read_csv_rows(tmp_path / "sweeps/depth/leaderboard.csv")
    assert float(leaderboard[0]["f1"]) > 80
    assert f"best run: {tmp_path}/sweeps/depth/{leaderboard[0]['best_run']}\n" in output
    for text in ("synthetic", "A - B = +", '"text": "Oslo"', "qa-dist 0."):
        assert text in output


@pytest.mark.soak
def test_the_commands_for_several_devices_run(run_script, tmp_path):
    [script] = read_code_blocks("docs/training.md", "sh")
    run_script(script.replace("\n", " train.max_steps=2\n"))
    results = [json.loads(path.read_text()) for path in tmp_path.glob("runs/*/result.json")]
    assert {(each["backend"], each["world_size"]) for each in results} == {
        ("ddp", 2),
        ("deepspeed", 2),
    }


@pytest.fixture
def tutorial_directory(run_script, tmp_path, monkeypatch):
    """Generated data stands in for SQuAD, and a tiny local encoder for MiniLM."""
    names = {"train": "squad-1.1-train", "dev": "squad-1.1-dev"}
    files = {
        name: str(synthetic.generate_file(f"synthetic-{role}")) for role, name in names.items()
    }
    (tmp_path / "site.yaml").write_text(json.dumps({"files": files}))
    monkeypatch.setenv("QA_DIST_SITE", str(tmp_path / "site.yaml"))
    setup = read_code_blocks("docs/tutorial.md", "sh")[0]
    run_script(setup.replace("make_inputs.py", "make_inputs.py 50"))
    write_tiny_encoder(tmp_path / "my-study/sentence-transformers/all-MiniLM-L6-v2")
    return tmp_path / "my-study"


def edit_study(directory, replacements):
    study = (directory / "study.yaml").read_text()
    for old, new in replacements.items():
        assert old in study
        study = study.replace(old, new)
    (directory / "study.yaml").write_text(study)


@pytest.mark.soak
def test_the_tutorials_study_ends_under_slurm_after_its_launcher_is_killed(
    cluster, installed_cli, tutorial_directory
):
    edit_study(tutorial_directory, {"trials: 12": "trials: 2", "3, max: 10": "2, max: 3"})
    command = installed_cli, "sweep", "--grid", "study.yaml", "--cluster", "slurm"
    trial = "data.max_questions=64", "train.epochs=1"
    with subprocess.Popen([*command, *trial], cwd=tutorial_directory) as launcher:
        wait_until(lambda: find_worker_processes(tutorial_directory))
        launcher.kill()
    sweep = tutorial_directory / "sweeps/study"
    wait_until((sweep / "report.html").exists, timeout_seconds=900)
    rows = read_csv_rows(sweep / "leaderboard.csv")
    assert [(row["status"], int(row["seeds"]) >= 2) for row in rows] == [("done", True)] * 6
    assert all(row["heldout_verdict"] for row in rows)
    assert read_csv_rows(sweep / "claims.csv")[0]["p_value"]
    assert len(read_csv_rows(sweep / "tuning.csv")) == 2 * 4  # `squad` fixes its learning rate


def test_the_tutorial_runs_at_the_size_of_a_trial(run_script, tutorial_directory):
    directory = tutorial_directory
    shared_space = "  space: {train.lr: {log: [1e-5, 3e-4]}}\n"  # without it, only `lora` is tuned
    edit_study(directory, {"trials: 12": "trials: 1", "{min: 3, max: 10}": "[1]", shared_space: ""})
    _, *steps = read_code_blocks("docs/tutorial.md", "sh")
    trial = "study.yaml data.max_questions=64 train.epochs=1"
    output = run_script("".join(steps).replace("study.yaml", trial), directory)

    assert "The claim that mine is better than adapted is" in output
    leaderboard = read_csv_rows(directory / "sweeps/study/leaderboard.csv")
    assert {row["name"] for row in leaderboard} == {
        "squad",
        "adapted",
        "mine",
        "lora",
        "bidaf",
        "overlap",
    }
    assert all(row["heldout_f1"] and row["heldout_verdict"] for row in leaderboard)
    assert len(read_csv_rows(directory / "sweeps/study/tuning.csv")) == 1
    assert {"claims.pdf", "scores-heldout.svg"} <= {
        path.name for path in directory.glob("figures/*")
    }
    assert "heldout F1" in (directory / "table.tex").read_text()
    [usage] = read_code_blocks("docs/reports.md", "python")
    (directory / "usage.py").write_text(usage.replace("SWEEP_DIR", "'sweeps/study'"))
    assert "lora" in run_script("python usage.py", directory)
    rebuilt = run_script(
        "python -m zipfile -e study.zip .; qa-dist leaderboard study --format csv", directory
    )
    original = (directory / "sweeps/study/leaderboard.csv").read_text()
    assert rebuilt == original.replace(f"{directory}/", "")  # a bundle has no paths
    assert (directory / "study/source/mine.py").exists()
