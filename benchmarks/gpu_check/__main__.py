"""Check and time everything that needs a GPU.

make gpu-check                                 every section
python -m benchmarks.gpu_check SECTION ...
"""

import argparse
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch

from benchmarks.gpu_check import correctness, defaults, throughput

SECTIONS = {
    "defaults": defaults.time_default_runs,
    "kernels": correctness.check_kernels,
    "training": correctness.check_training,
    "speed": throughput.time_steps,
    "packing": throughput.time_packing,
    "study": throughput.time_study,
    "commands": throughput.time_commands,
}


def run_section(name: str) -> bool:
    """Returns whether it passed. A failure does not keep the other sections from the GPU."""
    print(f"\n## {name}\n", flush=True)
    start = time.monotonic()
    try:
        with tempfile.TemporaryDirectory() as directory:
            has_passed = SECTIONS[name](Path(directory))
    except Exception:
        traceback.print_exc()
        has_passed = False
    verdict = "passed" if has_passed else "FAILED"
    print(f"\n{name} {verdict} in {time.monotonic() - start:.0f} s", flush=True)
    return has_passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="|".join(SECTIONS))
    sections = parser.parse_args().sections or SECTIONS
    if not torch.cuda.is_available():
        sys.exit("error: torch sees no GPU")
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    results = [run_section(name) for name in sections]
    sys.exit(int(not all(results)))
