"""Training throughput against the baselines, and against the limit set by matrix-product FLOP/s."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.baselines import Baseline
from benchmarks.common import (
    DEVICE,
    BenchmarkIteration,
    make_run,
    measure_throughput,
    start_trainer,
)
from benchmarks.tables import print_header, print_row
from qa_dist.config.site import load_site
from qa_dist.data.encoding.corpus import Indices
from qa_dist.data.questions import QuestionReader
from qa_dist.data.shards import find_dataset
from qa_dist.model.core.span_model import compute_span_losses
from qa_dist.model.ops.precision import autocast, resolve_precision
from qa_dist.model.ops.recurrence import BiRNN
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.schedule import Schedule

PRESETS = ("bidaf", "bidaf-char", "bigru", "coattention", "dual")
ON_GPU = DEVICE.type == "cuda"
ITERATION_COUNT, STEPS_PER_ITERATION, ROUND_COUNT = (6, 10, 2) if ON_GPU else (4, 1, 4)
TITLES = "textbook", "tuned", "qa_dist", "floor", "× textbook", "× tuned", "fp32 difference"


def benchmark_presets(row_name: str | None = None) -> None:
    print_header("examples/s", *TITLES)
    for preset in [row_name] if row_name else PRESETS:
        compare_implementations(preset, preset)


def benchmark_speedup(row_name: str | None = None) -> None:
    """`presets` and `shapes` in a third of the time: no textbook loop, and fewer steps."""
    print_header("examples/s", "tuned", "qa_dist", "× tuned")
    with tempfile.TemporaryDirectory() as directory:
        for index, (name, settings) in enumerate(get_workloads(Path(directory)).items()):
            if row_name in (None, name, name.strip("`")):
                run = make_run(Path(directory, str(index)), *settings)
                round_count = max(2, 128 // run.read_config().train.batch_size)  # against noise
                indices = [*range(ITERATION_COUNT)] * round_count
                rates = measure_throughput(get_implementations(run), indices)
                speedup = rates["qa_dist"] / rates["tuned"]
                print_row(name, *(f"{rate:.1f}" for rate in rates.values()), f"{speedup:.2f}")


def get_workloads(directory: Path) -> dict[str, list[str]]:
    """A preset and its overrides, by the name of their row."""
    workloads = {f"`{preset}`": [preset] for preset in (*PRESETS, "fast")}
    for name, overrides in get_shapes(directory).items():
        workloads[f"`bidaf`, {name}"] = ["bidaf", *overrides]
    return workloads


def get_implementations(run: RunDirectory) -> dict[str, tuple]:
    """The tuned baseline and qa_dist on the same steps, for `measure_throughput`."""
    step_groups = sample_steps(run)
    return {
        "tuned": (build_baseline_iteration, run, "tuned", step_groups),
        "qa_dist": (build_qa_dist_iteration, run, step_groups),
    }


def benchmark_shapes(row_name: str | None = None) -> None:
    print_header("`bidaf`, examples/s", *TITLES)
    with tempfile.TemporaryDirectory() as directory:
        for name, overrides in get_shapes(Path(directory)).items():
            if row_name in (None, name):
                compare_implementations(name, "bidaf", *overrides)


def get_shapes(directory: Path) -> dict[str, list[str]]:
    """Overrides of `bidaf`, by the name of their row."""
    long_overrides = f"data.train={write_long_passages(directory)}", "data.max_passage_tokens=null"
    return {
        "batch 8": ["train.batch_size=8"],
        "batch 256": ["train.batch_size=256"],
        "hidden 32": ["model.hidden_size=32"],
        "hidden 200": ["model.hidden_size=200"],
        "2,000 tokens, batch 8": [*long_overrides, "train.batch_size=8"],
    }


def benchmark_fast_preset() -> None:
    print_header("examples/s", "qa_dist")
    with tempfile.TemporaryDirectory() as directory:
        runs = [make_run(Path(directory, preset), preset) for preset in ("fast", "bidaf-char")]
        implementations = {
            run.name: (build_qa_dist_iteration, run, sample_steps(run, 4)) for run in runs
        }
        rates = measure_throughput(implementations, [*range(ITERATION_COUNT)] * 2)
        for name, rate in rates.items():
            print_row(name, f"{rate:.1f}")


def compare_implementations(name: str, preset: str, *overrides: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        run = make_run(Path(directory, "qa_dist"), preset, *overrides)
        step_groups = sample_steps(run)
        implementations = {
            style: (build_baseline_iteration, run, style, step_groups)
            for style in ("textbook", "tuned")
        }
        implementations |= {
            "qa_dist": (build_qa_dist_iteration, run, step_groups),
            "flops": (build_matmul_iteration,),
        }
        rates = measure_throughput(
            implementations, [*range(ITERATION_COUNT)] * ROUND_COUNT, slow_name="textbook"
        )
        flop_bound_rate = rates["flops"] / count_flops_per_example(run, step_groups)
        difference = measure_fp32_difference(run)
    textbook_rate = rates["textbook"]
    tuned_rate = rates["tuned"]
    qa_dist_rate = rates["qa_dist"]
    figures = (
        textbook_rate,
        tuned_rate,
        qa_dist_rate,
        flop_bound_rate,
        qa_dist_rate / textbook_rate,
        qa_dist_rate / tuned_rate,
    )
    print_row(name, *(f"{figure:.1f}" for figure in figures), f"{difference:.0e}")


def sample_steps(
    run: RunDirectory, steps_per_iteration: int = STEPS_PER_ITERATION
) -> list[list[int]]:
    """Steps at evenly spaced quantiles of length, as a representative sample of the epoch."""
    schedule = Schedule(run.read_config(), run.read_spec().data)
    order = sort_steps_by_length(schedule)
    count = ITERATION_COUNT * steps_per_iteration
    sampled_steps = order[((np.arange(count) + 0.5) / count * len(order)).astype(int)]
    return sampled_steps.reshape(-1, ITERATION_COUNT).T.tolist()


def sort_steps_by_length(schedule: Schedule) -> Indices:
    """The first epoch's steps, by their longest passage window."""
    lengths = schedule.training_set.windows.lengths
    batches = map(schedule.get_batch, range(schedule.steps_per_epoch))
    return np.argsort([lengths[batch].max() for batch in batches])


