"""Which job was asked to train which run, and how each attempt ended.

A launcher writes a JobSubmission and assigns runs to it before it submits. Supervisors write
Attempts. Each file has one writer, so nodes need no locks for them.
"""

import itertools
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import Field

from qa_dist.runs.run_directory import RunDirectory
from qa_dist.storage import Record, RelativePath
from qa_dist.sweep.sweep_directory import SweepDirectory

# A deferred attempt ran out of GPU memory among packed runs, and is repeated with fewer of them.
AttemptResult = Literal["failed", "crashed", "deferred", "stopped", "paused", "finished", "running"]
_RESULTS_BY_SEVERITY = get_args(AttemptResult)

JobPhase = Literal[
    "pending",
    "running",
    "stopping",
    "cancelled",
    "unsubmitted",  # the scheduler refused it, or its submitter died
    "stopped",
    "ended",  # the scheduler still lists it, as ended
    "forgotten",  # it started, and the scheduler no longer lists it
]


@dataclass(frozen=True)
class JobStatus:
    phase: JobPhase
    reason: str = ""  # why it is pending, or how it ended
    can_requeue: bool = False  # whether it starts again after a signal, as on preemption

    @property
    def is_active(self) -> bool:
        return self.phase in ("pending", "running", "stopping")


class JobEnd(Record):
    """jobs/TOKEN.INDEX.ended: the last status of a job, so that results need no scheduler."""

    status: JobStatus


class JobSubmission(Record):
    """jobs/TOKEN.json: jobs submitted together, as a SLURM array or as one local supervisor."""

    token: RelativePath  # the launch id, a dash and a number
    scheduler: Annotated[str, Field(alias="cluster")]
    jobs: list[list[str]]  # each job's run directory names, in the order that they start
    retries: int
    max_concurrent_runs: Annotated[int, Field(alias="at_once")]  # in each job
    job_ids: list[str] = Field(default_factory=list)  # known after submission
    user: str = Field(default_factory=lambda: str(os.getuid()))  # a name or a numeric id
    submitted_at: float = 0  # only if a job submits it, which `status` cannot wait for
    slurm_cluster: str | None = None  # if it is not the login node's own
    # By run: the failures of a job that could not be requeued, and that this one replaces.
    inherited_failures: dict[str, int] = Field(default_factory=dict)
    refresh_after: list[str] = Field(default_factory=list)  # the runs whose end updates the tables

    @property
    def launch_id(self) -> str:
        return self.token.partition("-")[0]

    def find_failure_cause(self, run: RunDirectory, attempts: list["Attempt"]) -> str | None:
        return find_failure_cause(attempts, self.retries, self.inherited_failures.get(run.name, 0))

    def save(self, sweep: SweepDirectory) -> None:
        self.write(sweep.get_job_file(self.token, "json"))

    def assign_runs(self, sweep: SweepDirectory) -> None:
        self.save(sweep)
        for index, names in enumerate(self.jobs):
            for run in map(sweep.get_run, names):
                JobAssignment(token=self.token, index=index).write(run.assignment_file)


class JobAssignment(Record):
    """A run's job.json."""

    token: RelativePath
    index: int  # into the submission's jobs


class LatestRestart(Record):
    """jobs/TOKEN.INDEX.restart: it tells an earlier start of the job that it is superseded."""

    restart: int


class Attempt(Record):
    """A file under a run's attempts/: one node's view of one attempt at the run."""

    token: str
    restart: int  # of the job
    number: int  # within that restart
    node: int
    from_step: int
    outcome: AttemptResult = "running"
    cause: str = ""
    progressed: bool = False
    ended: float = 0

    def save(self, run: RunDirectory) -> None:
        name = f"{self.token}.{self.restart}.{self.number}.{self.node}.json"
        self.write(run.attempts_directory / name)

    def record_end(self, run: RunDirectory, outcome: AttemptResult, cause: str = "") -> None:
        self.outcome = outcome
        self.cause = cause
        self.ended = time.time()
        self.progressed = run.get_saved_step() > self.from_step
        self.save(run)


