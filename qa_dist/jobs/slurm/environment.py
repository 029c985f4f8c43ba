"""The environment of SLURM's clients, in which variables override a script's #SBATCH lines."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

# These say how to reach the controller. All other SLURM_* in a job describe that job.
_CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
_JOB_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "PMI_", "PMIX_")
_GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
# SBATCH_* suffixes that are not the option's own name, or that conflict with it.
_VARIABLES_BY_OPTION = {
    "array": ["ARRAY_INX"],
    "gres": ["GRES", "GPUS", "GPUS_PER_NODE", "GPUS_PER_TASK"],
    "mem": ["MEM_PER_NODE", "MEM_PER_CPU", "MEM_PER_GPU"],
    "requeue": ["NO_REQUEUE"],
    "time": ["TIMELIMIT"],
}
_ALWAYS_OVERRIDDEN = ("array", "error", "job-name", "open-mode", "output", "signal", "wait")


def get_query_environment() -> dict[str, str]:
    """Return the environment without the user's filters, which would hide our jobs."""
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SQUEUE_", "SCANCEL_", "SACCT_", "SLURM_CLUSTERS"))
    } | {"SLURM_BITSTR_LEN": "0"}  # or long lists of array indices are truncated


@contextmanager
def set_submission_environment(options: Iterable[str]) -> Iterator[None]:
    """Hide an enclosing job, and the defaults that would override the script's `options`."""
    hidden: set[str] = set()
    for option in (*options, *_ALWAYS_OVERRIDDEN):
        suffixes = _VARIABLES_BY_OPTION.get(option, [option.upper().replace("-", "_")])
        hidden.update(f"SBATCH_{suffix}" for suffix in suffixes)
    if "SLURM_JOB_ID" in os.environ:
        hidden.update(name for name in os.environ if name.startswith(_JOB_PREFIXES))
        hidden = hidden.union(_GPU_VARIABLES).difference(_CONNECTION_VARIABLES)
    saved = {name: os.environ.pop(name) for name in hidden if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(saved)
