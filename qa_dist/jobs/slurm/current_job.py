"""The SLURM job that this process runs in, as the controller sees it."""

import os
import re
from dataclasses import dataclass

from qa_dist.errors import RunError
from qa_dist.jobs.slurm.queue import run_slurm_command

HEAD_ADDRESS_VARIABLE = "QA_DIST_HEAD_ADDRESS"
RETRIES = 5  # of a request to a busy controller
JOB_INDEX = int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))
RESTART_COUNT = int(os.environ.get("SLURM_RESTART_COUNT", 0))


@dataclass(frozen=True)
class CurrentJob:
    id: str
    is_running: bool
    is_preempted: bool  # also during the grace time, when it is still running
    is_superseded: bool  # SLURM has requeued it since this process started
    can_requeue: bool

    def try_requeue(self) -> bool:
        """Requeue the job, and return False if the site does not allow that."""
        if not (self.is_running and self.can_requeue):
            return False
        try:
            run_slurm_command("scontrol", "requeue", self.id, retries=RETRIES)
        except RunError:
            return False
        return True


def read_current_job() -> CurrentJob:
    # An array's last element has the array's own id, which would name all the elements.
    job_id = os.environ["SLURM_JOB_ID"]
    if array_id := os.environ.get("SLURM_ARRAY_JOB_ID"):
        job_id = f"{array_id}_{JOB_INDEX}"
    fields = _show_entity("job", job_id)
    return CurrentJob(
        id=job_id,
        is_running=fields["JobState"] == "RUNNING",
        is_preempted=fields.get("PreemptTime", "None") != "None",
        is_superseded=int(fields["Restarts"]) > RESTART_COUNT,
        can_requeue=fields["Requeue"] == "1",
    )


def find_head_address() -> str:
    """Return the NodeAddr of the job's first node, whose NodeName need not resolve."""
    nodes = run_slurm_command("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"])
    return _show_entity("node", nodes.split()[0])["NodeAddr"]


def _show_entity(kind: str, name: str) -> dict[str, str]:
    text = run_slurm_command("scontrol", "--oneliner", "show", kind, name, retries=RETRIES)
    # The first occurrence counts, because a later value, such as a path, may contain "Key=".
    return dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", text)))


if __name__ == "__main__":
    print(find_head_address())
