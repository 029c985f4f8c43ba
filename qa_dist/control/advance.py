"""Update a sweep's outputs when a job ends. The job does it, and so does a waiting launcher."""

import subprocess
import sys

from qa_dist.jobs.queue_snapshot import poll_runs
from qa_dist.results.leaderboard import Leaderboard, refresh_leaderboard
from qa_dist.storage import get_last_line
from qa_dist.sweep.sweep_directory import STUDY_FILE, SweepDirectory


def finalize_sweep_if_inactive(sweep: SweepDirectory) -> tuple[Leaderboard, bool]:
    """Refresh the leaderboard and, if no run is active, the report.

    Returns the leaderboard, and False if the report could not be built.
    """
    has_succeeded = True
    with sweep.hold_lock("closing"):
        poll_runs(sweep)
        leaderboard = refresh_leaderboard(sweep)
        report = sweep / "report.html"
        inputs = [*sweep.path.glob("*.csv"), *sweep.path.glob(STUDY_FILE)]
        changed_at = max(path.stat().st_mtime_ns for path in inputs)
        is_current = report.exists() and report.stat().st_mtime_ns >= changed_at
        if not is_current and not any(run.is_active for run in leaderboard.runs):
            # In a subprocess, so that a failure to draw it cannot fail the job.
            command = [sys.executable, "-m", "qa_dist", "report", str(sweep.path)]
            process = subprocess.run(command, capture_output=True, text=True)
            if process.returncode:
                cause = get_last_line(process.stderr).removeprefix("error: ")
                print(f"report.html could not be built: {cause}", file=sys.stderr)
                has_succeeded = False
    return leaderboard, has_succeeded
