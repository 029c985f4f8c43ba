"""Several runs on one GPU."""

import os
from pathlib import Path

import pytest

from qa_dist.config.schema import ClusterConfig
from qa_dist.jobs import mps
from qa_dist.jobs.devices import Devices, count_runs_per_gpu
from qa_dist.runs.process import GPU_LOAD_VARIABLE
from tests.helpers import assert_same_run, invoke_cli, list_runs, run_cli, train_model, write_grid

AUTO = ClusterConfig()

# Fails while the supervisor has put another run on its GPU.
OUT_OF_MEMORY_PLUGIN = """
import torch
from qa_dist.model.attention import Dot
from qa_dist.runs.process import count_runs_on_gpu

class OutOfMemory(Dot):
    def scores(self, c, q):
        if count_runs_on_gpu() > 1:
            raise torch.OutOfMemoryError()
        return super().scores(c, q)
"""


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


def test_cores_are_divided_among_runs(tmp_path):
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
    ("megabytes", "gpu_count", "core_count", "expected"),
    [(81559, 1, 64, 8), (81559, 2, 6, 3), (15360, 1, 64, 2), (4096, 1, 64, 1), ("[N/A]", 1, 5, 5)],
)
def test_auto_is_limited_by_memory_and_cores(
    install_script, megabytes, gpu_count, core_count, expected
):
    install_script("nvidia-smi", f"echo '{megabytes}'")
    assert count_runs_per_gpu(gpu_count, core_count) == expected


@pytest.mark.parametrize(
    ("daemon_status", "client_status", "expected"), [(0, 0, ["0", "1"]), (0, 1, None), (1, 0, None)]
)
def test_mps_is_used_only_if_a_client_can_connect_and_is_always_stopped(
    install_script, tmp_path, monkeypatch, daemon_status, client_status, expected
):
    install_script(mps._CONTROL, f'cat >> "{tmp_path}/commands"; exit {daemon_status}')
    monkeypatch.setattr(mps, "_TEST_CLIENT", f"raise SystemExit({client_status})")
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with mps.run_mps(["3", "5"]) as client_gpus:
        assert client_gpus == expected
        assert ("CUDA_MPS_PIPE_DIRECTORY" in os.environ) == bool(expected)
    assert (tmp_path / "commands").read_text() == "quit\n"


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
def test_packed_runs_are_retried_sequentially_after_out_of_memory(tiny_config_path, tmp_path):
    (tmp_path / "oom.py").write_text(OUT_OF_MEMORY_PLUGIN)
    mock_gpu = {"CUDA_VISIBLE_DEVICES": "mock", "CUDA_MPS_PIPE_DIRECTORY": str(tmp_path)}
    grid = write_grid(tmp_path, tiny_config_path, "seeds: [1, 2]")
    settings = "model.attention=oom:OutOfMemory", "cluster.retries=0", "--out", tmp_path
    run_cli("sweep", "--grid", grid, *settings, cwd=tmp_path, env=os.environ | mock_gpu)
    assert "deferred out of GPU memory" in next(tmp_path.glob("jobs/*.log")).read_text()
    for seed, run in enumerate(list_runs(tmp_path), 1):
        unpacked_run = train_model(
            tiny_config_path,
            tmp_path / f"unpacked-{seed}",
            "model.attention=dot",
            f"train.seed={seed}",
        )
        assert_same_run(run, unpacked_run)
