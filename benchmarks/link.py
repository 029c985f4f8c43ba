"""A step of two ranks over a slow link, against stock DDP. It needs root, `ip` and `tc`.

Each rank has one thread and its own network namespace. The link's rate is set so that the float32
gradient takes as long as a stock step without any link.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

from benchmarks.common import start_trainer
from benchmarks.large_models import make_encoder_run
from benchmarks.stock_loop import StockLoop
from benchmarks.tables import print_header, print_row
from qa_dist.runs.footprint import estimate_footprint
from qa_dist.runs.run_directory import RunDirectory

BATCH_SIZE = 8
STEP_COUNT = 3
WARMUP_STEP_COUNT = 2  # stock DDP regroups its buckets in the second
NAMESPACES = [f"qa-link-{os.getpid()}-{rank}" for rank in (0, 1)]
IMPLEMENTATIONS = "DDP", "DDP, fp16 hook", "qa_dist"
PROJECTED_BYTES_PER_SECOND = 100e9 / 8


def benchmark_link() -> None:
    if os.geteuid():
        print("skipped: network namespaces need root")
        return
    print_header("shape", "step", "seconds", "qa_dist's speedup", "MB sent", "ms, 8", "ms, 64")
    for shape in ("bert-base", "xlm-r-base"):
        with tempfile.TemporaryDirectory() as directory, create_link():
            run = make_encoder_run(Path(directory), "run", shape, BATCH_SIZE, STEP_COUNT)
            arithmetic_seconds, _ = measure_ranks(run, "no link")
            limit_rate(estimate_footprint(run.read_spec()).weight_bytes / arithmetic_seconds)
            results = {name: measure_ranks(run, name) for name in IMPLEMENTATIONS}
        print_row(shape, "no link", f"{arithmetic_seconds:.2f}", *[""] * 4)
        for name, (seconds, sent_bytes) in results.items():
            # In a ring of n, a rank sends 2 (n - 1) / n times what it does in a ring of two.
            projections = (
                2e3 * (n - 1) / n * sent_bytes / PROJECTED_BYTES_PER_SECOND for n in (8, 64)
            )
            speedup = seconds / results["qa_dist"][0]
            figures = f"{seconds:.2f}", f"{speedup:.2f}", f"{sent_bytes / 1e6:.0f}"
            print_row(shape, name, *figures, *(f"{value:.0f}" for value in projections))


@contextmanager
def create_link() -> Iterator[None]:
    try:
        for namespace in NAMESPACES:
            run_program(f"ip netns add {namespace}")
        run_program(
            f"ip -n {NAMESPACES[0]} link add name wire type veth peer wire netns {NAMESPACES[1]}"
        )
        for rank, namespace in enumerate(NAMESPACES):
            run_program(f"ip -n {namespace} address add 10.98.0.{rank + 1}/24 dev wire")
            for device in ("lo", "wire"):
                run_program(f"ip -n {namespace} link set dev {device} up")
        yield
    finally:
        for namespace in NAMESPACES:
            run_program(f"ip netns delete {namespace}")


def limit_rate(bytes_per_second: float) -> None:
    for namespace in NAMESPACES:
        limits = f"rate {bytes_per_second:.0f}bps burst 2mb latency 200ms"
        run_program(f"tc -n {namespace} qdisc add dev wire root tbf {limits}")


def run_program(command: str) -> None:
    subprocess.run(command.split(), check=True)


def measure_ranks(run: RunDirectory, implementation: str) -> tuple[float, float]:
    """Return a step's seconds, and the bytes that rank 0 sends in it."""
    variables = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
    variables |= {"MASTER_ADDR": "10.98.0.1", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "wire"}
    variables |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = sys.executable, "-m", __name__, run.path, implementation
    ranks = [
        subprocess.Popen(
            ["ip", "netns", "exec", namespace, *command],
            env=os.environ | variables | {"RANK": str(rank)},
            stdout=subprocess.PIPE,
        )
        for rank, namespace in enumerate(NAMESPACES)
    ]
    outputs = [rank.communicate()[0] for rank in ranks]
    return json.loads(outputs[0].splitlines()[-1])


def build_step_function(run: RunDirectory, implementation: str) -> Callable[[int], object]:
    if implementation == "qa_dist":
        return start_trainer(run).step.run
    dist.init_process_group("gloo")
    loop = StockLoop(run)
    if implementation != "no link":
        loop.network = DistributedDataParallel(loop.network, init_sync=False)
    if implementation == "DDP, fp16 hook":
        loop.network.register_comm_hook(None, fp16_compress_hook)
    return lambda index: loop.take_step(loop.schedule.get_batch(index)[dist.get_rank() :: 2])


def time_steps(take_step: Callable[[int], object]) -> tuple[float, float]:
    def read_counters() -> torch.Tensor:
        dist.barrier()
        sent_bytes = psutil.net_io_counters(pernic=True)["wire"].bytes_sent
        return torch.tensor([time.perf_counter(), sent_bytes], dtype=torch.float64)

    for index in range(WARMUP_STEP_COUNT):
        take_step(index)
    start = read_counters()
    for index in range(STEP_COUNT):
        take_step(index)
    return ((read_counters() - start) / STEP_COUNT).tolist()


if __name__ == "__main__":
    figures = time_steps(build_step_function(RunDirectory(Path(sys.argv[1])), sys.argv[2]))
    print(json.dumps(figures), flush=True)
    os._exit(0)  # the trainer's threads are still running
