"""Ask SLURM about its queue.

One `squeue` call answers for every job, and the sweep's own records explain those that have left
it. Accounting only refines the cause; submitit's view is not used, as it is wrong after a requeue.
"""

import re
import shutil
import subprocess
import time
from dataclasses import dataclass

from qa_dist.errors import RunError
from qa_dist.jobs.slurm.environment import get_query_environment

JOB_PREFIX = "qa-"
_ENDED_STATES = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
_ENDED_STATES |= {"OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
_RETRY_DELAY_SECONDS = 5


@dataclass(frozen=True)
class QueuedJob:
    id: str
    state: str
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED_STATES


def run_slurm_command(*command: str, retries: int = 0) -> str:
    """Run a SLURM client and return its output. `retries` is for a controller that times out."""
    if not shutil.which(command[0]):
        raise RunError(f"this sweep has SLURM jobs, but {command[0]} is not on PATH")
    process = subprocess.run(command, capture_output=True, text=True, env=get_query_environment())
    if process.returncode and retries:
        time.sleep(_RETRY_DELAY_SECONDS)
        return run_slurm_command(*command, retries=retries - 1)
    if process.returncode:
        raise RunError(f"{command[0]} failed: {' '.join(process.stderr.split())}")
    return process.stdout


def get_cluster_options(slurm_cluster: str | None) -> list[str]:
    return [f"--clusters={slurm_cluster}"] if slurm_cluster else []


def count_user_jobs(user: str, slurm_cluster: str | None) -> int:
    """Count the user's pending and running jobs of any kind, as a site's submit limit does."""
    options = "--noheader", "--all", "--array", "--format=%i|", f"--user={user}"
    return run_slurm_command("squeue", *options, *get_cluster_options(slurm_cluster)).count("|")


def read_final_states(job_ids: list[str], slurm_cluster: str | None) -> dict[str, str]:
    """Return each job's final state from `sacct`, by job id, or none without accounting."""
    array_ids = ",".join(sorted({job_id.partition("_")[0] for job_id in job_ids}))
    options = "--noheader", "--allocations", "--parsable2", "--format=JobID,State"
    try:
        listing = run_slurm_command(
            "sacct", *options, f"--jobs={array_ids}", *get_cluster_options(slurm_cluster)
        )
    except RunError:
        return {}
    return dict(re.findall(r"^(\S+)\|([A-Z_]+)", listing, re.MULTILINE))


def read_queue(
    user: str, slurm_cluster: str | None = None, retries: int = 0
) -> dict[tuple[str, int], QueuedJob]:
    """Return our jobs by token and array index. They are found by name, since ids get reused."""
    listing = run_slurm_command(
        *("squeue", "--noheader", "--all", "--array", "--states=all", "--format=%i|%K|%T|%r|%j"),
        f"--user={user}",
        *get_cluster_options(slurm_cluster),
        retries=retries,
    )
    queue = {}
    for line in listing.splitlines():
        if line.count("|") < 4:  # with --clusters, a line names the cluster
            continue
        job_id, indices, state, reason, name = line.split("|", 4)
        if name.startswith(JOB_PREFIX):
            for index in _parse_array_indices(indices):
                queue[name.removeprefix(JOB_PREFIX), index] = QueuedJob(job_id, state, reason)
    return queue


def _parse_array_indices(text: str) -> list[int]:
    """Parse `N/A` for a plain job, or a range such as `2-5,7%4` for an array's elements."""
    if not text[:1].isdigit():
        return [0]
    indices: list[int] = []
    for part in text.partition("%")[0].split(","):
        # A part may have a step, as in `1-13:2`, and the last of a long list ends in dots.
        if match := re.fullmatch(r"(\d+)(?:-(\d+))?(?::(\d+))?", part):
            first, last, step = match.groups()
            indices += range(int(first), int(last or first) + 1, int(step or 1))
    return indices
