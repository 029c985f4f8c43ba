"""The engines for large encoders, on three real ranks: overlapped DDP and ZeRO 3."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file

import qa_dist
from fixtures.tiny_encoders import write_tiny_encoder
from qa_dist.runs.run_directory import RunDirectory
from tests.helpers import (
    LIMITED_NETWORK,
    ROOT,
    assert_same_run,
    build_spec,
    read_metrics,
    run_process,
    train_model,
)

pytestmark = pytest.mark.slow

ZERO_3 = "train.backend=deepspeed", "train.zero_stage=3"
METHODS = {
    "plain": (),
    "adapted": (
        *("model.hybrid=true", "model.hidden_size=4", "model.modeling_layers=1"),
        *("model.lora_rank=2", "train.head_lr=0.02", "train.ema=0.5"),
    ),
}
RECOMPUTED = ("train.activation_checkpointing=true",)
TEST_SET = ("data.test=dev.json",)
LIMITED = "model.network=limited:Limited", "model.options.max_rows=4"
DROPOUT = "model.dropout=0.1", "train.eval_every=76"  # training goes on after an evaluation
CASES = {  # the settings, and the stop request's polls before each interruption
    "ddp-limited": (LIMITED + RECOMPUTED, []),
    "ddp-bf16": (("train.precision=bf16",), []),
    "ddp-dropout": (DROPOUT, []),
    "ddp-dropout-resumed": (DROPOUT, [2]),
    "zero-limited": (ZERO_3 + LIMITED + RECOMPUTED + TEST_SET, []),
    "zero-adapted": (ZERO_3 + METHODS["adapted"], [2]),
    "zero-dropout": (ZERO_3 + DROPOUT, []),
    "zero-dropout-resumed": (ZERO_3 + DROPOUT, [2, 1]),  # the second is within the evaluation
}


@pytest.fixture(scope="module")
def settings(tiny_config_path, tmp_path_factory):
    encoder = write_tiny_encoder(tmp_path_factory.mktemp("encoder"), num_hidden_layers=2)
    return (
        f"model.pretrained={encoder}",
        *(f"data.{role}={tiny_config_path.with_name(f'{role}.json')}" for role in ("train", "dev")),
        *("train.lr=0.003", "train.warmup_steps=0", "train.precision=fp32", "train.log_every=1"),
        *("train.epochs=1", "train.batch_size=19", "model.dropout=0"),
    )


@pytest.fixture(scope="module")
def runs(settings, tiny_config_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    (directory / "limited.py").write_text(LIMITED_NETWORK)
    runs = {name: RunDirectory(directory / name) for name in CASES}
    starts = []
    for name, (overrides, interruptions) in CASES.items():
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(directory)
            patch.chdir(tiny_config_path.parent)
            runs[name].create(build_spec("transformer", *settings, *overrides))
        starts += [(str(runs[name].path), polls) for polls in [*interruptions, None]]
    (directory / "cases.json").write_text(json.dumps(starts))
    run_process(
        *("torchrun", "--standalone", "--nproc_per_node", 3),
        *("-m", "tests.system.rank_driver", directory / "cases.json"),
        env=os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{directory}"},
    )
    return runs


@pytest.fixture(scope="module")
def single_process_runs(settings, tmp_path_factory):
    return {
        name: train_model("transformer", tmp_path_factory.mktemp(name), *settings, *method)
        for name, method in METHODS.items()
    }


@pytest.mark.parametrize("name", [name for name in CASES if "dropout" not in name])
def test_three_ranks_agree_with_one_process(runs, single_process_runs, name):
    reference = single_process_runs["adapted" if "adapted" in name else "plain"]
    tolerance = 2e-2 if "bf16" in name else 1e-4
    assert runs[name].read_result().world_size == 3
    assert runs[name].read_result().parameters == reference.read_result().parameters
    for actual, expected in zip(read_metrics(runs[name]), read_metrics(reference), strict=True):
        for key in actual.keys() & {"loss", "dev_nll", "train_nll"}:
            assert actual[key] == pytest.approx(expected[key], abs=tolerance)


def test_a_test_set_is_answered_with_sharded_weights(runs):
    run = runs["zero-limited"]
    assert run.test_predictions_file.read_text() == (run / "predictions.json").read_text()


@pytest.mark.parametrize("backend", ["ddp", "zero"])
def test_an_interrupted_run_ends_with_the_same_weights(runs, backend):
    resumed = runs[f"{backend}-dropout-resumed"]
    assert resumed.read_result().resumed_from_step == {"ddp": 3, "zero": 4}[backend]
    assert_same_run(resumed, runs[f"{backend}-dropout"])


@pytest.mark.parametrize("backend", ["ddp", "zero"])
def test_ranks_split_their_batches_until_they_fit(runs, backend):
    assert runs[f"{backend}-limited"].read_result().accumulation == 2  # 7 examples, 4 at a time


def test_mixed_precision_sends_half_precision_and_only_the_rows_in_use(runs):
    run = runs["ddp-bf16"]
    sizes = dict.fromkeys(["torch.bfloat16", "torch.uint8"], 0)
    for dtype, size in json.loads((run / "messages.json").read_text()):
        sizes[dtype] += size
    result = run.read_result()
    assert 0.5 < sizes["torch.bfloat16"] / (result.steps * result.parameters) < 0.95


def test_a_sharded_run_saves_a_whole_model(runs, single_process_runs):
    actual, expected = (
        qa_dist.load(run.path).answer(context="Ada lives in Oslo.", question="Where?")
        for run in (runs["zero-adapted"], single_process_runs["adapted"])
    )
    assert actual.text == expected.text
    assert actual.probability == pytest.approx(expected.probability, rel=1e-3)
    name = "model.bert.embeddings.word_embeddings.weight"
    torch.testing.assert_close(
        load_file(runs["zero-limited"].weights_file)[name],
        load_file(single_process_runs["plain"].weights_file)[name],
        atol=1e-3,
        rtol=0,
    )
