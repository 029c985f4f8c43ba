"""Real SLURM, configured as real sites configure it. `make soak` adds the long tests."""

import os
import shlex
import shutil
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.helpers import (
    assert_same_run,
    find_worker_processes,
    invoke_cli,
    list_runs,
    read_csv_rows,
    run_cli,
    run_process,
    start_cli,
    train_model,
    wait_until,
)
from tests.slurm_helpers import (
    LONG_RUN,
    get_sweep_command,
    read_sweep_runs,
    wait_for_leaderboard,
    wait_for_progress,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]

ONE_STEP = "train.max_steps=1"
NO_GPUS = "cluster.gpus_per_node=0"  # under select/linear, SLURM 22.05 gives a step no GPU
PREEMPT = "sbatch", "-purgent", "-N2", "--exclusive", "-o/dev/null", "--wrap", "true"


@pytest.fixture(scope="module")
def uninterrupted_run(tiny_config_path, tmp_path_factory):
    return train_model(tiny_config_path, tmp_path_factory.mktemp("run"), *LONG_RUN, "train.seed=1")


def find_daemon(*arguments):
    """Of this test's own cluster."""
    [daemon] = (
        process
        for process in psutil.process_iter(["cmdline", "environ"])
        if process.info["cmdline"] == list(arguments)
        and process.info["environ"].get("SLURM_CONF") == os.environ["SLURM_CONF"]
    )
    return daemon


@pytest.mark.soak
@pytest.mark.parametrize("cluster", ["grace-time", "no-requeue"], indirect=True)
def test_a_run_survives_preemption_and_the_time_limit(
    tiny_config_path, tmp_path, uninterrupted_run
):
    run_cli(*get_sweep_command(tiny_config_path, tmp_path), *LONG_RUN, "--no-wait")
    [run] = list_runs(tmp_path)
    wait_for_progress(run, start_count=1)
    run_process(*PREEMPT)
    wait_for_progress(run, start_count=2)
    run_process("scancel", "--signal=USR2", read_sweep_runs(tmp_path)[0].job_id)
    assert [row["status"] for row in wait_for_leaderboard(tmp_path)] == ["done"]
    assert run.read_result().restarts == 2
    assert_same_run(run, uninterrupted_run)


@pytest.mark.soak
@pytest.mark.parametrize("cluster", ["submit-limit linear node-address"], indirect=True)
def test_a_sweep_fits_itself_to_a_submit_limit_and_finds_its_nodes(tiny_config_path, tmp_path):
    blocker = run_process("sbatch", "--parsable", "--hold", "-o/dev/null", "--wrap", "true").stdout
    command = get_sweep_command(tiny_config_path, tmp_path, "seeds: [1, 2, 3]")
    run_cli(*command, ONE_STEP, "cluster.nodes=2", NO_GPUS, "--no-wait")
    assert len({run.job_id for run in read_sweep_runs(tmp_path)}) == 2
    run_process("scancel", blocker.strip())
    assert [row["seeds"] for row in wait_for_leaderboard(tmp_path)] == ["3"]
    assert {run.read_result().world_size for run in list_runs(tmp_path)} == {2}


