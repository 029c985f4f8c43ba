"""CUDA's Multi-Process Service, under which packed runs use a GPU together and not in turns."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from qa_dist.runs.signals import defer_signals

_CONTROL = "nvidia-cuda-mps-control"
_TIMEOUT_SECONDS = 60
# The daemon starts its server only for a first client, and that is where unsupported setups fail.
_TEST_CLIENT = "import ctypes, sys; sys.exit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"


@contextmanager
def run_mps(gpus: list[str]) -> Iterator[list[str] | None]:
    """Yields the names by which MPS clients know the GPUs, or None if MPS does not work here."""
    if "CUDA_MPS_PIPE_DIRECTORY" in os.environ:  # the site runs its own
        yield gpus
        return
    if not shutil.which(_CONTROL):
        yield None
        return
    # The daemon numbers the GPUs that it sees from zero.
    client_gpus = [str(index) if gpu.isdigit() else gpu for index, gpu in enumerate(gpus)]
    with tempfile.TemporaryDirectory(prefix="qa-mps-", ignore_cleanup_errors=True) as directory:
        variables = {"CUDA_MPS_PIPE_DIRECTORY": directory, "CUDA_MPS_LOG_DIRECTORY": directory}
        client_variables = variables | {"CUDA_VISIBLE_DEVICES": ",".join(client_gpus)}
        try:
            if _try_command([_CONTROL, "-d"], variables) and _try_command(
                [sys.executable, "-c", _TEST_CLIENT], client_variables
            ):
                os.environ.update(variables)
                yield client_gpus
            else:
                yield None
        finally:
            _try_command([_CONTROL], variables, stdin=b"quit\n")


def _try_command(command: list[str], variables: dict[str, str], stdin: bytes = b"") -> bool:
    """Returns whether it succeeded in time."""
    # SLURM's warning signal reaches the daemon too.
    with defer_signals(), suppress(subprocess.SubprocessError):
        environment = os.environ | variables
        subprocess.run(command, input=stdin, env=environment, timeout=_TIMEOUT_SECONDS, check=True)
        return True
    return False
