"""Several runs on one GPU."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from qa_dist.config.schema import ClusterConfig
from qa_dist.errors import RunError
from qa_dist.jobs.cuda_driver import Gpu, open_client
from qa_dist.jobs.devices import Devices, count_runs_per_gpu
from qa_dist.jobs.mps import run_mps
from qa_dist.runs.mps_clients import CONTROL_PROGRAM, PIPE_VARIABLE, kill_process_tree
from qa_dist.runs.process import GPU_LOAD_VARIABLE
from qa_dist.runs.signals import ExitStatus
from qa_dist.training import exits
from qa_dist.training.worker import start_backend
from tests.helpers import (
    assert_same_run,
    build_spec,
    invoke_cli,
    list_runs,
    require_programs,
    run_cli,
    run_process,
    train_model,
    write_grid,
)

AUTO = ClusterConfig()

# Fails while the supervisor has put another run on its GPU.
OUT_OF_MEMORY_PLUGIN = """
import os
import torch
from qa_dist.model.attention import Dot
from qa_dist.runs.process import count_runs_on_gpu

class OutOfMemory(Dot):
    def scores(self, c, q):
        assert os.environ["CUDA_VISIBLE_DEVICES"].startswith("GPU-")
        if count_runs_on_gpu() > 1:
            raise torch.OutOfMemoryError()
        return super().scores(c, q)
"""

HANGING_PLUGIN = """
import pathlib, time
from qa_dist.model.attention import Dot
from qa_dist.training import watchdog

class HangsOnce(Dot):
    def scores(self, c, q):
        if not (marker := pathlib.Path("has-hung")).exists():
            marker.touch()
            watchdog.TIMEOUT_SECONDS = 2
            time.sleep(600)
        return super().scores(c, q)
"""
# The functions that qa_dist calls. torch finds no usable driver in it.
MOCK_DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = atoi(getenv("MOCK_GPU_COUNT")); return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, device, 16); return 0; }
int cuDeviceGetUuid_v2(char *uuid, int device) {
    memset(uuid, getenv("MOCK_MIG") ? 9 + device : device, 16);
    return 0;
}
int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    *bytes = (size_t)(getenv("MOCK_MIG") ? 20 : 80) << 30;
    return 0;
}
int cuDevicePrimaryCtxRetain(void **context, int device) {
    if (getenv("MOCK_NO_SERVER")) return 0;
    FILE *clients = fopen(getenv("MOCK_CLIENTS"), "a");
    fprintf(clients, "%d\n", getpid());
    return fclose(clients);
}
"""
MOCK_CONTROL = """
cd "$(dirname "$MOCK_CLIENTS")"
[ "$1" = -d ] && exit
read -r command server client
echo "$command" >> commands
case $command in
    get_server_list) echo 77;;
    get_client_list) cat clients;;
    terminate_client) cut -d ' ' -f 1,3 "/proc/$client/stat" >> terminated;;
esac
"""


@pytest.fixture
def mock_gpus(tmp_path, install_script, monkeypatch):
    """Install a mock CUDA driver and MPS daemon, and return the directory of their records."""
    require_programs("cc")
    (directory := tmp_path / "driver").mkdir()
    command = ["cc", "-shared", "-fPIC", "-o", directory / "libcuda.so.1", "-x", "c", "-"]
    subprocess.run(command, input=MOCK_DRIVER, text=True, check=True)
    install_script(CONTROL_PROGRAM, MOCK_CONTROL)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(directory))
    monkeypatch.setenv("MOCK_CLIENTS", str(directory / "clients"))
    monkeypatch.setenv("MOCK_GPU_COUNT", "2")
    return directory


def test_gpus_are_allocated_evenly_up_to_runs_per_gpu(tmp_path):
    devices, packed = Devices(["3", "5"], 8, 9, 1, tmp_path), ClusterConfig(runs_per_gpu=2)
    allocations = [devices.allocate(str(run), packed) for run in range(5)]
    assert [variables["CUDA_VISIBLE_DEVICES"] for variables in allocations[:4]] == [
        "3",
        "5",
        "3",
        "5",
    ]
    assert allocations[4] is None
    devices.release("1")
    assert [Path(variables[GPU_LOAD_VARIABLE]).read_text() for variables in allocations[:2]] == [
        "2",
        "1",
    ]
    assert devices.allocate("exclusive", ClusterConfig(runs_per_gpu=1)) is None
    assert devices.allocate("4", packed)["CUDA_VISIBLE_DEVICES"] == "5"


