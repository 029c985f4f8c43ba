"""Run jobs as SLURM job arrays. submitit is imported only to submit, to keep `status` fast."""

import math
import os
import re
import shutil
import time
from collections import defaultdict
from contextlib import suppress
from functools import cache
from pathlib import Path

from qa_dist.config.schema import ClusterConfig
from qa_dist.config.snapshots import is_running_from_snapshot
from qa_dist.errors import InputError, RunError
from qa_dist.jobs.schedulers import JobRequest, Scheduler
from qa_dist.jobs.slurm.queue import (
    count_user_jobs,
    get_cluster_options,
    read_final_states,
    read_queue,
    run_slurm_command,
)
from qa_dist.jobs.slurm.resources import (
    check_sbatch_options,
    count_runs_per_job,
    get_rank_gb,
    get_slurm_cluster,
)
from qa_dist.runs.footprint import Footprint
from qa_dist.storage import read_last_line
from qa_dist.sweep.job_records import JobPhase, JobStatus, JobSubmission
from qa_dist.sweep.sweep_directory import SweepDirectory

_PHASES: dict[str, JobPhase] = {
    "RUNNING": "running",
    "COMPLETING": "stopping",
    "CANCELLED": "cancelled",
}
_SUBMISSION_SECONDS = 60
_JOB_WAIT_SECONDS = 600  # for a place in the queue, when a job submits a study's next round
_FAILED_STATES = ("BOOT_FAIL", "DEADLINE", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT")


class SlurmScheduler(Scheduler):
    name = "slurm"
    max_poll_seconds = 30  # frequent polls overload the controller

    def __init__(self, sweep: SweepDirectory) -> None:
        super().__init__(sweep)
        self._get_queue = cache(read_queue)
        self._final_states: dict[str, dict[str, str]] = {}  # by token and job id

    def check_resources(self, resources: list[ClusterConfig], is_dry_run: bool) -> None:
        if not is_dry_run and not shutil.which("sbatch"):
            raise InputError("--cluster slurm needs sbatch on PATH; is this a login node?")
        if re.search(r"[%\\\n]", path := str(self.sweep.path)):
            raise InputError(f"--out {path!r}: SLURM cannot log to a path with % or \\")
        for cluster in resources:
            check_sbatch_options(cluster)

    def count_packed_runs(self, cluster: ClusterConfig, footprint: Footprint) -> int:
        return count_runs_per_job(cluster, footprint)

    def plan_submissions(self, request: JobRequest) -> list[JobSubmission]:
        """Group runs by their resources, pack them into jobs, and split those into arrays."""
        groups = defaultdict(list)
        for name, cluster in request.resources.items():
            footprint = request.footprints[name]
            runs_per_job = count_runs_per_job(cluster, footprint)
            groups[cluster, get_rank_gb(cluster, footprint), runs_per_job].append(name)

        submissions: list[JobSubmission] = []
        for (cluster, _, runs_per_job), names in groups.items():
            job_count = _limit_jobs(cluster, math.ceil(len(names) / runs_per_job), len(groups))
            jobs = [names[index::job_count] for index in range(job_count)]
            for first in range(0, job_count, cluster.max_array_size):
                array = jobs[first : first + cluster.max_array_size]
                submission = JobSubmission(
                    token=f"{request.launch_id}-{len(submissions)}",
                    scheduler=self.name,
                    jobs=array,
                    retries=cluster.retries,
                    max_concurrent_runs=min(runs_per_job, len(array[0])),
                    slurm_cluster=get_slurm_cluster(cluster),
                )
                submissions.append(submission)
        return submissions

    def submit_jobs(
        self, request: JobRequest, submissions: list[JobSubmission], is_attached: bool
    ) -> None:
        earlier_ids = _list_queued_job_ids(request)
        for submission in submissions:
            self._submit_within_limit(request, submission, earlier_ids)
            earlier_ids = submission.job_ids
        array_ids = (submission.job_ids[0].partition("_")[0] for submission in submissions)
        print("submitted job", ", ".join(array_ids))

    def _submit_within_limit(
        self, request: JobRequest, submission: JobSubmission, earlier_ids: list[str]
    ) -> None:
        """Submit an array, halving its job count for as long as the submit limit refuses it."""
        from qa_dist.jobs.slurm.submission import SubmitLimitError, submit_array

        max_queued = request.resources[submission.jobs[0][0]].max_queued
        deadline = time.monotonic() + _JOB_WAIT_SECONDS
        while True:
            submission.assign_runs(self.sweep)
            try:
                if (
                    max_queued
                    and count_user_jobs(submission.user, submission.slurm_cluster) >= max_queued
                ):
                    raise SubmitLimitError(f"cluster.max_queued={max_queued} jobs are queued")
                submission.job_ids = submit_array(self.sweep, request, submission, earlier_ids)
                submission.save(self.sweep)
                return
            except SubmitLimitError as error:
                if len(submission.jobs) == 1:
                    if is_running_from_snapshot() and time.monotonic() > deadline:
                        raise  # this job itself may be the one that fills the queue
                    print(f"{error}; waiting for one of your jobs to end", flush=True)
                    time.sleep(self.max_poll_seconds)
                names = [name for job in submission.jobs for name in job]
                job_count = math.ceil(len(submission.jobs) / 2)
                submission.jobs = [names[index::job_count] for index in range(job_count)]

    def format_scripts(self, request: JobRequest, submissions: list[JobSubmission]) -> list[str]:
        from qa_dist.jobs.slurm.submission import create_executor

        return [
            create_executor(self.sweep, request, submission).format_script(len(submission.jobs))
            for submission in submissions
        ]

    def get_job_status(self, submission: JobSubmission, job_index: int) -> JobStatus:
        job = self._get_queue(submission.user, submission.slurm_cluster).get(
            (submission.token, job_index)
        )
        if job and job.state in _PHASES:
            return JobStatus(_PHASES[job.state], can_requeue=True)
        if job and not job.has_ended:
            reason = job.reason if job.state == "PENDING" else ""
            return JobStatus("pending", reason, can_requeue=True)
        if not job and time.time() - submission.submitted_at < _SUBMISSION_SECONDS:
            return JobStatus("pending", can_requeue=True)  # the queue snapshot may predate it
        if not submission.job_ids:
            return JobStatus("unsubmitted")
        log_file = self.get_job_log(submission, job_index)
        if job:
            return JobStatus("ended", _describe_job_exit(job.state, log_file))
        if submission.token not in self._final_states:
            states = read_final_states(submission.job_ids, submission.slurm_cluster)
            self._final_states[submission.token] = states
        state = self._final_states[submission.token].get(submission.job_ids[job_index])
        if state in _FAILED_STATES:
            return JobStatus("ended", _describe_job_exit(state, log_file))
        return _infer_job_exit_state(log_file)

    def get_job_log(self, submission: JobSubmission, job_index: int) -> Path:
        job_id = submission.job_ids[job_index] if submission.job_ids else "unsubmitted"
        return self.sweep.get_job_file(submission.token, "slurm") / f"{job_id}_0_log.out"

    def cancel_jobs(self, submission: JobSubmission, job_ids: list[str]) -> None:
        run_slurm_command("scancel", *get_cluster_options(submission.slurm_cluster), *job_ids)


def _list_queued_job_ids(request: JobRequest) -> list[str]:
    job_ids = {
        run.job_id
        for run in request.sweep_runs
        if run.is_active and run.submission and run.submission.scheduler == "slurm"
    }
    return sorted(job_ids - {""})


def _limit_jobs(cluster: ClusterConfig, job_count: int, group_count: int) -> int:
    """Return how many jobs to submit. Under `max_queued` each takes more runs, so none waits."""
    if not cluster.max_queued:
        return job_count
    queued_count = 0
    with suppress(RunError):  # a dry run may be on a machine without SLURM
        queued_count = count_user_jobs(str(os.getuid()), get_slurm_cluster(cluster))
    return min(job_count, max(1, (cluster.max_queued - queued_count) // group_count))


def _infer_job_exit_state(log_file: Path) -> JobStatus:
    """Infer from its log how a job ended that SLURM has forgotten."""
    if not log_file.exists():  # it never started
        return JobStatus("cancelled")
    log_text = log_file.read_text(errors="replace")
    reasons = re.findall(r"CANCELLED AT \S+( DUE TO [A-Z ]+)?", log_text)
    if not reasons:
        return JobStatus("forgotten", _describe_job_exit("unexpectedly", log_file))
    if last_reason := reasons[-1].strip():
        return JobStatus("forgotten", _describe_job_exit(last_reason, log_file))
    return JobStatus("cancelled")  # by a user, since SLURM gives no reason


def _describe_job_exit(state: str, log_file: Path) -> str:
    if last_line := read_last_line(log_file):
        return f"the job ended ({state}): {last_line}"
    return f"the job ended ({state})"
