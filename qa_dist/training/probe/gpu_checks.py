"""The probe's checks: each fast path against its reference, for values and for time."""

import os
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from qa_dist.model.ops.precision import autocast
from qa_dist.model.ops.recurrence import BiRNN
from qa_dist.runs.run_directory import RunSpec
from qa_dist.training.probe.isolation import ProbeResult
from qa_dist.training.steps.capture import GraphExecutor
from qa_dist.training.steps.data_parallel import DataParallelStep

# Of the relative error against fp32: several times what rounding causes.
KERNEL_TOLERANCES = {"fp16": 0.005, "bf16": 0.04}
_SEQUENCE_LENGTH = 150  # about the mean of SQuAD's passages
_STEP_COUNT = 6


def configure_gpu(is_strict: bool = False) -> None:
    """Make results repeatable, and let graphs of growing shapes reuse memory."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    torch.set_deterministic_debug_mode("error" if is_strict else "warn")
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def check_kernel(kind: str, precision: str, batch_size: int, device: torch.device) -> ProbeResult:
    error, speedup = measure_kernel(kind, precision, batch_size, device)
    detail = f"relative error {error:.1e}, {speedup:.1f}× cuDNN's speed"
    return ProbeResult(
        matches=error < KERNEL_TOLERANCES[precision], is_faster=speedup > 1, detail=detail
    )


def measure_kernel(
    kind: str, precision: str, batch_size: int, device: torch.device
) -> tuple[float, float]:
    """Return the fused recurrence's error and speedup against cuDNN, forward and backward."""
    configure_gpu()
    torch.cuda.set_device(device)
    torch.manual_seed(0)
    cell, size = kind.split("-")
    layer = BiRNN(cell, int(size), int(size)).to(device)
    x = torch.randn(batch_size, _SEQUENCE_LENGTH, int(size), device=device, requires_grad=True)
    lengths = torch.randint(1, _SEQUENCE_LENGTH + 1, (batch_size,), device=device)
    mask = torch.arange(_SEQUENCE_LENGTH, device=device)[:, None] < lengths[:, None, None]
    d_outputs = torch.randn(*x.shape[:2], 2 * int(size), device=device)

    def run_layer(kernels: str, precision: str) -> list[Tensor]:
        layer.kernels = kernels
        with autocast(device, precision):
            outputs = layer(x, lengths).float() * mask
        return [outputs, *torch.autograd.grad(outputs, [x, *layer.parameters()], d_outputs)]

    pairs = zip(run_layer("stock", "fp32"), run_layer("fused", precision), strict=True)
    errors = [(actual - expected).norm() / expected.norm() for expected, actual in pairs]
    error = torch.stack(errors).max().item()
    fused_seconds = _measure_seconds(partial(run_layer, "fused", precision))
    stock_seconds = _measure_seconds(partial(run_layer, "stock", precision))
    return error, stock_seconds / fused_seconds


def check_capture(
    spec: RunSpec,
    prepare_step: Callable[[DataParallelStep], None],
    precision: str,
    device: torch.device,
) -> ProbeResult:
    """Take the run's first steps captured and not, and require weights with equal bits."""
    configure_gpu(is_strict=spec.config.model.family.needs_strict_determinism)
    torch.cuda.set_device(device)

    def train(is_captured: bool) -> tuple[Tensor, float]:
        step = DataParallelStep(spec, device, precision)
        prepare_step(step)
        if is_captured:
            step.executor = GraphExecutor(device)
        seconds = _measure_seconds(lambda: [step.run(index) for index in range(_STEP_COUNT)])
        return step.weights.nan_to_num(), seconds

    (expected, eager_seconds) = train(False)
    (actual, captured_seconds) = train(True)
    difference = (actual - expected).abs().max().item()
    speedup = eager_seconds / captured_seconds
    detail = f"weights differ by {difference:.1g}, {speedup:.1f}× the uncaptured speed"
    return ProbeResult(matches=difference == 0, is_faster=speedup > 1, detail=detail)


def _measure_seconds(work: Callable[[], object]) -> float:
    """Return the shortest of several calls, since the first ones compile and capture."""
    durations = []
    for _ in range(4):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        durations.append(time.perf_counter() - start)
    return min(durations)