def test_a_users_slurm_variables_neither_hide_nor_override_jobs(
    tiny_config_path, tmp_path, capsys, monkeypatch, install_script
):
    install_script("squeue", f'echo "$@" >> {tmp_path}/squeue; exec {shutil.which("squeue")} "$@"')
    variables = {"SBATCH_JOB_NAME": "mine", "SBATCH_TIMELIMIT": "7", "SBATCH_PARTITION": "urgent"}
    variables |= {"SQUEUE_PARTITION": "main", "SCANCEL_NAME": "x", "SLURM_CLUSTERS": "sandbox"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    command = *get_sweep_command(tiny_config_path, tmp_path), "cluster.sbatch={hold: true}"
    invoke_cli(capsys, *command, "--no-wait")
    monkeypatch.setenv("SLURM_CLUSTERS", "elsewhere")
    assert "1 under way, 0 to start" in invoke_cli(capsys, *command, "--no-wait").out
    assert "--clusters=sandbox" in (tmp_path / "squeue").read_text()
    job = run_process(
        "env", "-uSLURM_CLUSTERS", "scontrol", "show", "job", read_sweep_runs(tmp_path)[0].job_id
    )
    assert "Partition=urgent" in job.stdout
    assert "TimeLimit=04:00:00" in job.stdout
    invoke_cli(capsys, "cancel", tmp_path)
    for name in variables:
        monkeypatch.delenv(name)
    assert not run_process("squeue", "--noheader").stdout


def test_jobs_work_where_sbatch_exports_no_variables(tiny_config_path, tmp_path, monkeypatch):
    monkeypatch.setenv("SBATCH_EXPORT", "NONE")
    # A site's login environment has these.
    setup = [f"export {name}={shlex.quote(os.environ[name])}" for name in ("PATH", "SLURM_CONF")]
    run_cli(*get_sweep_command(tiny_config_path, tmp_path), ONE_STEP, f"cluster.setup={setup}")
    assert read_csv_rows(tmp_path / "leaderboard.csv")[0]["status"] == "done"


def test_a_wrapper_for_sbatch_and_one_for_python(tiny_config_path, tmp_path, install_script):
    """As a site that prints the bare job id, and a container without SLURM's clients."""
    install_script("sbatch", f'exec {shutil.which("sbatch")} --parsable "$@"')
    install_script(
        "apptainer", f'touch "{tmp_path}/$2.used"; shift 3; PATH= exec {sys.executable} "$@"'
    )
    command = get_sweep_command(tiny_config_path, tmp_path, "seeds: [1, 2]")
    run_cli(*command, ONE_STEP, "cluster.python=[apptainer, exec, my image.sif, python]")
    assert read_csv_rows(tmp_path / "leaderboard.csv")[0]["seeds"] == "2"
    assert (tmp_path / "my image.sif.used").exists()


@pytest.mark.soak
def test_a_submission_that_timed_out_is_adopted(tiny_config_path, tmp_path):
    controller = find_daemon("slurmctld", "-D")
    controller.suspend()
    try:
        launcher = start_cli(*get_sweep_command(tiny_config_path, tmp_path), ONE_STEP)
        wait_until(lambda: list(tmp_path.glob("jobs/*.slurm/.submission_file*")))
        time.sleep(15)  # MessageTimeout is 10 seconds
    finally:
        controller.resume()
    output = launcher.communicate()[0]
    assert launcher.returncode == 0, output
    assert len(list(tmp_path.glob("jobs/*.json"))) == 1


@pytest.mark.soak
def test_a_frozen_node_is_replaced_and_writes_nothing_when_it_wakes(
    tiny_config_path, tmp_path, uninterrupted_run
):
    run_cli(*get_sweep_command(tiny_config_path, tmp_path), *LONG_RUN, "--no-wait")
    [run] = list_runs(tmp_path)
    wait_for_progress(run, start_count=1)
    node = run_process("squeue", "--noheader", "--format=%N").stdout.strip()
    [worker] = find_worker_processes(tmp_path)
    frozen = [worker, worker.parent(), find_daemon("slurmd", "-D", "-N", node)]
    for process in frozen:
        process.suspend()
    try:
        run_process("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=frozen")
        wait_until(lambda: run.is_finished, timeout_seconds=600)
        files = {path: path.read_bytes() for path in run.path.rglob("*.*") if path.is_file()}
        worker.resume()
        wait_until(lambda: worker.status() == psutil.STATUS_ZOMBIE)
    finally:
        for process in frozen[1:]:
            process.resume()
        run_process("scontrol", "update", f"NodeName={node}", "State=RESUME", expected_status=None)
    changed = {path.parent.name for path, content in files.items() if path.read_bytes() != content}
    assert changed <= {"logs", "attempts"}
    assert_same_run(run, uninterrupted_run)


@pytest.fixture(scope="module")
def run_default_grid(tiny_config_path):
    """Both papers' 13 models, small and on the tiny corpus. Returns the scores."""
    names = "train.json", "dev.json", "vectors.txt"
    settings = [f"data.{Path(name).stem}={tiny_config_path.with_name(name)}" for name in names]
    settings += "model.hidden_size=4", "train.max_steps=6", "train.seed=1"

    def run_grid(output_directory, *options):
        run_cli("sweep", "--out", output_directory, *settings, *options)
        rows = read_csv_rows(output_directory / "leaderboard.csv")
        return [(row["name"], row["f1"], row["nll"]) for row in rows]

    return run_grid


@pytest.fixture(scope="module")
def local_scores(run_default_grid, tmp_path_factory):
    return run_default_grid(tmp_path_factory.mktemp("local"), "cluster.cpus_per_task=1")


@pytest.mark.soak
@pytest.mark.parametrize(
    "cluster",
    ["no-accounting", "grace-time", "no-requeue", "submit-limit", "linear", "node-address"],
    indirect=True,
)
def test_the_default_grid_gives_the_scores_of_a_local_sweep(request, run_default_grid, tmp_path):
    expected_scores = request.getfixturevalue("local_scores")
    assert len(expected_scores) == 13
    options = ["--cluster", "slurm"]
    if request.node.callspec.params["cluster"] == "linear":
        options += NO_GPUS, "cluster.cpus_per_task=1"
    assert run_default_grid(tmp_path, *options) == expected_scores
