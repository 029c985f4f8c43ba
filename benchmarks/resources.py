"""Overheads of a training process: memory, checkpoints, logging and gradient communication."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from benchmarks.baselines import Baseline
from benchmarks.common import make_run, start_trainer, time_call
from benchmarks.tables import print_header, print_row
from benchmarks.training import PRESETS, sort_steps_by_length

STEP_COUNT = 180


def benchmark_resources() -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(measure_overheads).result()
    print()
    print_header("preset", "parameters", "MB each rank sends a step, at most")
    for preset in PRESETS:
        with tempfile.TemporaryDirectory() as directory:
            network = Baseline(make_run(Path(directory), preset), "qa_dist").network
        parameter_count = sum(weights.numel() for weights in network.parameters())
        print_row(preset, f"{parameter_count:,}", f"{2 * 4 * parameter_count / 1e6:.0f}")


def measure_overheads() -> None:
    with tempfile.TemporaryDirectory() as directory:
        run = make_run(Path(directory), "bidaf")
        trainer, startup_seconds = time_call(lambda: start_trainer(run))
        # The epoch's longest batches come first and last, so that the peak is an epoch's peak.
        longest_steps = sort_steps_by_length(trainer.schedule)[-2:]
        step_seconds = 0.0
        logging_seconds = 0.0
        resident_gb = []
        for step in [longest_steps[0], *range(STEP_COUNT - 2), longest_steps[1]]:
            trainer.state.step = int(step)
            start = time.perf_counter()
            trainer.take_step()
            step_seconds += time.perf_counter() - start
            logging_seconds += time_call(trainer._synchronize_ranks)[1]
            resident_gb.append(psutil.Process().memory_info().rss / 1e9)
        trainer._evaluate()  # so that the checkpoint has the best weights too
        _, save_seconds = time_call(trainer._save_checkpoint)
        checkpoint_bytes = sum(path.stat().st_size for path in run.list_checkpoints()[0].iterdir())
        trainer.monitor.close()

    print_header("`bidaf`", "measured")
    peaks = (max(resident_gb[: STEP_COUNT * part // 3]) for part in (1, 2, 3))
    print_row(
        f"Peak memory after each third of {STEP_COUNT} steps",
        ", ".join(f"{x:.2f} GB" for x in peaks),
    )
    print_row("Logging", f"{logging_seconds / step_seconds:.2%} of training")
    interval_seconds = 60 * trainer.config.train.checkpoint_minutes
    fraction = save_seconds / interval_seconds
    print_row(
        "A checkpoint",
        f"{checkpoint_bytes / 1e6:.0f} MB in {save_seconds:.2f} s, {fraction:.2%} of training",
    )
    print_row("Start-up, after imports", f"{startup_seconds:.1f} s")
