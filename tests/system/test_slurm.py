"""Sweeps on a two-node SLURM cluster. Unless a test keeps it, the launcher has exited."""

import json
import signal
from pathlib import Path

import pytest

from fixtures.shaped_encoders import SHAPES
from fixtures.tiny_encoders import write_tiny_encoder
from qa_dist.data.formats import synthetic
from qa_dist.runs.run_directory import RunDirectory
from tests.helpers import (
    ROOT,
    assert_same_run,
    find_processes,
    find_worker_processes,
    get_cli_error,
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


def test_two_node_ddp_and_deepspeed_give_a_leaderboard(tiny_config_path, tmp_path):
    output_directory = tmp_path / "it's a $(sweep)"
    output_directory.mkdir()
    command = get_sweep_command(
        tiny_config_path, output_directory, "axes: {train.backend: [ddp, deepspeed]}"
    )
    process = run_cli(*command, "cluster.nodes=2", "model.dropout=0", "cluster.setup=echo set up")
    leaderboard = read_csv_rows(output_directory / "leaderboard.csv")
    assert {(row["train.backend"], row["status"]) for row in leaderboard} == {
        ("ddp", "done"),
        ("deepspeed", "done"),
    }
    assert "rank  configuration" in process.stdout
    expected = train_model(
        tiny_config_path, tmp_path / "single-process", "model.dropout=0"
    ).read_result()
    for directory in list_runs(output_directory):
        assert directory.read_result().world_size == 2
        assert directory.read_result().nll == pytest.approx(expected.nll, abs=1e-4)
    job_logs = [log.read_text() for log in output_directory.glob("jobs/*/*_0_log.out")]
    assert ["set up" in text for text in job_logs] == [True, True]


def test_two_node_run_is_unchanged_by_preemption_requeue_and_kills(tiny_config_path, tmp_path):
    def submit_sweep(name):
        output_directory = tmp_path / name
        output_directory.mkdir()
        command = get_sweep_command(tiny_config_path, output_directory)
        run_cli(*command, *LONG_RUN, "cluster.nodes=2", "--no-wait")
        job_id = read_sweep_runs(output_directory)[0].job_id
        return output_directory, list_runs(output_directory)[0], job_id

    reference_run = submit_sweep("uninterrupted")[1]
    wait_for_leaderboard(tmp_path / "uninterrupted")
    output_directory, directory, job_id = submit_sweep("interrupted")
    faults = [
        lambda: run_process("scancel", "--signal=USR2", job_id),
        lambda: run_process(
            "sbatch", "-purgent", "-N2", "--exclusive", "-o/dev/null", "--wrap", "true"
        ),
        lambda: run_process("scontrol", "requeue", job_id),
        lambda: find_worker_processes(output_directory)[-1].kill(),
        lambda: find_processes("submitit.core._submit", output_directory)[-1].kill(),
    ]
    for start_count, inject_fault in enumerate(faults, 1):
        wait_for_progress(directory, start_count)
        inject_fault()
    assert [row["status"] for row in wait_for_leaderboard(output_directory)] == ["done"]
    assert directory.read_result().restarts == len(faults)
    assert directory.read_result().resumed_from_step > 0
    assert_same_run(directory, reference_run)
    assert (output_directory / "report.html").exists()


@pytest.mark.soak
@pytest.mark.parametrize("cluster", ["grace-time"], indirect=True)
def test_bert_larges_shape_is_unchanged_by_preemption_under_ddp_and_zero_3(project):
    """It needs 16 GB of memory and 20 GB of disk."""
    write_tiny_encoder(project / "encoder", vocab_size=30_522, **SHAPES["bert-large"])
    settings = (
        *("model.pretrained=encoder", "data.train=train.json", "data.dev=dev.json"),
        *("train.batch_size=2", "train.max_steps=4", "train.lr=1e-5", "train.log_every=1"),
        *("data.max_questions=8", "cluster.nodes=2", "cluster.gpus_per_node=0", "--no-wait"),
    )
    (project / "dev.json").write_text(json.dumps(synthetic.generate_questions(2, seed=1)))

    def train_on_cluster(name, overrides, is_preempted):
        (output_directory := project / name).mkdir()
        run_cli(*get_sweep_command("transformer", output_directory), *settings, *overrides)
        [run] = list_runs(output_directory)
        if is_preempted:
            wait_until(run.read_metrics)
            run_process("sbatch", "-purgent", "-N2", "--exclusive", "-o/dev/null", "--wrap", "true")
        assert [row["status"] for row in wait_for_leaderboard(output_directory)] == ["done"]
        result = run.read_result()
        assert (result.world_size, result.parameters // 10**6) == (2, 333)
        assert (result.resumed_from_step > 0) == is_preempted
        return run

    losses = []
    for overrides in (), ("train.backend=deepspeed", "train.zero_stage=3"):
        runs = [
            train_on_cluster(f"{len(losses)}-{flag}", overrides, flag) for flag in (False, True)
        ]
        assert_same_run(*runs)
        losses.append(runs[0].read_result().nll)
    assert losses[0] == pytest.approx(losses[1], rel=0.01)


def test_time_limit_saves_packed_runs_and_a_failed_run_is_isolated(tiny_config_path, tmp_path):
    """The workers are suspended until SLURM sends SIGUSR2 ahead of the time limit."""
    variants = (
        "variants: {a: {}, b: {model.cell: gru}, diverges: {train.optimizer: adam, train.lr: 1e30}}"
    )
    packed = "cluster.runs_per_gpu=3", "cluster.time_minutes=1", "--no-wait"
    settings = "train.epochs=10", "train.eval_every=700"
    run_cli(*get_sweep_command(tiny_config_path, tmp_path, variants), *settings, *packed)
    assert len({sweep_run.job_id for sweep_run in read_sweep_runs(tmp_path)}) == 1
    run_a, run_b, _ = list_runs(tmp_path)
    workers = wait_until(lambda: find_worker_processes(run_a.path))
    workers += wait_until(lambda: find_worker_processes(run_b.path))
    for worker in workers:
        worker.suspend()
    wait_until(lambda: all(is_signal_pending(signal.SIGUSR2, worker) for worker in workers))
    for worker in workers:
        worker.resume()

    leaderboard = wait_for_leaderboard(tmp_path)
    assert {row["name"]: row["status"] for row in leaderboard} == {
        "a": "done",
        "b": "done",
        "diverges": "failed",
    }
    assert run_a.read_result().resumed_from_step > 0
    assert run_b.read_result().resumed_from_step > 0
    assert_same_run(run_a, train_model(tiny_config_path, tmp_path / "uninterrupted", *settings))


def is_signal_pending(signal_number, process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    [pending_mask] = [int(line.split()[1], 16) for line in lines if line.startswith("ShdPnd")]
    return bool(pending_mask & (1 << (signal_number - 1)))


@pytest.mark.parametrize(
    "cluster", ["", pytest.param("no-accounting", marks=pytest.mark.soak)], indirect=True
)
def test_scancel_shows_as_cancelled_and_the_same_command_resumes(
    tiny_config_path, tmp_path, capsys
):
    command = (
        *get_sweep_command(tiny_config_path, tmp_path, "seeds: [1, 2]"),
        *LONG_RUN,
        "cluster.max_parallel=1",
    )
    command += ("train.epochs=80",)  # long enough to be cancelled while running
    launcher = start_cli(*command)
    wait_until(lambda: list(tmp_path.glob("runs/*/checkpoints/step-*")))
    first, second = read_sweep_runs(tmp_path)
    assert (first.state, second.state) == ("running", "queued")
    launcher.send_signal(signal.SIGINT)
    assert "qa-dist cancel" in launcher.communicate()[0]
    assert "2 under way, 0 to start" in invoke_cli(capsys, *command, "--no-wait").out

    run_process("scancel", first.job_id.split("_")[0])
    wait_until(lambda: "2 cancelled" in invoke_cli(capsys, "status", tmp_path).out)
    has_accounting = run_process("sacct", expected_status=None).returncode == 0
    if not has_accounting:  # this cluster also purges ended jobs within seconds
        wait_until(lambda: not run_process("squeue", "--noheader", "--states=all").stdout)
        assert "2 cancelled" in invoke_cli(capsys, "status", tmp_path).out
    saved_step = first.directory.get_saved_step()

    invoke_cli(capsys, *command, "--no-wait")
    invoke_cli(capsys, "cancel", tmp_path, "seed=2")
    wait_for_leaderboard(tmp_path)
    assert [sweep_run.state for sweep_run in read_sweep_runs(tmp_path)] == ["done", "cancelled"]
    assert first.directory.read_result().resumed_from_step == saved_step > 0


@pytest.mark.soak
def test_queue_and_array_limits_bound_the_submitted_jobs(tiny_config_path, tmp_path, capsys):
    limits = "cluster.max_queued=3", "cluster.max_array_size=2", "cluster.max_parallel=2"
    command = get_sweep_command(tiny_config_path, tmp_path, "seeds: [1, 2, 3, 4]")
    invoke_cli(capsys, *command, *limits, "train.max_steps=1", "--no-wait")
    queue = run_process("squeue", "--noheader", "--array", "--format=%r").stdout.split()
    assert (len(queue), queue.count("Dependency")) == (3, 1)
    assert [row["seeds"] for row in wait_for_leaderboard(tmp_path)] == ["4"]


def test_rejected_job_and_failed_setup_report_their_cause(tiny_config_path, tmp_path, capsys):
    command = get_sweep_command(tiny_config_path, tmp_path)
    assert "invalid partition" in get_cli_error(capsys, *command, "cluster.partition=nowhere")
    process = run_cli(*command, "cluster.setup=echo no such module; exit 3", expected_status=1)
    assert "no such module" in process.stderr


@pytest.mark.soak
def test_the_doctor_checks_a_cluster(tmp_path):
    report = run_cli(
        "doctor", "--cluster", "slurm", "--out", tmp_path, "cluster.cpus_per_task=1"
    ).stdout
    for check in (
        "shared folder",
        "all-reduce: 2 ranks on 2 nodes",
        "fp16",
        "DeepSpeed",
        "locks",
        "submission",
        "submit limit",
        "requeue",
    ):
        assert f"ok       {check}" in report
    assert "warning  GPUs" in report


@pytest.mark.soak
def test_the_plain_sbatch_script_trains_on_two_nodes_and_requeues(tiny_config_path, tmp_path):
    directory = RunDirectory(tmp_path / "run")
    script = "--parsable", "--cpus-per-task=1", ROOT / "slurm/train.sbatch"
    run_process(
        "sbatch", *script, directory.path, "--config", tiny_config_path, *LONG_RUN, cwd=tmp_path
    )
    wait_for_progress(directory, start_count=1)
    # As under proctrack/cgroup, only each task's own process gets the signal.
    for task in find_processes("qa_dist.jobs.slurm.standalone_job", tmp_path):
        if task.name() != "srun":
            task.send_signal(signal.SIGUSR2)
    wait_until(lambda: not run_process("squeue", "--noheader").stdout)
    assert (directory.read_result().world_size, directory.read_result().restarts) == (2, 1)
