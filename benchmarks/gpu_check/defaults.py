"""Plain runs with no option set, each beside its baseline. It is the first section to run."""

import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import fine_tuning, training
from benchmarks.common import make_run, measure_throughput
from benchmarks.gpu_check.commands import QA_DIST, read_metric, run_command
from fixtures.shaped_encoders import write_encoder
from qa_dist.runs.run_directory import RunDirectory

LOGGED_LINE_COUNT = 6  # of each run; the earlier half includes compiling and capturing


def time_default_runs(directory: Path) -> bool:
    with ThreadPoolExecutor(1) as pool:  # the CPUs prepare the encoder while the GPU trains
        encoder_setting = pool.submit(prepare_encoder, directory / "encoder")
        rate = time_plain_run(RunDirectory(directory / "bidaf"), "--config", "bidaf")
        baseline = training.get_implementations(make_run(directory / "tuned", "bidaf"))["tuned"]
        print_comparison("`bidaf`", rate, "tuned PyTorch", baseline, training.ITERATION_COUNT)
    rate = time_plain_run(run := RunDirectory(directory / "bert"), encoder_setting.result())
    baseline = fine_tuning.build_example_iteration, run, True
    print_comparison("BERT-base's shape", rate, "the Trainer", baseline, 1)
    return True


def prepare_encoder(directory: Path) -> str:
    """Write the encoder, encode the data for it, and return the setting that selects it."""
    setting = f"model.pretrained={write_encoder(directory)}"
    run_command(*QA_DIST, "prepare", "--config", "transformer", setting)
    return setting


def time_plain_run(run: RunDirectory, *arguments: str) -> float:
    """Start `qa-dist train` with its log visible, stop it early, and return its examples/s."""
    with subprocess.Popen([*QA_DIST, "train", "--out", run.path, *arguments]) as process:
        while len(rates := read_metric(run, "examples_per_second")) < LOGGED_LINE_COUNT:
            if process.poll() is not None:
                raise RuntimeError(f"{process.args} exited with status {process.returncode}")
            time.sleep(0.2)
        process.terminate()
    return statistics.mean(rates[LOGGED_LINE_COUNT // 2 :])


def print_comparison(
    name: str, rate: float, baseline_name: str, baseline: tuple, iteration_count: int
) -> None:
    baseline_rate = measure_throughput({"baseline": baseline}, range(iteration_count))["baseline"]
    print(
        f"\n{name}: {rate:,.0f} examples/s, {rate / baseline_rate:.1f}× {baseline_name} "
        f"({baseline_rate:,.0f} examples/s)\n",
        flush=True,
    )
