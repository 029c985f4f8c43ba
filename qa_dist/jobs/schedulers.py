"""The schedulers that `--cluster` can name. To add one, subclass Scheduler and list it here."""

from __future__ import annotations

from abc import ABC, abstractmethod
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:  # `--help` imports this module, and must stay fast
    from pathlib import Path
    from subprocess import Popen

    from qa_dist.config.schema import ClusterConfig
    from qa_dist.runs.footprint import Footprint
    from qa_dist.sweep.job_records import JobStatus, JobSubmission
    from qa_dist.sweep.run import Run
    from qa_dist.sweep.sweep_directory import SweepDirectory

SCHEDULERS = {
    "local": "qa_dist.jobs.local:LocalScheduler",
    "slurm": "qa_dist.jobs.slurm.scheduler:SlurmScheduler",
}


class JobRequest(NamedTuple):
    launch_id: str
    resources: dict[str, ClusterConfig]  # of each run to start, by directory name, in order
    footprints: dict[str, Footprint]  # of all the grid's runs, by directory name
    sweep_runs: list[Run]  # all of the grid's, including those that are finished or active
    variables: dict[str, str]  # for the jobs' environment


class Scheduler(ABC):
    """Its jobs each run a `Supervisor`. An instance reads its queue at most once."""

    name: str  # its key in SCHEDULERS
    max_poll_seconds: float  # between a waiting launcher's reads of the queue

    def __init__(self, sweep: SweepDirectory) -> None:
        self.sweep = sweep

    @abstractmethod
    def check_resources(self, resources: list[ClusterConfig], is_dry_run: bool) -> None:
        """Raise InputError for what this scheduler cannot provide."""

    @abstractmethod
    def count_packed_runs(self, cluster: ClusterConfig, footprint: Footprint) -> int:
        """Return how many such runs are expected to share a GPU."""

    @abstractmethod
    def plan_submissions(self, request: JobRequest) -> list[JobSubmission]:
        """Group the runs into jobs. It writes nothing, so it may still raise InputError."""

    @abstractmethod
    def submit_jobs(
        self, request: JobRequest, submissions: list[JobSubmission], is_attached: bool
    ) -> Popen[bytes] | None:
        """Submit the jobs, and return the process, if any, that an interrupted launcher stops."""

    @abstractmethod
    def get_job_status(self, submission: JobSubmission, job_index: int) -> JobStatus: ...

    @abstractmethod
    def get_job_log(self, submission: JobSubmission, job_index: int) -> Path: ...

    @abstractmethod
    def cancel_jobs(self, submission: JobSubmission, job_ids: list[str]) -> None:
        """Cancel these jobs, all of whose runs are already marked as cancelled."""

    def format_scripts(self, request: JobRequest, submissions: list[JobSubmission]) -> list[str]:
        """Return what `--dry-run` shows of the submissions."""
        return []


def create_scheduler(name: str, sweep: SweepDirectory) -> Scheduler:
    module_name, _, class_name = SCHEDULERS[name].partition(":")
    return getattr(import_module(module_name), class_name)(sweep)
