"""A run's state, as a pure function of what its files and its scheduler say."""

from dataclasses import dataclass
from typing import Literal, get_args

from qa_dist.sweep.job_records import AttemptResult, JobStatus

# In order of precedence: a configuration shows the first that any of its runs has.
State = Literal["failed", "running", "stopping", "queued", "cancelled", "stopped", "new", "done"]
STATES = get_args(State)
ACTIVE_STATES = ("running", "stopping", "queued")


@dataclass(frozen=True)
class RunFacts:
    is_finished: bool = False
    job: JobStatus | None = None  # None if the run was never submitted from this sweep
    last_outcome: AttemptResult | None = None  # of its attempts in that job
    failure_cause: str | None = None  # set once it has no retry left
    is_cancelled: bool = False
    is_aborted: bool = False


def classify_run_state(facts: RunFacts) -> tuple[State, str]:
    """Return the run's state and its cause."""
    job = facts.job
    last_outcome = facts.last_outcome
    if facts.is_finished:
        return "done", ""
    if job is None:
        return "new", ""
    if facts.failure_cause:
        return "failed", facts.failure_cause

    if job.phase == "stopping":
        return "stopping", ""
    if job.phase == "running" and last_outcome == "running":
        return ("stopping" if facts.is_cancelled else "running"), ""
    has_stopped_for_good = last_outcome == "stopped" and not job.can_requeue
    will_start = not (facts.is_cancelled or facts.is_aborted or has_stopped_for_good)
    if job.phase in ("pending", "running") and will_start:
        return "queued", job.reason

    if job.phase == "unsubmitted" and not (facts.is_cancelled or facts.last_outcome):
        return "new", ""
    if facts.is_cancelled or job.phase == "cancelled":
        return "cancelled", ""
    if facts.is_aborted:
        return "stopped", "the sweep was halted"
    if job.phase == "forgotten" and last_outcome in ("paused", "stopped"):
        return "cancelled", ""  # after it was requeued, which leaves no notice in its log
    if job.phase in ("ended", "forgotten") and last_outcome != "stopped":
        return "failed", job.reason
    return "stopped", job.reason if last_outcome == "running" else ""
