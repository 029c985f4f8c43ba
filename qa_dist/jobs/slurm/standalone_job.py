"""The two halves of slurm/train.sbatch, which trains one run under `accelerate launch`.

python -m qa_dist.jobs.slurm.standalone_job launch RUN_DIR [ARGUMENT ...]    on each node
python -m qa_dist.jobs.slurm.standalone_job requeue RUN_DIR STARTED_AT       once, at the end
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from qa_dist.jobs.devices import list_visible_gpus
from qa_dist.jobs.slurm.current_job import find_head_address, read_current_job
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.signals import StopRequest


def launch_ranks(run: RunDirectory, arguments: list[str]) -> int:
    """Run this node's ranks, and forward the time limit's warning, which cgroups keep from them."""
    node_count = int(os.environ["SLURM_JOB_NUM_NODES"])
    command = [
        *("accelerate", "launch", "--multi_gpu", "--num_machines", node_count),
        *("--num_processes", node_count * max(len(list_visible_gpus()), 1)),
        *("--machine_rank", os.environ["SLURM_NODEID"], "--main_process_ip", find_head_address()),
        *("--main_process_port", 15_000 + int(os.environ["SLURM_JOB_ID"]) % 15_000),
        *("--mixed_precision", "no", "--dynamo_backend", "no"),  # train.precision decides
        *("--module", "qa_dist.train", "--out", run.path, *arguments),
    ]
    # The launcher and the starting ranks inherit this, or the warning would kill them.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    launcher = subprocess.Popen(list(map(str, command)))
    stop = StopRequest()
    while launcher.poll() is None:
        if stop.signal == signal.SIGUSR2:  # repeated, in case a rank has no handler yet
            with suppress(psutil.NoSuchProcess):
                for rank in psutil.Process(launcher.pid).children():
                    rank.send_signal(signal.SIGUSR2)
        time.sleep(0.5)
    return launcher.returncode


def requeue_if_paused(run: RunDirectory, started_at: float) -> None:
    job = read_current_job()
    progress_file = run.progress_file
    is_current = progress_file.exists() and progress_file.stat().st_mtime >= started_at
    is_paused = is_current and run.read_progress().stopped_by == "SIGUSR2"
    should_continue = (is_paused or job.is_preempted) and not run.is_finished
    if should_continue and not job.is_superseded and not job.try_requeue():
        print("this site does not requeue the job; submit it again to resume", file=sys.stderr)


if __name__ == "__main__":
    action = sys.argv[1]
    run = RunDirectory(Path(sys.argv[2]).expanduser())
    if action == "launch":
        sys.exit(launch_ranks(run, sys.argv[3:]))
    requeue_if_paused(run, float(sys.argv[3]))
