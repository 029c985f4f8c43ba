"""Create runs, and measure throughput with interleaved iterations."""

import json
import multiprocessing
import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from qa_dist.config.settings import build_config, parse_overrides, read_preset
from qa_dist.config.site import load_site
from qa_dist.data.formats.layouts import Question
from qa_dist.data.prepare import prepare_data
from qa_dist.data.questions import QuestionReader
from qa_dist.data.shards import find_dataset
from qa_dist.runs.identity import compute_identity
from qa_dist.runs.run_directory import RunDirectory, RunSpec
from qa_dist.runs.schedule import resolve_warmup
from qa_dist.runs.signals import StopRequest
from qa_dist.training.trainer import Trainer
from qa_dist.training.worker import start_backend

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

# Runs the iteration with the given index, and returns the number of items processed.
BenchmarkIteration = Callable[[int], float]


def make_run(directory: Path, preset: str, *overrides: str) -> RunDirectory:
    config = build_config(read_preset(preset) | parse_overrides(overrides))
    data = prepare_data(config, load_site(), lambda _: None)
    run = RunDirectory(directory)
    config = resolve_warmup(config, data)
    run.create(RunSpec(config, data, compute_identity(config, data)))
    return run


def write_sample(role: str, count: int, file: Path) -> list[Question]:
    """Write a fixed sample of SQuAD 1.1 as JSON Lines."""
    questions = list(QuestionReader(find_dataset(f"squad-1.1-{role}", load_site(None))))
    sample = random.Random(0).sample(questions, count)
    records = (
        {
            "id": question.id,
            "context": question.passage,
            "question": question.text,
            "answers": [
                {"text": gold.text, "answer_start": gold.start} for gold in question.answers
            ],
        }
        for question in sample
    )
    file.write_text("".join(f"{json.dumps(item)}\n" for item in records))
    return sample


def start_trainer(run: RunDirectory) -> Trainer:
    spec = run.read_spec()
    backend, probe_results = start_backend(spec)
    return Trainer(run, backend, backend.create_step(spec), probe_results, StopRequest())


def measure_throughput(
    implementations: dict[str, tuple[Any, ...]],
    iteration_indices: Sequence[int],
    slow_name: str = "",
) -> dict[str, float]:
    """Return the items per second of each implementation.

    An implementation is a factory of a BenchmarkIteration, followed by the factory's arguments.
    Each runs in a separate process, with its own allocator. Iterations are interleaved, so that
    variation in machine speed affects all equally. `slow_name` runs only two iterations.
    """
    context = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = {
            name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in implementations
        }
        setup_futures = (
            pool.submit(_initialize_worker, *implementations[name]) for name, pool in pools.items()
        )
        # GPU time is limited, so set-up is concurrent there. On a CPU it would contend for cores.
        if DEVICE.type == "cuda":
            setup_futures = list(setup_futures)
        for future in setup_futures:
            future.result()
        item_counts = dict.fromkeys(pools, 0.0)
        seconds = dict.fromkeys(pools, 0.0)
        slow_positions = len(iteration_indices) // 4, 3 * len(iteration_indices) // 4
        for position, iteration_index in enumerate(iteration_indices):
            for name, pool in pools.items():
                if name == slow_name and position not in slow_positions:
                    continue
                item_count, elapsed = pool.submit(_time_iteration, iteration_index).result()
                item_counts[name] += item_count
                seconds[name] += elapsed
    return {name: item_counts[name] / seconds[name] for name in pools}


_worker_iteration: list[BenchmarkIteration] = []  # one element in each worker process


def _initialize_worker(factory: Callable[..., BenchmarkIteration], *arguments: Any) -> None:
    _worker_iteration.append(factory(*arguments))


def _time_iteration(iteration_index: int) -> tuple[float, float]:
    return time_call(lambda: _worker_iteration[0](iteration_index))


def time_call(function: Callable[[], Any]) -> tuple[Any, float]:
    """Return the result of `function()` and its duration in seconds."""
    _synchronize_device()
    start = time.perf_counter()
    result = function()
    _synchronize_device()
    return result, time.perf_counter() - start


def _synchronize_device() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
