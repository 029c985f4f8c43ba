"""qa-dist doctor: check a machine or cluster with a tiny sweep, submitted as real ones are."""

import contextlib
import io
import subprocess
import tempfile
import time
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path

import yaml

from qa_dist.commands import site_checks
from qa_dist.commands.cancel import cancel_runs
from qa_dist.commands.site_checks import Findings
from qa_dist.commands.sweep import plan_sweep
from qa_dist.config.schema import Settings
from qa_dist.config.settings import build_config, parse_overrides
from qa_dist.config.site import Site, load_site
from qa_dist.control.reconcile import LaunchRequest, reconcile_sweep
from qa_dist.jobs.queue_snapshot import poll_runs
from qa_dist.jobs.schedulers import create_scheduler
from qa_dist.jobs.slurm.queue import get_cluster_options, run_slurm_command
from qa_dist.planning.grid import expand_grid
from qa_dist.storage import hold_lock
from qa_dist.sweep.run import Run
from qa_dist.sweep.sweep_directory import SweepDirectory

_GRID = {"base": "demo", "train": {"max_steps": 10, "precision": "fp16"}}
_ONE_SHORT_JOB = {"time_minutes": 10, "max_parallel": 1, "runs_per_gpu": 1, "retries": 1}
_MAX_POLL_SECONDS = 30  # frequent polls overload a controller


def run_command(options: Namespace) -> int:
    is_slurm = options.cluster == "slurm"
    settings = load_site(options.site).cluster | {"cluster.nodes": 2 if is_slurm else 1}
    settings |= parse_overrides(options.overrides)
    cluster = build_config(settings).cluster
    options.out.mkdir(parents=True, exist_ok=True)
    path = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-"), dir=options.out)).absolute()
    sweep = SweepDirectory(path)
    lock_file = path / ".test.lock"
    report_file = path / "node.txt"
    inspection = site_checks.format_node_inspection(lock_file, report_file)
    with hold_lock(lock_file):
        if not is_slurm:
            subprocess.run(inspection, shell=True)
        _submit_test_runs(
            sweep, options.cluster, settings | {"cluster.setup": [*cluster.setup, inspection]}
        )
        print(f"waiting for a short {options.cluster} job in {path}", flush=True)
        try:
            runs = _wait_for_test_runs(sweep, sends_requeue_signal=is_slurm)
        except KeyboardInterrupt:
            cancel_runs(sweep, "*")
            raise

    findings = _collect_findings(is_slurm, *runs)
    if report_file.exists():
        has_gpu = any(run.result and run.result.device != "cpu" for run in runs)
        findings |= site_checks.interpret_node_report(report_file.read_text(), has_gpu)
    if is_slurm:
        findings |= site_checks.check_submit_limit(cluster.max_queued)
    for check, (verdict, detail) in findings.items():
        print(f"{verdict:8} {check}: {detail}")
    return 1 if any(verdict == "FAILED" for verdict, _ in findings.values()) else 0


def _submit_test_runs(sweep: SweepDirectory, scheduler_name: str, settings: Settings) -> None:
    scheduler = create_scheduler(scheduler_name, sweep)
    backends = ["ddp", "deepspeed"] if find_spec("deepspeed") else ["ddp"]
    grid_file = sweep / "doctor.yaml"
    grid_file.write_text(yaml.safe_dump(_GRID | {"axes": {"train.backend": backends}}))
    overrides = settings | {f"cluster.{key}": value for key, value in _ONE_SHORT_JOB.items()}
    with contextlib.redirect_stdout(io.StringIO()):
        grid = expand_grid(str(grid_file), {}, overrides)
        reconcile_sweep(LaunchRequest(grid, plan_sweep(grid, Site(), scheduler)), scheduler)


def _wait_for_test_runs(sweep: SweepDirectory, sends_requeue_signal: bool) -> list[Run]:
    """Wait for the runs, and optionally send the first the signal that precedes a time limit."""
    started_at = time.monotonic()
    while True:
        runs = poll_runs(sweep)
        if not any(run.is_active for run in runs):
            return runs
        if sends_requeue_signal and runs[0].state == "running":
            time.sleep(1)  # every node's supervisor must have installed its handler
            assert runs[0].submission
            cluster_options = get_cluster_options(runs[0].submission.slurm_cluster)
            run_slurm_command("scancel", "--signal=USR2", *cluster_options, runs[0].job_id)
            sends_requeue_signal = False
            started_at = time.monotonic()
        now = time.monotonic()
        next_poll = now + min(1 + (now - started_at) / 30, _MAX_POLL_SECONDS)
        while time.monotonic() < next_poll:
            time.sleep(1)
            if sends_requeue_signal and runs[0].directory.attempts_directory.exists():
                break  # it has started, and must get the signal before it finishes


def _collect_findings(is_slurm: bool, ddp_run: Run, deepspeed_run: Run | None = None) -> Findings:
    result = ddp_run.result
    if result is None:
        detail = ddp_run.cause or ddp_run.state
        if not (ddp_run.progress and ddp_run.progress.starts):
            detail += "; do the nodes see this directory and QA_DIST_DATA?"
        return {"training": ("FAILED", detail)}
    findings = {
        "shared folder": ("ok", "the job read the data cache and wrote its result"),
        "GPUs": ("ok", result.device),
        "all-reduce": ("skipped", "one rank"),
        "fp16": ("ok", f"loss {result.final_loss:.2f} after {result.steps} steps"),
        "DeepSpeed": ("skipped", "not installed"),
    }
    if result.device == "cpu":
        findings["GPUs"] = (
            "warning",
            "none is usable, so runs would train on CPUs; check cluster.partition",
        )
    if result.world_size > 1:
        node_count = ddp_run.configuration.settings["cluster.nodes"]
        findings["all-reduce"] = "ok", f"{result.world_size} ranks on {node_count} nodes"
    if deepspeed_run and deepspeed_run.result:
        findings["DeepSpeed"] = "ok", "ZeRO 2"
    elif deepspeed_run:
        findings["DeepSpeed"] = "FAILED", deepspeed_run.cause
    if is_slurm and result.resumed_from_step:
        is_successor = ddp_run.submission and ddp_run.submission.inherited_failures
        method = "replaced by a new job" if is_successor else "requeued"
        detail = f"saved at step {result.resumed_from_step}, {method} and resumed"
        findings["requeue signal"] = "ok", detail
    elif is_slurm:
        findings["requeue signal"] = (
            "FAILED",
            "the run never saved on USR2; set cluster.time_minutes to cover a whole run",
        )
    return findings
