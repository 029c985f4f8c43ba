"""End a training process with an exit status and a last line that name any failure."""

import os
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

import torch

from qa_dist.errors import InputError, LostOwnershipError, RunError, format_os_error
from qa_dist.runs.signals import ExitStatus

# Only PyTorch's own allocator raises OutOfMemoryError; CUDA and its libraries raise these.
_ALLOCATION_ERRORS = ("CUDA error: out of memory", "[CUDA]: out of memory", "STATUS_ALLOC_FAILED")


def run_and_exit(function: Callable[[], ExitStatus], is_supervised: bool = True) -> NoReturn:
    """A supervisor reports the last line as the cause, and retries some exit statuses."""
    try:
        status, cause = function(), None
    except InputError as error:
        status, cause = ExitStatus.BAD_INPUT, str(error)
    except LostOwnershipError as error:  # not a failure of the run, which may continue elsewhere
        status, cause = ExitStatus.STOPPED, str(error)
    except RunError as error:
        status, cause = ExitStatus.FAILED, str(error)
    except Exception as error:
        status, cause = _diagnose_exception(error)
        if not is_supervised:
            status = ExitStatus.FAILED
    sys.stdout.flush()
    if cause:
        print(f"error: {cause}", file=sys.stderr, flush=True)
    os._exit(status)  # a normal exit can block indefinitely on a dead rank


def _diagnose_exception(error: Exception) -> tuple[ExitStatus, str]:
    message = " ".join(str(error).split())
    is_allocation_error = any(pattern in message for pattern in _ALLOCATION_ERRORS)
    if isinstance(error, torch.OutOfMemoryError) or is_allocation_error:
        hint = "raise train.accumulation or lower cluster.runs_per_gpu"
        return ExitStatus.OUT_OF_MEMORY, f"out of GPU memory; {hint}"
    if cause := format_os_error(error):
        return ExitStatus.CRASHED, cause
    traceback.print_exc()
    return ExitStatus.CRASHED, f"{type(error).__name__}: {message:.300}"
