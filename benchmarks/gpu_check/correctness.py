"""The kernels and whole runs on a GPU, against their references."""

import itertools
import multiprocessing
import signal
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.gpu_check import fixtures
from benchmarks.gpu_check.commands import QA_DIST, have_equal_weights, read_metric, run_command
from benchmarks.tables import print_header, print_row
from qa_dist.runs.process import count_available_cores
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.training.probe.gpu_checks import KERNEL_TOLERANCES, measure_kernel

# One slice and several; sizes that fill a slice, and odd ones; weights beyond the registers.
HIDDEN_SIZES = 2, 33, 100, 128, 129, 200, 400, 1024
WORKER_COUNT = min(count_available_cores(), 12)
LOSS_TOLERANCE = 0.02
EXTRAS = "characters", "verifier", "match_flag", "word_shape", "self_attention", "residual"
BASE_SETTINGS = (
    *(f"model.{name}=true" for name in EXTRAS),
    *("model.attention=dual", "model.coattention_size=160", "model.cell=lstm", "model.dropout=0"),
    *("model.tuned_words=20", "train.lr=0.001", "train.max_steps=40", "train.log_every=1"),
)
# Real passages give many shapes, and rare reads let the host capture one while another runs.
WITH_DROPOUT = (
    *("model.dropout=0.1", "train.optimizer=adadelta", "train.lr=0.5", "train.ema=0.99"),
    *("data.train=squad-2.0-course-dev", "data.vectors=glove-6b-100d", "train.log_every=10"),
    "train.eval_every=null",
)
TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"


def check_kernels(directory: Path) -> bool:
    columns = list(itertools.product(("lstm", "gru"), ("fp16", "bf16")))
    print_header("relative error; hidden size", *map(" ".join, columns))
    device = torch.device("cuda", 0)
    has_passed = True
    with ProcessPoolExecutor(WORKER_COUNT, multiprocessing.get_context("spawn")) as pool:
        futures = {
            size: [
                pool.submit(measure_kernel, f"{cell}-{size}", precision, 19, device)
                for cell, precision in columns
            ]
            for size in reversed(HIDDEN_SIZES)
        }
        for size in HIDDEN_SIZES:
            errors = [future.result()[0] for future in futures[size]]
            print_row(size, *(f"{error:.1e}" for error in errors))
            for error, (_, precision) in zip(errors, columns, strict=True):
                has_passed &= error < KERNEL_TOLERANCES[precision]
    return has_passed


@dataclass
class Case:
    """A short run on the demo corpus."""

    settings: tuple[str, ...] = ()
    base: tuple[str, ...] = ("--config", "demo", *BASE_SETTINGS)
    is_fused: bool = True
    is_captured: bool = True
    equals: str | None = None  # the case with the same bits; otherwise the loss is near fp32's
    launcher: tuple[str, ...] = QA_DIST
    is_interrupted: bool = False


def get_cases(directory: Path) -> dict[str, Case]:
    uncaptured = *WITH_DROPOUT, "train.cuda_graphs=false"
    plugin = f"model.attention={fixtures.__name__}:SynchronizingDual"
    cases = {
        "fp32": Case(("train.precision=fp32",), is_fused=False),
        "fp16": Case(),
        "bf16": Case(("train.precision=bf16",)),
        "dropout": Case(WITH_DROPOUT, equals="dropout, uncaptured"),
        "dropout, uncaptured": Case(uncaptured, is_captured=False, equals="dropout"),
        "dropout, resumed": Case(WITH_DROPOUT, equals="dropout", is_interrupted=True),
        "accumulation": Case(("train.accumulation=3",)),
        "two ranks": Case(launcher=(*TORCHRUN, "-m", fixtures.__name__)),
        "cuDNN, fp16": Case(("train.kernels=stock",), is_fused=False),
        "cuDNN, bf16": Case(("train.kernels=stock", "train.precision=bf16"), is_fused=False),
        "a plug-in that cannot be captured": Case((plugin,), is_captured=False, equals="fp16"),
    }
    if find_spec("deepspeed"):  # which also starts NCCL
        cases["DeepSpeed"] = Case(("train.backend=deepspeed",), is_captured=False)
    if find_spec("transformers"):
        cases |= get_encoder_cases(directory / "encoder")
    return cases


def get_encoder_cases(encoder_directory: Path) -> dict[str, Case]:
    """With real passages, which are long enough for attention to be split among thread blocks."""
    from fixtures.tiny_encoders import write_tiny_encoder

    base = (
        *("--config", "transformer", "data.train=squad-2.0-course-dev", "train.max_steps=40"),
        f"model.pretrained={write_tiny_encoder(encoder_directory, max_positions=512)}",
    )
    create_case = partial(Case, base=base, is_fused=False, equals="encoder")
    return {
        "encoder": create_case(equals="encoder, uncaptured"),
        "encoder, uncaptured": create_case(("train.cuda_graphs=false",), is_captured=False),
    }


def run_case(case: Case, run: RunDirectory) -> RunDirectory:
    options = "train", "--out", str(run.path), *case.base, *case.settings
    if case.is_interrupted:
        command = [*case.launcher, *options, "train.checkpoint_minutes=0"]
        process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        while process.poll() is None and run.get_saved_step() < 5:
            time.sleep(0.01)
        process.send_signal(signal.SIGTERM)
        process.wait()
    run_command(*case.launcher, *options)
    return run


def check_training(directory: Path) -> bool:
    cases = get_cases(directory)
    has_passed = True
    with ThreadPoolExecutor(WORKER_COUNT) as pool:
        futures = {
            name: pool.submit(run_case, case, RunDirectory(directory / str(index)))
            for index, (name, case) in enumerate(cases.items())
        }
    print_header("run", "mean loss", "compared with", "verdict")
    for name, case in cases.items():
        reference_name = case.equals or "fp32"
        try:
            run = futures[name].result()
            problem = find_problem(case, run, futures[reference_name].result())
            loss = f"{statistics.mean(read_metric(run, 'loss')):.4f}"
        except RuntimeError as error:
            problem = str(error)
            loss = ""
        print_row(name, loss, reference_name, f"FAILED: {problem}" if problem else "ok")
        has_passed &= not problem
    return has_passed


def find_problem(case: Case, run: RunDirectory, reference: RunDirectory) -> str | None:
    result = run.read_result()
    kernels = dict(result.gpu_path)
    is_captured = kernels.pop("capture", False)
    if is_captured != case.is_captured or set(kernels.values() or [False]) != {case.is_fused}:
        return f"gpu_path is {result.gpu_path}"
    if bool(result.resumed_from_step) != case.is_interrupted:
        return f"resumed_from_step is {result.resumed_from_step}"
    if case.equals:
        return None if have_equal_weights(run, reference) else "the weights differ"
    loss, expected = (statistics.mean(read_metric(side, "loss")) for side in (run, reference))
    return None if abs(loss - expected) < LOSS_TOLERANCE * expected else "the loss differs"
