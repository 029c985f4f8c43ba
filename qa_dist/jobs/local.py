"""Run jobs on this machine, under a supervisor process of their own."""

import fcntl
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from qa_dist.config.schema import ClusterConfig
from qa_dist.errors import InputError
from qa_dist.jobs.cuda_driver import describe_visible_gpus
from qa_dist.jobs.devices import count_runs_per_gpu, list_visible_gpus
from qa_dist.jobs.schedulers import JobRequest, Scheduler
from qa_dist.runs.footprint import Footprint
from qa_dist.runs.process import count_available_cores
from qa_dist.runs.signals import defer_signals
from qa_dist.sweep.job_records import JobStatus, JobSubmission

_DRIVER_MODULE = "qa_dist.control.local_driver"
_SPARE_BYTES_PER_RUN = 1 << 30
_MIN_FREE_BYTES = 1 << 20


class LocalScheduler(Scheduler):
    name = "local"
    max_poll_seconds = 1

    def check_resources(self, resources: list[ClusterConfig], is_dry_run: bool) -> None:
        gpu_count = len(list_visible_gpus())
        for cluster in resources:
            if cluster.nodes > 1:
                raise InputError(
                    f"cluster.nodes={cluster.nodes} needs --cluster slurm, or cluster.nodes=1"
                )
            if cluster.gpus_per_node and 0 < gpu_count < cluster.ranks_per_node:
                raise InputError(
                    f"{cluster.ranks_per_node} ranks need a GPU each, but this machine shows "
                    f"{gpu_count}; lower cluster.gpus_per_node, or set it to 0 for CPUs"
                )

    def count_packed_runs(self, cluster: ClusterConfig, footprint: Footprint) -> int:
        if cluster.runs_per_gpu != "auto":
            return cluster.runs_per_gpu
        if not cluster.packs_automatically:
            return 1
        return count_runs_per_gpu(
            describe_visible_gpus(), count_available_cores(), footprint.gpu_bytes
        )

    def plan_submissions(self, request: JobRequest) -> list[JobSubmission]:
        cluster = next(iter(request.resources.values()))
        is_on_gpu = bool(cluster.gpus_per_node and list_visible_gpus())
        rank_bytes = max(item.get_host_bytes(is_on_gpu) for item in request.footprints.values())
        run_bytes = rank_bytes * cluster.ranks_per_node + _SPARE_BYTES_PER_RUN
        memory_limit = max(1, psutil.virtual_memory().total // run_bytes)
        # From the whole grid: it sets each run's thread count, which a resume must not change.
        max_concurrent_runs = min(cluster.max_parallel or memory_limit, len(request.sweep_runs))
        submission = JobSubmission(
            token=f"{request.launch_id}-0",
            scheduler=self.name,
            jobs=[list(request.resources)],
            retries=cluster.retries,
            max_concurrent_runs=max_concurrent_runs,
        )
        return [submission]

    def submit_jobs(
        self, request: JobRequest, submissions: list[JobSubmission], is_attached: bool
    ) -> subprocess.Popen[bytes]:
        """Start the supervisor. An attached one saves and stops when this process ends."""
        [submission] = submissions
        submission.assign_runs(self.sweep)
        command = [sys.executable, "-m", _DRIVER_MODULE, str(self.sweep.path), submission.token]
        if is_attached:
            command.append(str(os.getpid()))
        # The supervisor inherits the lock, which therefore shows whether it is alive.
        with (
            self.sweep.get_job_file(submission.token, "lock").open("a") as lock,
            self.get_job_log(submission, 0).open("a") as log,
            defer_signals(),
        ):
            with suppress(OSError):  # the file system has no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            supervisor = subprocess.Popen(
                command,
                env=os.environ | request.variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
        submission.job_ids = [str(supervisor.pid)]
        submission.save(self.sweep)
        return supervisor

    def get_job_status(self, submission: JobSubmission, job_index: int) -> JobStatus:
        if not self._is_supervisor_alive(submission):
            is_disk_full = shutil.disk_usage(self.sweep.path).free < _MIN_FREE_BYTES
            return JobStatus("stopped", "the disk is full" if is_disk_full else "it was killed")
        is_stopping = self.sweep.get_job_file(submission.token, "stopping").exists()
        return JobStatus("stopping" if is_stopping else "running")

    def get_job_log(self, submission: JobSubmission, job_index: int) -> Path:
        return self.sweep.get_job_file(submission.token, "log")

    def cancel_jobs(self, submission: JobSubmission, job_ids: list[str]) -> None:
        """Do nothing, since a supervisor exits by itself once its runs are cancelled."""

    def _is_supervisor_alive(self, submission: JobSubmission) -> bool:
        try:
            with self.sweep.get_job_file(submission.token, "lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        except OSError:  # the file system has no locks
            with suppress(psutil.Error, IndexError):
                return submission.token in psutil.Process(int(submission.job_ids[0])).cmdline()
        return False
