"""Every outcome of the probe, and the path that follows from it."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from qa_dist.errors import InputError
from qa_dist.training.probe import gpu_path
from qa_dist.training.probe import isolation as probe
from qa_dist.training.probe.gpu_path import choose_path
from qa_dist.training.probe.isolation import ProbeResult, get_probe_result
from tests import probe_checks
from tests.helpers import ROOT, build_spec

FASTER = ProbeResult(matches=True, is_faster=True, detail="fast")
SLOWER = ProbeResult(matches=True, is_faster=False, detail="slow")
MISMATCHED = ProbeResult(matches=False, is_faster=True, detail="wrong")


@pytest.fixture
def cache_file(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return tmp_path / "result.json"


@pytest.mark.slow
def test_concurrent_runs_share_one_probe_and_a_corrupt_cache_is_rebuilt(cache_file):
    counter_file = cache_file.with_name("calls")
    check = partial(probe_checks.count_call_and_pass, counter_file)
    with ThreadPoolExecutor(3) as pool:
        probe_results = list(pool.map(get_probe_result, [check] * 3, [cache_file] * 3))
    assert [result.detail for result in probe_results] == ["fine"] * 3
    assert counter_file.read_text() == "x"
    os.utime(cache_file, (0, 0))
    get_probe_result(check, cache_file)
    assert counter_file.read_text() == "x"
    cache_file.write_text("{")
    assert get_probe_result(check, cache_file).matches
    assert counter_file.read_text() == "xx"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("check", "expected_detail"),
    [
        (probe_checks.raise_error, "RuntimeError: ptxas failed"),
        (probe_checks.segfault, "status -11"),
        (probe_checks.hang, "timed out"),
    ],
)
def test_a_crash_or_a_hang_rejects_the_path_until_the_verdict_expires(
    check, expected_detail, cache_file, monkeypatch
):
    with monkeypatch.context() as patch:
        if check is probe_checks.hang:
            patch.setattr(probe, "TIMEOUT_SECONDS", 5)
        result = get_probe_result(check, cache_file)
    log = []
    assert choose_path({"gru-8": result}, {}, log.append) == {"gru-8": False}
    assert log[0].startswith("gru-8: cuDNN")
    assert expected_detail in log[0]
    assert get_probe_result(probe_checks.receive_interrupt, cache_file) == result
    os.utime(cache_file, (0, 0))
    assert get_probe_result(probe_checks.receive_interrupt, cache_file).matches


@pytest.mark.slow
def test_out_of_memory_is_raised_and_not_cached(cache_file):
    with pytest.raises(torch.OutOfMemoryError):
        get_probe_result(probe_checks.exhaust_memory, cache_file)
    assert not cache_file.exists()


@pytest.mark.parametrize(
    ("name", "result", "recorded", "expected"),
    [
        ("gru-8", FASTER, None, True),
        ("gru-8", SLOWER, None, False),
        ("gru-8", MISMATCHED, None, False),
        ("gru-8", FASTER, False, False),
        ("gru-8", SLOWER, True, True),
        ("gru-8", MISMATCHED, True, False),
        ("capture", FASTER, False, True),
        ("capture", SLOWER, True, False),
        ("capture", MISMATCHED, True, False),
    ],
)
def test_path_must_match_and_be_faster_and_resume_keeps_its_kernels(
    name, result, recorded, expected
):
    log = []
    recorded_path = {} if recorded is None else {name: recorded}
    assert choose_path({name: result}, recorded_path, log.append) == {name: expected}
    assert result.detail in log[0]


@pytest.fixture
def probe_mock_gpu(tiny_config_path, monkeypatch):
    """Return a function that gives a config's GPU path, and the cache file of each check."""

    def probe_config(*overrides, device_name="H100"):
        files = {}

        def record_check(check, file):
            files[file.name.rpartition("-")[0]] = file
            return FASTER

        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: device_name)
        monkeypatch.setattr(gpu_path, "get_probe_result", record_check)
        spec = build_spec(
            tiny_config_path, "model.attention=dual", "train.precision=auto", *overrides
        )
        probe_results = gpu_path.probe_gpu(spec)
        return choose_path(probe_results, {}, print), files

    return probe_config


@pytest.mark.parametrize(
    ("settings", "expected_path", "expected_checks"),
    [
        ([], "capture gru-32 lstm-8", "capture gru-32 lstm-8"),
        (["train.kernels=fused", "train.cuda_graphs=true"], "capture gru-32 lstm-8", ""),
        (["train.kernels=stock"], "capture", "capture"),
        (["train.kernels=stock", "train.cuda_graphs=false"], "", ""),
        (["train.precision=fp32"], "capture", "capture"),
        (["train.backend=deepspeed"], "gru-32 lstm-8", "gru-32 lstm-8"),
    ],
)
def test_only_auto_settings_are_probed(probe_mock_gpu, settings, expected_path, expected_checks):
    path, files = probe_mock_gpu(*settings)
    assert sorted(name for name in path if path[name]) == expected_path.split()
    assert sorted(files) == expected_checks.split()


def test_the_fused_kernel_in_fp32_is_an_error(probe_mock_gpu):
    with pytest.raises(InputError, match="needs fp16 or bf16"):
        probe_mock_gpu("train.kernels=fused", "train.precision=fp32")


def test_verdicts_are_cached_by_device_code_and_architecture(probe_mock_gpu, monkeypatch):
    _, original = probe_mock_gpu()

    def get_repeated_checks(*overrides, **options):
        _, files = probe_mock_gpu(*overrides, **options)
        return {name for name in files if files[name] != original[name]}

    assert get_repeated_checks("train.seed=5", "train.lr=0.1", "train.epochs=7") == set()
    assert get_repeated_checks("model.head=mlp") == {"capture"}
    assert get_repeated_checks(device_name="A100") == set(original)
    monkeypatch.setattr(gpu_path, "hash_training_code", lambda: "edited")
    assert get_repeated_checks() == set(original)
