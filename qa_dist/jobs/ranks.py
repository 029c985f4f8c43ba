"""The processes of one run on one node."""

import os
import signal
import subprocess
import sys
from dataclasses import dataclass

from qa_dist.config.schema import ClusterConfig
from qa_dist.runs.mps_clients import kill_process_tree
from qa_dist.runs.process import find_free_port
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.signals import ExitStatus, defer_signals
from qa_dist.storage import hash_value, read_last_line
from qa_dist.sweep.job_records import Attempt, AttemptResult

_OUTCOMES: dict[int | None, AttemptResult] = {
    ExitStatus.FINISHED: "finished",
    ExitStatus.PAUSED: "paused",
    ExitStatus.STOPPED: "stopped",
}
_ERROR_OUTCOMES: dict[int, AttemptResult] = {
    ExitStatus.FAILED: "failed",
    ExitStatus.BAD_INPUT: "failed",
    ExitStatus.OUT_OF_MEMORY: "deferred",
}
_LAUNCHER_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
)


@dataclass(frozen=True)
class Node:
    """This supervisor's node within its job."""

    index: int = 0
    count: int = 1
    head_address: str = "127.0.0.1"
    restart: int = 0


class RankGroup:
    def __init__(
        self,
        run: RunDirectory,
        cluster: ClusterConfig,
        node: Node,
        attempt: Attempt,
        variables: dict[str, str],
    ) -> None:
        self.run = run
        self.attempt = attempt
        self._last_signal = 0
        environment = {
            name: value for name, value in os.environ.items() if name not in _LAUNCHER_VARIABLES
        }
        environment |= variables
        if cluster.world_size > 1:
            environment |= _get_rendezvous_variables(run, cluster, node, attempt)

        run.logs_directory.mkdir(exist_ok=True)
        command = [
            sys.executable,
            "-um",
            "qa_dist.training.worker",
            str(run.path),
            str(os.getpid()),
        ]
        self._processes = {}
        for local_rank in range(cluster.ranks_per_node):
            rank = node.index * cluster.ranks_per_node + local_rank
            if cluster.world_size > 1:
                environment |= {"RANK": str(rank), "LOCAL_RANK": str(local_rank)}
            with run.get_log_file(rank).open("ab") as log_file, defer_signals():
                self._processes[rank] = subprocess.Popen(
                    command,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log_file,
                    stderr=log_file,
                )

    def send_signal(self, signal_number: int) -> None:
        if signal_number != self._last_signal:
            self._last_signal = signal_number
            for process in self._processes.values():
                process.send_signal(signal_number)

    def poll_outcome(self) -> tuple[AttemptResult, str] | None:
        """Return the outcome and its cause, or None while the ranks are running."""
        exit_codes = {rank: process.poll() for rank, process in self._processes.items()}
        error_codes = {
            rank: exit_code
            for rank, exit_code in exit_codes.items()
            if exit_code and exit_code not in _OUTCOMES
        }
        if not error_codes:
            if None in exit_codes.values():
                return None
            return _OUTCOMES[exit_codes[min(exit_codes)]], ""
        for process in self._processes.values():  # they would wait for the dead rank
            kill_process_tree(process)
        # Report signals first, then failures, and last the crashes that those cause in other ranks.
        rank = min(
            error_codes,
            key=lambda rank: (error_codes[rank] == ExitStatus.CRASHED, error_codes[rank]),
        )
        exit_code = error_codes[rank]
        if exit_code < 0:
            hint = " (out of memory?)" if -exit_code == signal.SIGKILL else ""
            return "crashed", f"rank {rank} was killed by {signal.Signals(-exit_code).name}{hint}"
        cause = read_last_line(self.run.get_log_file(rank)).removeprefix("error: ")
        return _ERROR_OUTCOMES.get(exit_code, "crashed"), cause


def _get_rendezvous_variables(
    run: RunDirectory, cluster: ClusterConfig, node: Node, attempt: Attempt
) -> dict[str, str]:
    variables = {
        "WORLD_SIZE": str(cluster.world_size),
        "LOCAL_WORLD_SIZE": str(cluster.ranks_per_node),
        "MASTER_ADDR": node.head_address if node.count > 1 else "127.0.0.1",
    }
    if node.count == 1:
        return variables | {"MASTER_PORT": str(find_free_port())}
    # Nodes cannot communicate yet, so each derives the same port, below the ephemeral range. If it
    # is in use the attempt crashes, and the next attempt derives a different one.
    attempt_hash = int(hash_value([run.name, attempt.token, attempt.restart]), 16)
    return variables | {"MASTER_PORT": str(15_000 + attempt_hash % 15_000)}
