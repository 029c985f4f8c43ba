"""Run a check of a fast path in a subprocess, where a crash or a hang costs only that path."""

import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from qa_dist.runs.mps_clients import kill_process_tree
from qa_dist.runs.signals import ExitStatus, defer_signals
from qa_dist.storage import Record, get_last_line, hold_lock
from qa_dist.training.exits import run_and_exit

TIMEOUT_SECONDS = 180
FAILURE_LIFETIME_SECONDS = 24 * 3600  # a crash, a timeout or slowness may be temporary
_RESULT_PREFIX = "result: "


class ProbeResult(Record):
    matches: bool = False  # the reference's values
    is_faster: bool = False
    detail: str
    lifetime_seconds: float | None = None  # in the cache


Check = Callable[[], ProbeResult]  # picklable


def get_probe_result(check: Check, cache_file: Path) -> ProbeResult:
    """Return the cached result, or run the check. Concurrent callers all get the first one's."""
    if result := _read_result(cache_file):
        return result
    with hold_lock(cache_file.with_suffix(".lock")):
        if not (result := _read_result(cache_file)):
            result = _run_check(check)
            if result.matches and not result.is_faster:
                result.lifetime_seconds = FAILURE_LIFETIME_SECONDS
            result.write(cache_file)
    return result


def _read_result(cache_file: Path) -> ProbeResult | None:
    result = ProbeResult.read_if_valid(cache_file)
    if result and result.lifetime_seconds:
        age_seconds = time.time() - cache_file.stat().st_mtime
        return result if age_seconds < result.lifetime_seconds else None
    return result


def _run_check(check: Check) -> ProbeResult:
    command = [sys.executable, "-m", __name__]
    with defer_signals():  # a request to stop the run must not look like a crash
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    try:
        output, _ = process.communicate(pickle.dumps(check), TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        kill_process_tree(process)
        detail = f"the probe timed out after {TIMEOUT_SECONDS} s"
        return ProbeResult(detail=detail, lifetime_seconds=FAILURE_LIFETIME_SECONDS)
    last_line = get_last_line(output.decode(errors="replace"))
    if last_line.startswith(_RESULT_PREFIX):
        return ProbeResult.model_validate_json(last_line.removeprefix(_RESULT_PREFIX))
    if process.returncode == ExitStatus.OUT_OF_MEMORY:  # which says nothing about the path
        raise torch.OutOfMemoryError(last_line)
    detail = f"the probe exited with status {process.returncode}: {last_line:.300}"
    return ProbeResult(detail=detail, lifetime_seconds=FAILURE_LIFETIME_SECONDS)


def _run_check_from_stdin() -> ExitStatus:
    check = pickle.load(sys.stdin.buffer)
    print(f"\n{_RESULT_PREFIX}{check().model_dump_json()}")
    return ExitStatus.FINISHED


if __name__ == "__main__":
    run_and_exit(_run_check_from_stdin)
