"""Speed on a GPU with the default settings, on real SQuAD."""

import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks import training
from benchmarks.common import make_run, measure_throughput
from benchmarks.fine_tuning import benchmark_fine_tuning
from benchmarks.gpu_check.commands import QA_DIST, have_equal_weights, read_metric, run_sweep
from benchmarks.tables import print_header, print_row
from fixtures.shaped_encoders import write_encoder
from qa_dist.config.settings import PACKAGE
from qa_dist.model.serving.summary import summarize_model
from qa_dist.planning import cost
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.schedule import Schedule

_GPU_BYTES_PER_ROW = 13e9  # for both implementations, which are set up together


def time_steps(directory: Path) -> bool:
    rows = training.get_workloads(directory)
    rows["`bidaf`, captured cuDNN"] = ["bidaf", "train.kernels=stock"]
    names = list(rows)
    estimates = {}
    group_size = max(1, int(torch.cuda.get_device_properties().total_memory / _GPU_BYTES_PER_ROW))
    print_header("examples/s", "tuned", "qa_dist", "× tuned", "assumed by `--dry-run`")
    for first in range(0, len(names), group_size):
        group = names[first : first + group_size]
        implementations = {}
        for name in group:
            run = make_run(directory / str(names.index(name)), *rows[name])
            estimates[name] = estimate_examples_per_second(run)
            for style, implementation in training.get_implementations(run).items():
                implementations[f"{name} {style}"] = implementation
        rates = measure_throughput(implementations, range(training.ITERATION_COUNT))
        for name in group:
            tuned_rate = rates[f"{name} tuned"]
            rate = rates[f"{name} qa_dist"]
            figures = f"{tuned_rate:,.0f}", f"{rate:,.0f}", f"{rate / tuned_rate:.1f}"
            print_row(name, *figures, f"{estimates[name]:,.0f}")
    print("\nBERT-base's shape, with random weights:\n")
    benchmark_fine_tuning(f"model.pretrained={write_encoder(directory / 'encoder')}")
    return True


def estimate_examples_per_second(run: RunDirectory) -> float:
    spec = run.read_spec()
    model = cost.ModelSummary(**summarize_model(spec.config.model))
    passage_length = Schedule(spec.config, spec.data).mean_passage_length
    step_seconds = cost.estimate_step_seconds(spec.config, model, passage_length, packed_count=1)
    return spec.config.train.batch_size / step_seconds


def time_packing(directory: Path) -> bool:
    """Sweeps of `bidaf` seeds with no other option, so `auto` decides how many share the GPU."""
    baseline = training.get_implementations(make_run(directory / "tuned", "bidaf"))
    del baseline["qa_dist"]
    tuned_rate = measure_throughput(baseline, range(training.ITERATION_COUNT))["tuned"]
    titles = "examples/s in sum", "× tuned", "evaluation's share", "weights of seed 0"
    print_header("`bidaf` runs", *titles)
    first_runs = []
    for count in (1, 4, 8):
        grid_text = f"base: bidaf\nseeds: {list(range(count))}\n"
        runs = run_sweep(directory / str(count), grid_text, "train.epochs=2")
        first_runs.append(runs[0])
        is_equal = have_equal_weights(runs[0], first_runs[0])
        rate = sum(map(get_examples_per_second, runs)) / get_turn_count(runs)
        share = statistics.mean(map(get_evaluation_share, runs))
        figures = f"{rate:,.0f}", f"{rate / tuned_rate:.1f}", f"{share:.1%}"
        print_row(count, *figures, "equal" if is_equal else "DIFFERENT")
    return all(have_equal_weights(run, first_runs[0]) for run in first_runs)


def time_study(directory: Path) -> bool:
    """The second paper's four models for 2 of their 30 epochs, evaluation included."""
    runs = run_sweep(directory / "study", "include: attention", "train.seed=1", "train.epochs=2")
    print_header("model", "GPU-minutes for 30 epochs, extrapolated")
    minutes = {
        run.name.partition("-seed")[0]: 15 * 60 * run.read_result().device_hours for run in runs
    }
    for name, value in (minutes | {"all four": sum(minutes.values())}).items():
        print_row(name, f"{value:.1f}")
    return True


def get_examples_per_second(run: RunDirectory) -> float:
    """The median leaves out capture, and the ends where fewer runs share the GPU."""
    return statistics.median(read_metric(run, "examples_per_second"))


def get_turn_count(runs: list[RunDirectory]) -> float:
    """1 if all runs were on the GPU together, and their number if they ran one after the other."""
    spans = []
    for run in runs:
        end = (run / "result.json").stat().st_mtime
        spans.append((end - run.read_result().train_seconds, end))
    middles = [(start + end) / 2 for start, end in spans]
    counts = [sum(start < middle < end for start, end in spans) for middle in middles]
    return len(runs) / statistics.mean(counts)


def get_evaluation_share(run: RunDirectory) -> float:
    return run.read_result().evaluation_seconds / run.read_result().train_seconds


def time_commands(directory: Path) -> bool:
    """The caches are warm after the `speed` section, or after this section's first command."""
    accelerate = shutil.which("accelerate", path=Path(sys.executable).parent) or "accelerate"
    launchers = {
        "qa-dist train": [*QA_DIST, "train"],
        "accelerate launch qa_dist/train.py": [accelerate, "launch", PACKAGE / "train.py"],
    }
    print_header("command", "seconds to the end of step 1")
    for index, (name, launcher) in enumerate(launchers.items()):
        command = [*launcher, "--out", directory / str(index), "train.max_steps=1"]
        print_row(f"`{name}`", f"{measure_start_up(command):.1f}")
    return True


def measure_start_up(command: list[object]) -> float:
    start = time.monotonic()
    log = ""
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            log += line
            if line.startswith("step 1/1"):
                seconds = time.monotonic() - start
                process.communicate()
                return seconds
    raise RuntimeError(log[-2000:])
