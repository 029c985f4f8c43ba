"""Configure this process for the machine and the launcher that started it."""

import argparse
import ctypes
import os
import platform
import socket
from pathlib import Path

import psutil

from qa_dist.config.schema import Settings
from qa_dist.config.settings import read_yaml, require_mapping
from qa_dist.errors import InputError

GPU_LOAD_VARIABLE = "QA_DIST_GPU_LOAD_FILE"
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_DEEPSPEED_OPTIONS = {
    "ACCELERATE_DEEPSPEED_ZERO_STAGE": "train.zero_stage",
    "ACCELERATE_GRADIENT_CLIPPING": "train.clip",
}


def count_available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if platform.system() == "Linux" else os.cpu_count() or 1
    return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))


def read_requested_threads() -> int | None:
    text = os.environ.get("OMP_NUM_THREADS", "")
    return max(1, int(text)) if text.isdigit() else None


def count_threads() -> int:
    """Return this rank's share of the cores, or OMP_NUM_THREADS unless a launcher set it to 1."""
    requested_threads = read_requested_threads()
    has_launcher = "TORCHELASTIC_RUN_ID" in os.environ or _get_accelerate_arguments() is not None
    if requested_threads and not (requested_threads == 1 and has_launcher):
        return requested_threads
    return max(1, count_available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def count_runs_on_gpu() -> int:
    """Return how many runs share this one's GPU now, as its supervisor has recorded."""
    try:
        return max(1, int(Path(os.environ[GPU_LOAD_VARIABLE]).read_text()))
    except (KeyError, FileNotFoundError):  # it has no supervisor
        return 1


def configure_allocator(keeps_buffers: bool = True) -> None:
    """Configure glibc and torch. Call this before the first tensor is allocated."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages
    os.environ.setdefault("LRU_CACHE_CAPACITY", "1")  # saves 300 MB that duplicates oneDNN's cache
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    if keeps_buffers:  # reallocating them would cause page faults
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    else:
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 19)


def release_free_memory() -> None:
    """Return the buffers that `configure_allocator` keeps, once they will not be used again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def find_free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def read_launcher_settings() -> Settings:
    """Return the settings given to `accelerate launch` through its options or config file."""
    settings = {}
    if (precision := os.environ.get("ACCELERATE_MIXED_PRECISION", "no")) != "no":
        settings["train.precision"] = precision
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        settings["train.backend"] = "deepspeed"
        for variable, key in _DEEPSPEED_OPTIONS.items():
            if (value := os.environ.get(variable, "none")) not in ("none", "auto"):
                settings[key] = value
        for part in ("OPTIMIZER", "PARAM"):
            if os.environ.get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{part}_DEVICE", "none") != "none":
                raise InputError("DeepSpeed's offloading is not supported; use ZeRO 3")
        if file := os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE"):
            settings |= _read_deepspeed_config(Path(file))
    accumulation_steps = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1")
    if accumulation_steps not in ("1", "auto"):
        settings["train.accumulation"] = accumulation_steps
    return settings


def _read_deepspeed_config(path: Path) -> Settings:
    if not path.is_file():
        raise InputError(f"no such DeepSpeed file: {str(path)!r}")
    tree = read_yaml(path)
    zero_settings = require_mapping(
        tree.pop("zero_optimization", None), f"{path}: zero_optimization"
    )
    stage = zero_settings.pop("stage", "0")
    if unsupported_keys := [*tree, *zero_settings]:
        raise InputError(
            f"{path}: {unsupported_keys[0]!r} is not supported; the file gives the ZeRO stage, "
            "and train.* settings give precision, clipping, batch size and optimizer"
        )
    return {"train.zero_stage": stage}


def check_world_size(expected_world_size: int) -> None:
    """Raise InputError if a launcher has silently started fewer ranks than were requested."""
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--num_processes", "--num-processes", type=int)
    parser.add_argument("--config_file", "--config-file", type=Path)
    launcher_options, _ = parser.parse_known_args(_get_accelerate_arguments() or [])
    task_count = 1 if "WORLD_SIZE" in os.environ else int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    requested_sizes = {
        "the config": expected_world_size,
        "--num_processes": launcher_options.num_processes or 1,
        "srun": task_count,
    }
    if _get_accelerate_arguments() and not launcher_options.num_processes:
        config_file = launcher_options.config_file or _get_default_accelerate_config()
        if config_file.is_file():
            requested_sizes[str(config_file)] = int(read_yaml(config_file).get("num_processes", 1))
    for setting_source, count in requested_sizes.items():
        if count not in (1, world_size):
            raise InputError(
                f"{setting_source} asks for {count} processes, but the world size is {world_size}; "
                f"start them with torchrun or `accelerate launch --multi_gpu` (also on CPUs)"
            )


def _get_default_accelerate_config() -> Path:
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    home = Path(os.environ.get("HF_HOME", cache_directory)).expanduser()
    return home / "accelerate" / "default_config.yaml"


def _get_accelerate_arguments() -> list[str] | None:
    parent = psutil.Process().parent()
    command = parent.cmdline() if parent else []
    is_launcher = any(
        argument.endswith(("accelerate", "accelerate-launch")) for argument in command[:2]
    )
    return command if is_launcher else None
