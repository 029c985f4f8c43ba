"""The memory and disk of large encoders. Each figure is of whole processes, on CPUs."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common import make_run, write_sample
from benchmarks.tables import print_header, print_row
from fixtures.shaped_encoders import write_encoder
from qa_dist.runs.footprint import estimate_footprint
from qa_dist.runs.process import find_free_port
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.signals import ExitStatus

ZERO_3 = "train.backend=deepspeed", "train.zero_stage=3"


def make_encoder_run(
    directory: Path, name: str, shape: str, batch_size: int, step_count: int, *overrides: str
) -> RunDirectory:
    """Create a run of one epoch on a sample of SQuAD, with a test set."""
    if not (directory / shape).exists():
        write_encoder(directory / shape, shape)
    train_file = directory / f"train-{batch_size * step_count}.jsonl"
    write_sample("train", batch_size * step_count, train_file)
    write_sample("dev", 8, directory / "dev.jsonl")
    return make_run(
        directory / name,
        "transformer",
        *(f"model.pretrained={directory / shape}", f"data.train={train_file}"),
        *(f"data.{role}={directory / 'dev.jsonl'}" for role in ("dev", "test")),
        *(f"train.batch_size={batch_size}", f"train.max_steps={step_count}", "train.log_every=1"),
        *overrides,
    )


def benchmark_memory() -> None:
    print_header("peak GB", "plain AdamW", "qa_dist", "× plain", "estimate", "disk ÷ weights")
    for shape, batch_size in ("bert-base", 8), ("xlm-r-base", 2):
        with tempfile.TemporaryDirectory() as directory:
            run = make_encoder_run(Path(directory), "run", shape, batch_size, step_count=5)
            plain = wait_for_peak([start_module("benchmarks.stock_loop", run.path)])
            ours = measure_interrupted_run(run, rank_count=1)
            estimate = estimate_footprint(run.read_spec()).cpu_bytes / 1e9
            disk_ratio = count_bytes(run.path) / run.weights_file.stat().st_size
        figures = plain, ours, ours / plain, estimate, disk_ratio
        print_row(f"{shape}, batch {batch_size}", *(f"{figure:.2f}" for figure in figures))


def benchmark_sharding() -> None:
    """Compare ranks with one example each. A DDP rank's memory is the same for any number."""
    with tempfile.TemporaryDirectory() as directory:
        peaks = {}
        for name, rank_count, overrides in ("ddp", 2, ()), ("zero", 4, ZERO_3):
            overrides = *overrides, f"cluster.tasks_per_node={rank_count}"
            run = make_encoder_run(Path(directory), name, "bert-large", rank_count, 3, *overrides)
            estimate = estimate_footprint(run.read_spec()).cpu_bytes / 1e9
            peaks[name] = measure_interrupted_run(run, rank_count), estimate
    print_header("BERT-large's shape", "peak GB of a rank", "× DDP", "estimate")
    for label, (peak, estimate) in zip(("DDP", "ZeRO 3, four ranks"), peaks.values(), strict=True):
        print_row(label, f"{peak:.2f}", f"{peak / peaks['ddp'][0]:.2f}", f"{estimate:.2f}")


def benchmark_trial_disk() -> None:
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        write_sample("train", 48, directory / "train.jsonl")
        write_sample("dev", 8, directory / "dev.jsonl")
        (directory / "grid.yaml").write_text(
            "base: transformer\nseeds: [1]\ndata: {train: train.jsonl, dev: dev.jsonl}\n"
            "train: {epochs: 1, batch_size: 4}\n"
            "tune: {trials: 4, space: {train.lr: {log: [3e-5, 3e-4]}}}\n"
        )
        arguments = "sweep", "--grid", directory / "grid.yaml", "--out", directory
        wait_for_peak([start_module("qa_dist", *arguments)])
        [weights] = directory.glob("runs/*/model/weights.safetensors")
        print_header("MiniLM", "MB on disk", "÷ weights")
        for label, pattern in ("A finished run", "*-seed1-*"), ("The largest trial", "*-trial*"):
            size = max(map(count_bytes, directory.glob(f"runs/{pattern}")))
            print_row(label, f"{size / 1e6:.2f}", f"{size / weights.stat().st_size:.4f}")


def measure_interrupted_run(run: RunDirectory, rank_count: int) -> float:
    """Return the highest peak of a rank that trains, saves, resumes and evaluates, in GB."""
    ranks = start_ranks(run, rank_count)
    while not run.read_metrics() and ranks[0].poll() is None:
        time.sleep(0.1)
    ranks[0].send_signal(signal.SIGTERM)
    first_peak = wait_for_peak(ranks, ExitStatus.STOPPED)
    return max(first_peak, wait_for_peak(start_ranks(run, rank_count)))


def start_ranks(run: RunDirectory, rank_count: int) -> list[subprocess.Popen]:
    variables = {"WORLD_SIZE": rank_count, "LOCAL_WORLD_SIZE": rank_count}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_port()}
    arguments = "qa_dist.training.worker", run.path, os.getpid()
    return [
        start_module(*arguments, **variables, RANK=rank, LOCAL_RANK=rank)
        for rank in range(rank_count)
    ]


def start_module(*arguments: object, **variables: object) -> subprocess.Popen:
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=sys.stderr)


def wait_for_peak(processes: Sequence[subprocess.Popen], expected_status: int = 0) -> float:
    """Return the highest resident memory among the processes, mapped files included, in GB."""
    peaks = []
    for process in processes:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != expected_status:
            raise RuntimeError(f"{process.args} exited with status {process.returncode}")
        peaks.append(usage.ru_maxrss * 1024 / 1e9)
    return max(peaks)


def count_bytes(directory: Path) -> int:
    return sum(file.stat().st_size for file in directory.rglob("*") if file.is_file())
