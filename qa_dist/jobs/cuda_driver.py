"""Ask the CUDA driver about the visible GPUs, without torch.

    python -m qa_dist.jobs.cuda_driver [--connect]

It runs as a subprocess, because a process reads CUDA's variables only once. With `--connect`, it
holds a context on each GPU until its input ends.
"""

import ctypes
import json
import os
import select
import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

from qa_dist.runs.mps_clients import PIPE_VARIABLE, TIMEOUT_SECONDS, kill_process_tree
from qa_dist.runs.signals import defer_signals

_LIBRARY = "libcuda.so.1"


class Gpu(NamedTuple):
    uuid: str  # as CUDA_VISIBLE_DEVICES accepts it
    memory_bytes: int

    @property
    def is_mig_instance(self) -> bool:
        return self.uuid.startswith("MIG-")


def describe_visible_gpus() -> list[Gpu]:
    """Return the GPUs in CUDA's own order, which an MPS daemon would change."""
    try:
        ctypes.CDLL(_LIBRARY)
    except OSError:  # which saves a subprocess on a login node
        return []
    with open_client({**os.environ, PIPE_VARIABLE: os.devnull}) as (_, gpus):
        return gpus


@contextmanager
def open_client(environment: Mapping[str, str], *options: str) -> Iterator[tuple[int, list[Gpu]]]:
    """Start a CUDA client. Yield its process id and its GPUs, which are none if it failed."""
    command = [sys.executable, "-m", __name__, *options]
    with defer_signals():
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
    try:
        assert process.stdout
        has_replied = select.select([process.stdout], [], [], TIMEOUT_SECONDS)[0]
        line = process.stdout.readline() if has_replied else b""
        yield process.pid, [Gpu(*fields) for fields in json.loads(line or "[]")]
    finally:
        with suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=TIMEOUT_SECONDS)
        kill_process_tree(process)


def _query_driver(should_connect: bool) -> list[Gpu]:
    driver = ctypes.CDLL(_LIBRARY)

    def call_driver(function_name: str, *arguments: object) -> None:
        if status := getattr(driver, function_name)(*arguments):
            raise OSError(f"{function_name} returned {status}")

    def read_uuid(function_name: str, device: int) -> uuid.UUID:
        buffer = ctypes.create_string_buffer(16)
        call_driver(function_name, buffer, device)
        return uuid.UUID(bytes=buffer.raw)

    device_count = ctypes.c_int()
    call_driver("cuInit", 0)
    call_driver("cuDeviceGetCount", ctypes.byref(device_count))
    gpus = []
    for device in range(device_count.value):
        memory_bytes = ctypes.c_size_t()
        call_driver("cuDeviceTotalMem_v2", ctypes.byref(memory_bytes), device)
        # For a MIG instance, the first version of this function gives the parent's UUID.
        own_uuid = read_uuid("cuDeviceGetUuid_v2", device)
        prefix = "GPU" if own_uuid == read_uuid("cuDeviceGetUuid", device) else "MIG"
        gpus.append(Gpu(f"{prefix}-{own_uuid}", memory_bytes.value))
        if should_connect:
            call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(ctypes.c_void_p()), device)
    return gpus


if __name__ == "__main__":
    with suppress(OSError):  # there is no driver, or no usable GPU
        print(json.dumps(_query_driver("--connect" in sys.argv)), flush=True)
        sys.stdin.read()
