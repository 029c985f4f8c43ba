"""A job's memory, a GPU's runs and a sweep's disk follow the model."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from fixtures.tiny_encoders import write_tiny_encoder
from qa_dist.runs.footprint import estimate_footprint, read_encoder_size
from qa_dist.training.steps.backends import is_overlapped
from tests.helpers import build_spec, get_cli_error, invoke_cli, train_model, write_grid

BERT_LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "intermediate_size": 4096}
SWEEP = "sweep", "--grid", "grid.yaml", "--out", "sweep"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    directory = write_tiny_encoder(tmp_path_factory.mktemp("encoder"), max_positions=512)
    transformers.AutoModel.from_pretrained(directory).bfloat16().save_pretrained(directory)
    return directory


@pytest.fixture
def settings(encoder, project):
    write_grid(project, "transformer", "seeds: [1, 2, 3, 4]")
    return f"model.pretrained={encoder}", "data.train=train.json", "data.dev=dev.json"


@pytest.fixture
def large_settings(settings):
    """Give the cached encoder BERT-large's config, and a sparse file of its size."""
    directory = build_spec("transformer", *settings).data["pretrained"].directory
    config_text = (directory / "config.json").read_text()
    (directory / "config.json").write_text(json.dumps(json.loads(config_text) | BERT_LARGE))
    with (directory / "model-2.safetensors").open("wb") as file:
        file.truncate(4 * 335_000_000)
    read_encoder_size.cache_clear()
    yield settings
    (directory / "config.json").write_text(config_text)
    (directory / "model-2.safetensors").unlink()
    read_encoder_size.cache_clear()


def read_requests(capsys, *settings):
    """Return the gigabytes of each job, and the number of jobs."""
    output = invoke_cli(capsys, *SWEEP, "--cluster", "slurm", "--dry-run", *settings).out
    last_index = re.search(r"--array=0-(\d)", output)
    return int(re.search(r"--mem=(\d+)MB", output)[1]) / 1024, int(
        last_index[1]
    ) + 1 if last_index else 1


def test_small_encoders_share_a_job(settings, capsys):
    assert read_requests(capsys, *settings) == (2 + 4 * 3, 1)


def test_a_large_encoder_gets_its_own_gpu_and_more_memory(large_settings, capsys):
    assert read_requests(capsys, *large_settings) == (8, 4)
    on_cpus = *large_settings, "cluster.gpus_per_node=0", "train.batch_size=4"
    ddp_gb, _ = read_requests(capsys, *on_cpus, "cluster.nodes=4")
    zero_3 = "train.backend=deepspeed", "train.zero_stage=3"
    assert ddp_gb > 2 + 16 * 0.335
    assert read_requests(capsys, *on_cpus, "cluster.nodes=4", *zero_3)[0] < ddp_gb
    assert read_requests(capsys, *on_cpus, "cluster.nodes=4", "model.lora_rank=8")[0] < ddp_gb


def test_only_a_large_gradient_on_several_ranks_is_overlapped(large_settings, monkeypatch):
    assert not is_overlapped(build_spec("transformer", *large_settings))
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert is_overlapped(build_spec("transformer", *large_settings))
    assert not is_overlapped(build_spec("transformer", *large_settings, "model.lora_rank=8"))
    assert not is_overlapped(build_spec("tiny.yaml"))


def test_a_sweep_that_cannot_fit_is_refused_before_any_run(
    large_settings, project, capsys, monkeypatch
):
    output = invoke_cli(capsys, *SWEEP, "--dry-run", *large_settings).out
    assert "disk: about 5.4 GB when finished" in output
    assert "memory: up to about" in output
    usage = shutil.disk_usage(project)._replace(free=8 * 10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert "does not fit on its disk" in get_cli_error(capsys, *SWEEP, *large_settings)
    assert not (project / "sweep/runs").exists()


def test_the_estimates_match_the_files_of_a_run_from_16_bit_weights(settings, project):
    run = train_model("transformer", project / "run", *settings, "train.schedule=constant")
    spec = run.read_spec()
    cached = load_file(spec.data["pretrained"].directory / "model.safetensors")
    assert {tensor.dtype for tensor in cached.values()} == {torch.float32}
    footprint = estimate_footprint(spec)
    checkpoint_bytes = sum(file.stat().st_size for file in run.list_checkpoints()[0].iterdir())
    assert footprint.weight_bytes == pytest.approx(run.weights_file.stat().st_size, rel=0.1)
    assert footprint.checkpoint_bytes == pytest.approx(checkpoint_bytes, rel=0.1)