def test_a_requested_thread_count_is_honoured(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert Devices([], 8, 2, 1, tmp_path).allocate("a", AUTO)["OMP_NUM_THREADS"] == "1"


def test_cores_are_divided_among_runs(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    devices = Devices([], 8, 2, 1, tmp_path)
    assert devices.allocate("a", AUTO)["OMP_NUM_THREADS"] == "4"
    assert devices.allocate("b", ClusterConfig(tasks_per_node=2))["OMP_NUM_THREADS"] == "2"
    assert devices.allocate("c", AUTO) is None


def test_auto_does_not_pack_onto_gpus_of_a_multi_rank_run(tmp_path):
    devices = Devices(["0", "1"], 8, 9, 4, tmp_path)
    assert devices.allocate("multi-gpu", ClusterConfig(gpus_per_node=2))
    assert devices.allocate("single", AUTO) is None


def test_auto_packs_fewer_runs_after_one_runs_out_of_memory(tmp_path):
    devices = Devices(["0"], 8, 9, 3, tmp_path)
    assert [bool(devices.allocate(name, AUTO)) for name in "abcd"] == [True, True, True, False]
    for name in "cba":
        assert devices.reduce_packing(name)
        devices.release(name)
        assert bool(devices.allocate(name, AUTO)) == (name == "a")
    assert not devices.reduce_packing("a")  # it was the only run on the GPU


@pytest.mark.parametrize(
    ("gigabytes", "gpu_count", "core_count", "expected"),
    [(80, 1, 64, 8), (80, 2, 6, 3), (15, 1, 64, 2), (4, 1, 64, 1), (80, 0, 5, 5)],
)
def test_auto_is_limited_by_memory_and_cores(gigabytes, gpu_count, core_count, expected):
    assert count_runs_per_gpu([Gpu("GPU-0", gigabytes << 30)] * gpu_count, core_count) == expected


def test_gpus_are_found_without_nvidia_smi(mock_gpus, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("PATH", "")
    script = "from qa_dist.jobs.devices import *; print(*list_visible_gpus())"
    names = run_process(sys.executable, "-c", script).stdout.split()
    assert [name[:12] for name in names] == ["GPU-00000000", "GPU-01010101"]


def test_a_mig_instance_has_its_own_memory_and_takes_one_run(mock_gpus, monkeypatch):
    monkeypatch.setenv("MOCK_MIG", "1")
    with open_client(os.environ) as (_, gpus):
        assert [(gpu.uuid[:4], gpu.memory_bytes >> 30) for gpu in gpus] == [("MIG-", 20)] * 2
    assert count_runs_per_gpu(gpus, core_count=64) == 1


@pytest.mark.parametrize("is_site_daemon", [False, True])
@pytest.mark.parametrize("has_server", [False, True])
def test_mps_is_used_only_if_the_daemon_lists_a_client(
    mock_gpus, monkeypatch, is_site_daemon, has_server
):
    if not has_server:  # CUDA then works without MPS, and reports no error
        monkeypatch.setenv("MOCK_NO_SERVER", "1")
    if is_site_daemon:
        monkeypatch.setenv(PIPE_VARIABLE, str(mock_gpus))
    with open_client(os.environ) as (_, gpus):
        pass
    with patch.dict(os.environ), run_mps(gpus) as is_serving:
        assert is_serving == has_server
        assert (PIPE_VARIABLE in os.environ) == (has_server or is_site_daemon)
    assert ("quit" in (mock_gpus / "commands").read_text()) != is_site_daemon


def test_a_client_is_terminated_before_it_is_killed(mock_gpus, monkeypatch):
    monkeypatch.setenv(PIPE_VARIABLE, str(mock_gpus))
    with (
        subprocess.Popen(["sleep", "60"]) as client,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as neighbour,
    ):
        (mock_gpus / "clients").write_text(f"{client.pid}\n{neighbour.pid}\n")
        kill_process_tree(client)
    assert client.returncode == -signal.SIGKILL
    assert (mock_gpus / "terminated").read_text() == f"{client.pid} S\n"  # it was still alive


@pytest.mark.parametrize("is_gpu_hung", [False, True])
def test_a_rank_exits_with_no_gpu_work_in_flight(monkeypatch, is_gpu_hung):
    events = []
    is_idle = threading.Event()
    if not is_gpu_hung:
        is_idle.set()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "synchronize", lambda _: is_idle.wait() and events.append("idle")
    )
    monkeypatch.setattr(exits, "SYNCHRONIZATION_TIMEOUT_SECONDS", 0.1 if is_gpu_hung else 60)
    monkeypatch.setattr(exits, "terminate_clients", events.append)
    monkeypatch.setattr(os, "_exit", events.append)
    exits.run_and_exit(lambda: ExitStatus.STOPPED)
    assert events == [{os.getpid()} if is_gpu_hung else "idle", ExitStatus.STOPPED]
    is_idle.set()


def test_amd_gpus_are_refused(monkeypatch, tiny_config_path):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(RunError, match="AMD GPUs"):
        start_backend(build_spec(tiny_config_path))


@pytest.mark.slow
def test_a_hung_rank_counts_as_a_crash_and_is_retried(tiny_config_path, tmp_path):
    (tmp_path / "hanging.py").write_text(HANGING_PLUGIN)
    grid = write_grid(tmp_path, tiny_config_path)
    run_cli("sweep", "--grid", grid, "model.attention=hanging:HangsOnce", cwd=tmp_path)
    log = next(tmp_path.glob("sweeps/grid/jobs/*.log")).read_text()
    assert "crashed the rank hung" in log
    assert "in scores" in list_runs(tmp_path / "sweeps/grid")[0].get_log_file(0).read_text()


@pytest.mark.parametrize(
    ("settings", "job_count", "cpu_count", "memory_gb"),
    [
        ([], 3, 4, 14),
        (["cluster.cpus_per_task=2"], 6, 2, 8),
        (["cluster.memory_gb=11"], 4, 3, 11),
        (["cluster.runs_per_gpu=1"], 12, 2, 5),
        (["cluster.runs_per_gpu=6", "cluster.cpus_per_task=2"], 2, 12, 20),
        (["cluster.gpus_per_node=0"], 12, 2, 5),
        (["cluster.nodes=2"], 12, 2, 5),
    ],
)
def test_slurm_jobs_are_packed_within_the_requested_resources(
    capsys, tmp_path, settings, job_count, cpu_count, memory_gb
):
    command = "sweep", "--grid", "demo", "--cluster", "slurm", "--dry-run", "--out", tmp_path
    script = invoke_cli(capsys, *command, *settings).out
    assert f"#SBATCH --array=0-{job_count - 1}%" in script
    assert f"#SBATCH --cpus-per-task={cpu_count}\n" in script
    assert f"#SBATCH --mem={1024 * memory_gb}MB\n" in script


@pytest.mark.slow
def test_packed_runs_are_retried_sequentially_after_out_of_memory(
    tiny_config_path, tmp_path, mock_gpus
):
    (tmp_path / "oom.py").write_text(OUT_OF_MEMORY_PLUGIN)
    mock_gpu = {"CUDA_VISIBLE_DEVICES": "3", "MOCK_GPU_COUNT": "1"}
    grid = write_grid(tmp_path, tiny_config_path, "seeds: [1, 2]")
    settings = "model.attention=oom:OutOfMemory", "cluster.retries=0", "--out", tmp_path / "out"
    run_cli("sweep", "--grid", grid, *settings, cwd=tmp_path, env=os.environ | mock_gpu)
    assert "deferred out of GPU memory" in next(tmp_path.glob("out/jobs/*.log")).read_text()
    for seed, run in enumerate(list_runs(tmp_path / "out"), 1):
        unpacked_run = train_model(
            tiny_config_path,
            tmp_path / f"unpacked-{seed}",
            "model.attention=dot",
            f"train.seed={seed}",
        )
        assert_same_run(run, unpacked_run)
