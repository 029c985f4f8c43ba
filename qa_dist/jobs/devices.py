"""Share a node's GPUs, or its cores, among the runs of a job."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from qa_dist.config.schema import ClusterConfig
from qa_dist.jobs.cuda_driver import Gpu, describe_visible_gpus
from qa_dist.runs.footprint import MIN_GPU_BYTES
from qa_dist.runs.process import GPU_LOAD_VARIABLE, read_requested_threads
from qa_dist.storage import write_text

# An H100 has 132 multiprocessors, and the default recurrence uses 16 of them.
MAX_AUTO_RUNS_PER_GPU = 8


def list_visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in listed.split(",") if gpu not in ("", "-1", "NoDevFiles")]
    # Containers can have GPUs without nvidia-smi.
    return _query_gpus("uuid") or [gpu.uuid for gpu in describe_visible_gpus()]


def is_gpu_exclusive() -> bool:
    """Return whether a GPU admits only one process."""
    return "Exclusive_Process" in _query_gpus("compute_mode")


def count_runs_per_gpu(gpus: list[Gpu], core_count: int, run_bytes: int = MIN_GPU_BYTES) -> int:
    """Return the limit that `cluster.runs_per_gpu=auto` starts with. Each run needs a core."""
    if any(gpu.is_mig_instance for gpu in gpus):  # each would need an MPS daemon of its own
        return 1
    memory_limits = (gpu.memory_bytes // run_bytes for gpu in gpus)
    return max(1, min(MAX_AUTO_RUNS_PER_GPU, core_count // max(len(gpus), 1), *memory_limits))


def _query_gpus(field: str) -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    answer = subprocess.run(query, capture_output=True, text=True)
    return answer.stdout.split() if answer.returncode == 0 else []


@dataclass
class _Allocation:
    cluster: ClusterConfig
    gpus: list[str]
    cores: Fraction
    has_shared_gpu: bool = False


class Devices:
    """`load_directory` gets a file for each GPU with its number of runs, for their accounting."""

    def __init__(
        self,
        gpus: list[str],
        cores: int,
        max_runs: int,
        auto_runs_per_gpu: int,
        load_directory: Path,
    ) -> None:
        self._gpus = gpus
        self._cores = cores
        self._max_runs = max_runs
        self._auto_runs_per_gpu = auto_runs_per_gpu
        self._load_directory = load_directory
        self._allocations: dict[str, _Allocation] = {}

    def allocate(self, run_name: str, cluster: ClusterConfig) -> dict[str, str] | None:
        """Reserve a run's share, and return the variables that confine it, or None to wait."""
        ranks = cluster.ranks_per_node
        gpus = sorted(self._gpus, key=lambda gpu: len(self._get_allocations(gpu)))
        gpus = gpus[:ranks] if cluster.gpus_per_node else []
        # The thread count changes rounding, so it must not depend on what else is running.
        fair_share = 1 if gpus else max(1, self._cores // (self._max_runs * ranks))
        threads = min(cluster.cpus_per_task or read_requested_threads() or fair_share, self._cores)
        cores = Fraction(0 if gpus else ranks * threads, self._get_run_limit(cluster))
        is_full = (
            len(self._allocations) >= self._max_runs
            or not all(self._has_room(gpu, cluster) for gpu in gpus)
            or cores + sum(other.cores for other in self._allocations.values()) > self._cores
        )
        if is_full and self._allocations:
            return None
        self._allocations[run_name] = _Allocation(cluster, gpus, cores)
        self._record_loads(gpus)
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "OMP_NUM_THREADS": str(threads)}
        if gpus:
            variables[GPU_LOAD_VARIABLE] = str(self._get_load_file(gpus[0]))
        return variables

    def release(self, run_name: str) -> None:
        self._record_loads(self._allocations.pop(run_name).gpus)

    def reduce_packing(self, run_name: str) -> bool:
        """Pack fewer runs after this one ran out of GPU memory. Return whether it could now fit."""
        allocation = self._allocations[run_name]
        if not (allocation.cluster.packs_automatically and allocation.has_shared_gpu):
            return False
        neighbour_count = len(self._get_allocations(allocation.gpus[0])) - 1
        self._auto_runs_per_gpu = max(1, min(self._auto_runs_per_gpu, neighbour_count))
        return True

    def _get_run_limit(self, cluster: ClusterConfig) -> int:
        if cluster.runs_per_gpu != "auto":
            return cluster.runs_per_gpu
        return self._auto_runs_per_gpu if cluster.packs_automatically else 1

    def _has_room(self, gpu: str, cluster: ClusterConfig) -> bool:
        clusters = [cluster, *(other.cluster for other in self._get_allocations(gpu))]
        return len(clusters) <= min(map(self._get_run_limit, clusters))

    def _get_allocations(self, gpu: str) -> list[_Allocation]:
        return [allocation for allocation in self._allocations.values() if gpu in allocation.gpus]

    def _record_loads(self, gpus: list[str]) -> None:
        for gpu in gpus:
            allocations = self._get_allocations(gpu)
            write_text(self._get_load_file(gpu), str(len(allocations)))
            for allocation in allocations:
                allocation.has_shared_gpu |= len(allocations) > 1

    def _get_load_file(self, gpu: str) -> Path:
        return self._load_directory / f"gpu-{self._gpus.index(gpu)}"
