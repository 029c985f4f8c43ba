"""Query the control daemon of CUDA's Multi-Process Service, and end its clients safely.

Clients share one GPU context. NVIDIA documents that one which dies with work in flight can hang
or corrupt the others, unless the server has terminated its work first.
"""

import os
import subprocess
from collections.abc import Container, Mapping
from contextlib import suppress

import psutil

from qa_dist.runs.signals import defer_signals

CONTROL_PROGRAM = "nvidia-cuda-mps-control"
PIPE_VARIABLE = "CUDA_MPS_PIPE_DIRECTORY"
TIMEOUT_SECONDS = 60


def send_command(command: str, environment: Mapping[str, str]) -> list[str]:
    """Send `command` to the daemon, and return the words of its reply, or none on a failure."""
    with defer_signals(), suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(
            [CONTROL_PROGRAM],
            input=f"{command}\n",
            env=environment,
            text=True,
            timeout=TIMEOUT_SECONDS,
        ).split()
    return []


def list_clients(environment: Mapping[str, str]) -> dict[int, str]:
    """Return the process id of each client's server, by the client's process id."""
    return {
        int(client): server
        for server in filter(str.isdigit, send_command("get_server_list", environment))
        for client in filter(str.isdigit, send_command(f"get_client_list {server}", environment))
    }


def terminate_clients(process_ids: Container[int]) -> None:
    """End the GPU work of these processes. Those that are not MPS clients are ignored."""
    if PIPE_VARIABLE in os.environ:
        for client, server in list_clients(os.environ).items():
            if client in process_ids:
                send_command(f"terminate_client {server} {client}", os.environ)


def kill_process_tree(process: subprocess.Popen) -> None:
    """Kill `process` and its descendants, after ending their GPU work."""
    if process.poll() is not None:
        return
    descendants = psutil.Process(process.pid).children(recursive=True)
    terminate_clients({process.pid, *(descendant.pid for descendant in descendants)})
    process.kill()
    for descendant in descendants:
        with suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()