def read_submission(sweep: SweepDirectory, token: str) -> JobSubmission:
    return JobSubmission.read(sweep.get_job_file(token, "json"))


def list_submissions(sweep: SweepDirectory) -> list[JobSubmission]:
    submissions = map(JobSubmission.read_if_valid, sweep.list_job_files("json"))
    return list(filter(None, submissions))


def get_job_end_file(sweep: SweepDirectory, submission: JobSubmission, job_index: int) -> Path:
    return sweep.get_job_file(f"{submission.token}.{job_index}", "ended")


def record_job_end(
    sweep: SweepDirectory, submission: JobSubmission, job_index: int, status: JobStatus
) -> None:
    """Record `status`, unless the sweep is read-only or the job may yet be submitted."""
    path = get_job_end_file(sweep, submission, job_index)
    is_new = JobEnd.read_if_valid(path) != JobEnd(status=status)
    if is_new and submission.job_ids and os.access(path.parent, os.W_OK):
        JobEnd(status=status).write(path)


def read_job_status(sweep: SweepDirectory, submission: JobSubmission, job_index: int) -> JobStatus:
    """Return the job's recorded end or, if it has none, assume that it is running."""
    end = JobEnd.read_if_valid(get_job_end_file(sweep, submission, job_index))
    return end.status if end else JobStatus("running" if submission.job_ids else "unsubmitted")


def read_failure_cause(sweep: SweepDirectory, run: RunDirectory) -> str | None:
    """Return the error with which the run has used up its retries, if it has."""
    if assignment := read_assignment(run):
        path = sweep.get_job_file(assignment.token, "json")
        if submission := JobSubmission.read_if_valid(path):
            return submission.find_failure_cause(run, read_attempts(run, submission.token))
    return None


def read_assignment(run: RunDirectory) -> JobAssignment | None:
    return JobAssignment.read_if_valid(run.assignment_file)


def get_abort_file(sweep: SweepDirectory, submission: JobSubmission) -> Path:
    """Return the file whose presence keeps the launch's remaining runs from starting."""
    return sweep.get_job_file(submission.launch_id, "halted")


def read_attempts(run: RunDirectory, token: str) -> list[Attempt]:
    """Return one node's view of each attempt, oldest first.

    The most severe view counts, and of those the earliest, because one rank's death makes the
    others fail too.
    """
    files = run.attempts_directory.glob(f"{token}.*.json")
    views = [view for view in map(Attempt.read_if_valid, files) if view]
    views.sort(key=lambda view: (_RESULTS_BY_SEVERITY.index(view.outcome), view.ended))
    views.sort(key=_get_attempt_key)
    return [next(group) for _, group in itertools.groupby(views, _get_attempt_key)]


def _get_attempt_key(attempt: Attempt) -> tuple[int, int]:
    return attempt.restart, attempt.number


def count_failures(attempts: list[Attempt], inherited_count: int = 0) -> int:
    """Count the failures since the last attempt that reached a new checkpoint."""
    failure_count = inherited_count
    for attempt in attempts:
        if attempt.progressed:
            failure_count = 0
        has_stalled = attempt.outcome == "paused" and not attempt.progressed
        if attempt.outcome == "crashed" or has_stalled:
            failure_count += 1
    return failure_count


def find_failure_cause(
    attempts: list[Attempt], retries: int, inherited_count: int = 0
) -> str | None:
    """Return why the run is not retried, or None if it is."""
    for attempt in attempts:
        if attempt.outcome == "failed":
            return attempt.cause
    if attempts and count_failures(attempts, inherited_count) > retries:
        return attempts[-1].cause or "no progress within the time limit; raise cluster.time_minutes"
    return None


def should_schedule_run(
    sweep: SweepDirectory, submission: JobSubmission, run: RunDirectory
) -> bool:
    """Return whether this submission should still train this run."""
    assignment = read_assignment(run)
    return (
        not run.is_finished
        and assignment is not None
        and assignment.token == submission.token
        and not run.cancel_marker.exists()
        and not get_abort_file(sweep, submission).exists()
        and not submission.find_failure_cause(run, read_attempts(run, submission.token))
    )
