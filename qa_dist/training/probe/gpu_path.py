"""Choose a run's fast paths on a GPU: the fused kernel for each kind of layer, and capture."""

import math
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from qa_dist.config.code import hash_training_code
from qa_dist.errors import InputError
from qa_dist.model.ops.precision import resolve_precision
from qa_dist.model.ops.recurrence import get_recurrent_layers
from qa_dist.model.serving.factory import build_sample_network
from qa_dist.runs.identity import compute_identity
from qa_dist.runs.run_directory import RunSpec
from qa_dist.storage import get_cache_root, hash_value
from qa_dist.training.probe.gpu_checks import check_capture, check_kernel
from qa_dist.training.probe.isolation import Check, ProbeResult, get_probe_result
from qa_dist.training.steps.backends import is_overlapped
from qa_dist.training.steps.capture import GraphExecutor
from qa_dist.training.steps.step import Step

CAPTURE = "capture"
GpuPath = dict[str, bool]  # whether each is used: {"lstm-100": True, CAPTURE: True}
ProbeResults = dict[str, ProbeResult]  # under the same keys

_REQUESTED = ProbeResult(matches=True, is_faster=True, detail="set in the config")


def probe_gpu(spec: RunSpec) -> ProbeResults:
    """Return a result for each fast path that the config leaves to `auto` or requests."""
    config = spec.config
    train = spec.config.train
    probe_results = {}
    # A rank without a GPU of its own is refused later, by the backend.
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    precision = resolve_precision(train.precision, device)
    batch_size = math.ceil(train.batch_size / int(os.environ.get("WORLD_SIZE", 1)))
    platform = _describe_platform(device)

    def probe(name: str, check: Check, *key: object) -> ProbeResult:
        file = (
            get_cache_root() / "probes" / f"{name}-{hash_value([platform, precision, *key])}.json"
        )
        if not file.exists():
            print(f"probing {name} on {platform['device']}", file=sys.stderr, flush=True)
        return get_probe_result(check, file)

    has_parts = config.model.family.has_interaction_layers
    layers = get_recurrent_layers(build_sample_network(config.model)) if has_parts else []
    for kind in sorted({layer.kind for layer in layers}):
        if precision == "fp32" and train.kernels == "fused":
            raise InputError(
                "train.kernels=fused needs fp16 or bf16 on a GPU; use train.kernels=auto"
            )
        if precision == "fp32":
            probe_results[kind] = ProbeResult(detail="the kernel needs fp16 or bf16")
        elif train.kernels == "fused":
            probe_results[kind] = _REQUESTED
        elif train.kernels == "auto":
            row_count = math.ceil(batch_size / train.micro_batch_count)
            check = partial(check_kernel, kind, precision, row_count, device)
            probe_results[kind] = probe(kind, check, row_count)

    if train.cuda_graphs is True:
        probe_results[CAPTURE] = _REQUESTED
    elif train.cuda_graphs == "auto" and train.backend == "ddp" and not is_overlapped(spec):
        path = choose_path(probe_results, {}, lambda _: None)
        rank_train = train.model_copy(update={"batch_size": batch_size})
        rank_config = config.model_copy(update={"train": rank_train})
        prepare_step = partial(apply_path, path)
        check = partial(
            check_capture, replace(spec, config=rank_config), prepare_step, precision, device
        )
        model_hash = compute_identity(rank_config, spec.data).step_cost_hash
        probe_results[CAPTURE] = probe(
            CAPTURE,
            check,
            model_hash,
            path,
            train.kernels,
            train.micro_batch_count,
            train.activation_checkpointing,
        )
    return probe_results


def choose_path(
    probe_results: ProbeResults, recorded: GpuPath, log: Callable[[str], None]
) -> GpuPath:
    """Choose the fast paths. A resumed run keeps its `recorded` kernels, for their rounding."""
    path = {}
    for name, result in probe_results.items():
        is_preferred = result.is_faster
        detail = result.detail
        if name in recorded and name != CAPTURE and result != _REQUESTED:
            is_preferred = recorded[name]
            detail += f"; the checkpoint used {'the fused kernel' if is_preferred else 'cuDNN'}"
        path[name] = result.matches and is_preferred
        if name == CAPTURE:
            log(f"step: {'captured' if path[name] else 'not captured'} ({detail})")
        else:
            log(f"{name}: {'fused kernel' if path[name] else 'cuDNN'} ({detail})")
    return path


def apply_path(path: GpuPath, step: Step) -> None:
    for network in (step.network, step.averaged):
        for layer in get_recurrent_layers(network):
            if path.get(layer.kind):
                layer.kernels = "fused"
    if path.get(CAPTURE):
        step.executor = GraphExecutor(step.device)


def _describe_platform(device: torch.device) -> dict[str, object]:
    platform: dict[str, object] = {
        "device": torch.cuda.get_device_name(device),
        "torch": [str(torch.__version__), torch.version.cuda, torch.backends.cudnn.version()],
        "code": hash_training_code(),
    }
    with suppress(PackageNotFoundError):
        platform["triton"] = version("triton")
    with suppress(FileNotFoundError):
        platform["driver"] = Path("/proc/driver/nvidia/version").read_text().partition("\n")[0]
    return platform
