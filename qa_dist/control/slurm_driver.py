"""What runs inside a SLURM job: a supervisor on each node, and then the decision to requeue.

    python -m qa_dist.control.slurm_driver SWEEP_DIR TOKEN SRUN_STATUS

That decision is the batch script's last line. So it is made once, after every node has saved or
died, and whether or not a launcher is alive.
"""

import os
import secrets
import sys
import time
from pathlib import Path

import submitit

from qa_dist.control.advance import RunEndHandler, end_job
from qa_dist.control.fail_fast import abort_on_repeated_failure
from qa_dist.errors import InputError
from qa_dist.jobs.ranks import Node
from qa_dist.jobs.schedulers import JobRequest
from qa_dist.jobs.slurm.current_job import (
    HEAD_ADDRESS_VARIABLE,
    JOB_INDEX,
    RESTART_COUNT,
    read_current_job,
)
from qa_dist.jobs.slurm.queue import JOB_PREFIX, run_slurm_command
from qa_dist.jobs.slurm.scheduler import SlurmScheduler
from qa_dist.jobs.slurm.submission import submit_array
from qa_dist.jobs.snapshot import SNAPSHOT_VARIABLES
from qa_dist.jobs.supervisor import Supervisor
from qa_dist.runs.footprint import estimate_footprint
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.signals import StopRequest
from qa_dist.storage import read_last_line
from qa_dist.sweep import job_records
from qa_dist.sweep.job_records import Attempt, JobSubmission, should_schedule_run
from qa_dist.sweep.sweep_directory import SweepDirectory


def supervise_node(sweep_path: str, token: str) -> None:
    stop = StopRequest()  # replaces submitit's handlers, which requeue before any rank has saved
    sweep = SweepDirectory(Path(sweep_path))
    job = submitit.JobEnvironment()
    node = Node(job.node, job.num_nodes, os.environ.get(HEAD_ADDRESS_VARIABLE, ""), RESTART_COUNT)
    submission = job_records.read_submission(sweep, token)
    supervisor = Supervisor(sweep, submission, JOB_INDEX, node, stop)
    supervisor.supervise_runs(handler := RunEndHandler(sweep, submission))
    if not stop.signal:
        handler.wait_for_tables()
    if node.count > 1 and stop.signal and supervisor.last_outcome not in ("paused", "stopped"):
        sys.exit(1)  # the signal came between two runs; another node may be waiting in the next


def requeue_or_finalize_job(
    sweep: SweepDirectory, submission: JobSubmission, has_step_failed: bool
) -> int:
    """Requeue the job if it has work left. Returns the job's exit status."""
    job = read_current_job()
    if job.is_superseded or not (job.is_running or job.is_preempted):
        return 1  # SLURM has requeued it, or it was cancelled, which a requeue would undo
    runs = [sweep.get_run(name) for name in submission.jobs[JOB_INDEX]]
    last_attempts = {
        run: attempt
        for run in runs
        for attempt in job_records.read_attempts(run, submission.token)
        if attempt.restart == RESTART_COUNT
    }
    if has_step_failed and not job.is_preempted:
        _record_supervisor_crash(sweep, submission, runs, last_attempts)
    if not all(run.is_finished for run in runs):
        abort_on_repeated_failure(sweep, submission)

    pending_runs = [run for run in runs if should_schedule_run(sweep, submission, run)]
    outcomes = [last_attempts[run].outcome for run in pending_runs if run in last_attempts]
    # SIGTERM from a user stops runs for good, but it also announces a preemption's grace time.
    if pending_runs and (job.is_preempted or "stopped" not in outcomes):
        if job.try_requeue() or read_current_job().is_superseded:
            return 0
        try:
            _submit_successor(sweep, submission, pending_runs)
            return 0
        except InputError as error:
            print(f"error: this job could not be requeued or replaced: {error}", file=sys.stderr)
    if job_records.get_abort_file(sweep, submission).exists():
        run_slurm_command("scancel", "--state=PENDING", f"--name={JOB_PREFIX}{submission.token}")
    end_job(sweep, submission, JOB_INDEX)
    return 0 if all(run.is_finished for run in runs) else 1


def _submit_successor(
    sweep: SweepDirectory, submission: JobSubmission, runs: list[RunDirectory]
) -> None:
    """Submit a job in place of a requeue. It inherits the failures, so retries stay bounded."""
    failures = {
        run.name: job_records.count_failures(
            job_records.read_attempts(run, submission.token),
            submission.inherited_failures.get(run.name, 0),
        )
        for run in runs
    }
    successor = submission.model_copy(
        update={
            "token": f"{submission.launch_id}-{secrets.token_hex(3)}",
            "jobs": [list(failures)],
            "job_ids": [],
            "inherited_failures": failures,
        }
    )
    request = JobRequest(
        launch_id=submission.launch_id,
        resources={run.name: run.read_config().cluster for run in runs},
        footprints={run.name: estimate_footprint(run.read_spec()) for run in runs},
        sweep_runs=[],
        variables={name: os.environ[name] for name in SNAPSHOT_VARIABLES},
    )
    successor.submitted_at = time.time()
    successor.assign_runs(sweep)
    successor.job_ids = submit_array(sweep, request, successor, earlier_ids=[])
    successor.save(sweep)


def _record_supervisor_crash(
    sweep: SweepDirectory,
    submission: JobSubmission,
    runs: list[RunDirectory],
    last_attempts: dict[RunDirectory, Attempt],
) -> None:
    """Count it against the runs that had started or, if none had, against all."""
    log_file = SlurmScheduler(sweep).get_job_log(submission, JOB_INDEX)
    for run in last_attempts or runs:
        attempt = last_attempts.get(run) or Attempt(
            token=submission.token,
            restart=RESTART_COUNT,
            number=0,
            node=0,
            from_step=run.get_saved_step(),
        )
        # When one node's supervisor dies, srun sends the others SIGTERM, and their runs stop.
        if should_schedule_run(sweep, submission, run) and attempt.outcome in (
            "running",
            "stopped",
        ):
            cause = f"the job's supervisor died: {read_last_line(log_file)}"
            attempt.record_end(run, "crashed", cause)


if __name__ == "__main__":
    sweep = SweepDirectory(Path(sys.argv[1]))
    submission = job_records.read_submission(sweep, sys.argv[2])
    sys.exit(requeue_or_finalize_job(sweep, submission, has_step_failed=sys.argv[3] != "0"))
