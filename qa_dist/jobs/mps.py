"""CUDA's Multi-Process Service, under which packed runs use a GPU together and not in turns."""

import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from qa_dist.jobs.cuda_driver import Gpu, open_client
from qa_dist.runs import mps_clients
from qa_dist.runs.mps_clients import PIPE_VARIABLE
from qa_dist.runs.signals import defer_signals


@contextmanager
def run_mps(gpus: list[Gpu]) -> Iterator[bool]:
    """Use the site's daemon or start one, and yield whether it serves all of `gpus`.

    Clients must name the GPUs by UUID, because a daemon renumbers them.
    """
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)}
    with ExitStack() as stack:
        if PIPE_VARIABLE not in environment:
            stack.enter_context(_run_daemon(environment))
        # CUDA falls back silently if it cannot reach a server, so only the daemon can tell.
        with open_client(environment, "--connect") as (process_id, client_gpus):
            is_serving = len(client_gpus) == len(gpus)
            is_serving &= process_id in mps_clients.list_clients(environment)
        if is_serving:
            os.environ[PIPE_VARIABLE] = environment[PIPE_VARIABLE]
        else:
            stack.close()
        yield is_serving


@contextmanager
def _run_daemon(environment: dict[str, str]) -> Iterator[None]:
    """Start a daemon if possible, and add the variables that select it to `environment`."""
    with tempfile.TemporaryDirectory(prefix="qa-mps-", ignore_cleanup_errors=True) as directory:
        environment |= {PIPE_VARIABLE: directory, "CUDA_MPS_LOG_DIRECTORY": directory}
        # SLURM's warning signal reaches the daemon too.
        with defer_signals(), suppress(OSError, subprocess.SubprocessError):
            command = [mps_clients.CONTROL_PROGRAM, "-d"]
            subprocess.run(command, env=environment, timeout=mps_clients.TIMEOUT_SECONDS)
        try:
            yield
        finally:
            mps_clients.send_command("quit", environment)
