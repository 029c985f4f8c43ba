"""The process of a job on this machine.

python -m qa_dist.control.local_driver SWEEP_DIR TOKEN [LAUNCHER_PID]
"""

import sys
from pathlib import Path

from qa_dist.control.advance import RunEndHandler, end_job
from qa_dist.errors import RunError
from qa_dist.jobs.ranks import Node
from qa_dist.jobs.supervisor import Supervisor
from qa_dist.runs.signals import StopRequest
from qa_dist.sweep.job_records import read_submission
from qa_dist.sweep.sweep_directory import SweepDirectory


def supervise_job(sweep: SweepDirectory, token: str, launcher_pid: int | None) -> None:
    stop = StopRequest(launcher_pid)
    submission = read_submission(sweep, token)
    Supervisor(sweep, submission, 0, Node(), stop).supervise_runs(
        on_run_end=RunEndHandler(sweep, submission),
        on_stop=sweep.get_job_file(token, "stopping").touch,
    )
    if stop.signal or not launcher_pid:  # otherwise the waiting launcher advances the sweep
        end_job(sweep, submission, 0, may_submit=not stop.signal)


if __name__ == "__main__":
    launcher_pid = int(sys.argv[3]) if len(sys.argv) > 3 else None
    try:
        supervise_job(SweepDirectory(Path(sys.argv[1])), sys.argv[2], launcher_pid)
    except RunError as error:
        sys.exit(f"error: {error}")
