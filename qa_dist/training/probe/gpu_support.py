"""Refuse GPUs that qa_dist or this build of torch cannot use, instead of training on CPUs."""

import os
import re
import sys
from pathlib import Path

import torch

from qa_dist.errors import RunError

_DRIVER_DEVICE = Path("/dev/nvidiactl")


def check_gpu_vendor() -> None:
    """Refuse AMD GPUs, which the supervisor cannot share out: every run would use the first."""
    if torch.version.hip:
        raise RunError(
            f"torch {torch.__version__} is built for AMD GPUs, which are not supported; use "
            "NVIDIA GPUs, or install a build of torch for CPUs"
        )


def check_gpu_support() -> None:
    build = f"torch {torch.__version__} (CUDA {torch.version.cuda})"
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability()
        compiled = [int(digits) for digits in re.findall(r"\d+", str(torch.cuda.get_arch_list()))]
        if compiled and 10 * major + minor < min(compiled):
            raise RunError(
                f"{build} has no code for {torch.cuda.get_device_name()} (compute capability "
                f"{major}.{minor}); install a build of torch for an older CUDA version"
            )
    elif os.environ.get("CUDA_VISIBLE_DEVICES"):
        if _DRIVER_DEVICE.exists():
            raise RunError(
                f"this job has GPUs, but {build} cannot use them; install a build of torch for a "
                "CUDA version no newer than the one that nvidia-smi shows on the compute nodes"
            )
        print("warning: the GPUs given to this job are not real; using CPUs", file=sys.stderr)
