"""From `cluster` settings to what a SLURM job requests."""

import math
import os
from typing import Any

from qa_dist.config.schema import ClusterConfig
from qa_dist.errors import InputError
from qa_dist.runs.footprint import MIN_GPU_BYTES, Footprint

_MAX_WARNING_SECONDS = 120  # before the time limit
_AUTO_RUNS_PER_JOB = 4  # within the cores and memory that sites usually give one GPU
_SUPERVISOR_GB = 2
_RESERVED_SBATCH_OPTIONS = {
    *("array", "cpus-per-task", "job-name", "no-requeue", "nodes", "ntasks", "ntasks-per-node"),
    *("output", "signal", "time"),
}


def check_sbatch_options(cluster: ClusterConfig) -> None:
    if reserved := _RESERVED_SBATCH_OPTIONS.intersection(_get_sbatch_options(cluster)):
        raise InputError(
            f"cluster.sbatch must not set {min(reserved)!r}: qa_dist generates this sbatch option; "
            "remove it from cluster.sbatch"
        )


def get_rank_gb(cluster: ClusterConfig, footprint: Footprint) -> int:
    return math.ceil(footprint.get_host_bytes(is_on_gpu=cluster.gpus_per_node > 0) / 2**30)


def count_runs_per_job(cluster: ClusterConfig, footprint: Footprint) -> int:
    """Return a job's concurrent runs. `auto` stays within the configured cores and memory."""
    if cluster.runs_per_gpu != "auto":
        return cluster.runs_per_gpu
    if not cluster.packs_automatically or _sets_memory_option(cluster):
        return 1
    # The GPU's size is unknown here, so it is taken to hold that many of the smallest runs.
    gpu_limit = _AUTO_RUNS_PER_JOB * MIN_GPU_BYTES // footprint.gpu_bytes
    limits = [gpu_limit, cluster.cpus_per_task or _AUTO_RUNS_PER_JOB]
    if cluster.memory_gb:
        limits.append(int((cluster.memory_gb - _SUPERVISOR_GB) / get_rank_gb(cluster, footprint)))
    return max(1, min(limits))


def get_slurm_cluster(cluster: ClusterConfig) -> str | None:
    """Return the cluster that sbatch sends the job to, if it is not this host's own."""
    variable = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
    return cluster.sbatch.get("clusters") or variable or None


def get_resource_parameters(
    cluster: ClusterConfig, footprint: Footprint, run_count: int
) -> dict[str, Any]:
    """Return submitit's parameters for a job that has `run_count` runs active at a time."""
    process_count = cluster.ranks_per_node * run_count
    cpu_count = max(2, process_count)
    if cluster.cpus_per_task:
        cpu_count = cluster.cpus_per_task * (1 if cluster.packs_automatically else process_count)
    options = _get_sbatch_options(cluster)
    resources = [str(options.pop("gres"))] if "gres" in options else []
    has_gpu_option = any(name.startswith("gpus") for name in options) or "gpu" in str(resources)
    if cluster.gpus_per_node and not has_gpu_option:
        # --gpus-per-node would need select/cons_tres.
        resources.insert(
            0, ":".join(filter(None, ["gpu", cluster.gpu_type, str(cluster.gpus_per_node)]))
        )
    memory_gb = (
        cluster.memory_gb or _SUPERVISOR_GB + get_rank_gb(cluster, footprint) * process_count
    )
    return {
        "partition": cluster.partition,
        "account": cluster.account,
        "qos": cluster.qos,
        "constraint": cluster.constraint,
        "nodes": cluster.nodes,
        "ntasks_per_node": 1,  # the supervisor, which starts the node's ranks
        "cpus_per_task": cpu_count,
        "gres": ",".join(resources) or None,
        "mem": None if _sets_memory_option(cluster) else f"{round(memory_gb * 1024)}MB",
        "time": cluster.time_minutes,
        "signal_delay_s": min(_MAX_WARNING_SECONDS, 15 * cluster.time_minutes),
        # Under SBATCH_EXPORT=NONE, srun would otherwise drop the batch script's variables.
        "srun_args": ["--export=ALL", "--kill-on-bad-exit=1", f"--cpus-per-task={cpu_count}"],
        "additional_parameters": {"requeue": True} | options,
    }


def _get_sbatch_options(cluster: ClusterConfig) -> dict[str, str | bool]:
    """Return the user's further options, with True for one that has no value."""
    return {
        key.replace("_", "-"): True if value.lower() in ("", "true") else value
        for key, value in cluster.sbatch.items()
        if value.lower() != "false"
    }


def _sets_memory_option(cluster: ClusterConfig) -> bool:
    return any(option.startswith("mem") for option in cluster.sbatch)
