"""End a training process with an exit status and a last line that name any failure."""

import os
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NoReturn

import torch

from qa_dist.errors import InputError, LostOwnershipError, RestartError, RunError, format_os_error
from qa_dist.runs.mps_clients import terminate_clients
from qa_dist.runs.signals import ExitStatus
from qa_dist.training.memory import is_gpu_memory_error

SYNCHRONIZATION_TIMEOUT_SECONDS = 10


def run_and_exit(function: Callable[[], ExitStatus], is_supervised: bool = True) -> NoReturn:
    """Call `function` and exit, with any failure's cause as the last line of the log."""
    try:
        status = function()
        cause = None
    except InputError as error:
        status = ExitStatus.BAD_INPUT
        cause = str(error)
    except LostOwnershipError as error:  # not a failure of the run, which may continue elsewhere
        status = ExitStatus.STOPPED
        cause = str(error)
    except RunError as error:
        will_restart = is_supervised and isinstance(error, RestartError)
        status = ExitStatus.CRASHED if will_restart else ExitStatus.FAILED
        cause = str(error)
    except Exception as error:
        status, cause = _diagnose_exception(error)
        if not is_supervised:
            status = ExitStatus.FAILED
    exit_process(status, cause)


def exit_process(status: ExitStatus, cause: str | None) -> NoReturn:
    """Exit with no GPU work in flight, which under MPS could corrupt the GPU's other runs."""
    if torch.cuda.is_initialized() and not _try_synchronize_gpu():
        terminate_clients({os.getpid()})
    sys.stdout.flush()
    if cause:
        print(f"error: {cause}", file=sys.stderr, flush=True)
    os._exit(status)  # a normal exit can block indefinitely on a dead rank


def _try_synchronize_gpu() -> bool:
    """Wait for the GPU's queued work, and return False if it fails or does not end in time."""
    device_index = int(os.environ.get("LOCAL_RANK", 0))  # the current device is per thread
    future = ThreadPoolExecutor(1).submit(torch.cuda.synchronize, device_index)
    return bool(wait([future], SYNCHRONIZATION_TIMEOUT_SECONDS).done) and not future.exception()


def _diagnose_exception(error: Exception) -> tuple[ExitStatus, str]:
    message = " ".join(str(error).split())
    if is_gpu_memory_error(error):
        hint = "raise train.accumulation or lower cluster.runs_per_gpu"
        return ExitStatus.OUT_OF_MEMORY, f"out of GPU memory; {hint}"
    if cause := format_os_error(error):
        return ExitStatus.CRASHED, cause
    traceback.print_exc()
    return ExitStatus.CRASHED, f"{type(error).__name__}: {message:.300}"