def build_baseline_iteration(
    run: RunDirectory, style: str, step_groups: list[list[int]]
) -> BenchmarkIteration:
    baseline = Baseline(run, style)
    if style == "textbook":  # its batches are random, so shapes do not repeat
        baseline.train_on_examples(baseline.schedule.examples[:2])
        return lambda index: sum(map(baseline.step, step_groups[index]))
    return warm_up_iteration(lambda index: sum(map(baseline.step, step_groups[index])))


def build_qa_dist_iteration(run: RunDirectory, step_groups: list[list[int]]) -> BenchmarkIteration:
    trainer = start_trainer(run)
    return warm_up_iteration(lambda index: sum(map(trainer.step.run, step_groups[index])))


def warm_up_iteration(iteration: BenchmarkIteration) -> BenchmarkIteration:
    """Run every iteration in advance, to grow the heap and compile the kernels of each shape."""
    for index in [*reversed(range(ITERATION_COUNT)), ITERATION_COUNT - 1]:
        iteration(index)
    return iteration


def build_matmul_iteration() -> BenchmarkIteration:
    size = 4096 if ON_GPU else 1024
    precision = resolve_precision("auto", DEVICE, "stock")
    with autocast(DEVICE, precision):
        a = torch.randn(size, size, device=DEVICE) @ torch.eye(size, device=DEVICE)
    out = torch.empty_like(a)

    def run_iteration(_: int) -> float:
        product_count = 20
        for _ in range(product_count):
            torch.mm(a, a, out=out)
        return product_count * 2 * size**3

    return warm_up_iteration(run_iteration)


def count_flops_per_example(run: RunDirectory, step_groups: list[list[int]]) -> float:
    """Count the FLOPs of matrix products in the forward and backward passes."""
    baseline = Baseline(run, "qa_dist")
    kernel_flops = []
    network = baseline.network

    def record_kernel_flops(layer: BiRNN, _: object, outputs: torch.Tensor) -> None:
        """FlopCounterMode does not count operations inside the fused kernels."""
        kernel_flops.append(8 * outputs[..., 0].numel() * layer.ahead.weight_hh_l0.numel())

    for layer in network.modules():
        if isinstance(layer, BiRNN):
            layer.register_forward_hook(record_kernel_flops)
    # A quarter of each batch has a quarter of its FLOPs, except for less question padding.
    sampled = (baseline.schedule.get_batch(steps[len(steps) // 2]) for steps in step_groups)
    batches = [baseline.featurizer(batch[::4]) for batch in sampled]
    with FlopCounterMode(display=False) as counter:
        for batch in batches:
            compute_span_losses(network(batch), batch.targets).sum().backward()
    example_count = sum(len(batch.targets) for batch in batches)
    return (counter.get_total_flops() + sum(kernel_flops)) / example_count


@torch.no_grad()
def measure_fp32_difference(run: RunDirectory) -> float:
    """The maximum absolute difference between textbook and qa_dist log-probabilities."""
    models = [Baseline(run, style) for style in ("textbook", "qa_dist")]
    examples = np.random.default_rng(0).choice(models[0].schedule.examples, 8)
    expected, actual = (model.network.eval()(model.build_batch(examples)) for model in models)
    assert torch.equal(expected.isfinite(), actual.isfinite())
    return (expected - actual)[actual.isfinite()].abs().max().item()


def write_long_passages(directory: Path) -> Path:
    """Real passages, each followed by others up to about 2,000 tokens."""
    questions = list(QuestionReader(find_dataset("squad-2.0-course-dev", load_site())))
    filler = " ".join(dict.fromkeys(question.passage for question in questions))
    rows = [
        {
            "id": question.id,
            "context": f"{question.passage} {filler[200 * index :]}"[:10_800],
            "question": question.text,
            "answers": [{"text": text, "answer_start": start} for text, start in question.answers],
        }
        for index, question in enumerate(questions[:400])
    ]
    (directory / "long.json").write_text(json.dumps(rows))
    return directory / "long.json"
