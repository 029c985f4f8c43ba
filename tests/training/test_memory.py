"""`train.accumulation=auto`, activation checkpointing, and the copies that a step avoids."""

import pytest
import torch
from safetensors.torch import load_file

from fixtures.tiny_encoders import write_tiny_encoder
from qa_dist.errors import RunError
from qa_dist.model.core.weights import write_weights
from qa_dist.runs.process import GPU_LOAD_VARIABLE
from qa_dist.training.steps.data_parallel import DataParallelStep
from tests.helpers import LIMITED_NETWORK, assert_same_run, build_spec, get_cli_error, train_model

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_tiny_encoder(tmp_path_factory.mktemp("encoder"), num_hidden_layers=3)


@pytest.fixture
def settings(encoder, project):
    (project / "limited.py").write_text(LIMITED_NETWORK)
    return (
        *(f"model.pretrained={encoder}", "model.network=limited:Limited"),
        *("data.train=train.json", "data.dev=dev.json", "data.max_questions=24"),
        *("train.batch_size=8", "train.lr=0.01", "train.precision=fp32", "train.log_every=1"),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("limit", "accumulation", "is_recomputed"),
    [("max_rows=8", 1, False), ("max_rows=3", 4, False), ("needs_recomputation=true", 8, True)],
)
def test_auto_equals_the_setting_that_it_chose(
    settings, project, limit, accumulation, is_recomputed
):
    run = train_model("transformer", project / "auto", *settings, f"model.options.{limit}")
    result = run.read_result()
    assert (result.accumulation, result.activation_checkpointing) == (accumulation, is_recomputed)
    # Recomputation repeats the dropout masks, so it changes no bit.
    explicit = f"train.accumulation={accumulation}"
    assert_same_run(run, train_model("transformer", project / "explicit", *settings, explicit))


def test_a_run_keeps_its_choice_when_it_resumes_with_more_memory(settings, project):
    run = train_model(
        "transformer", project / "run", *settings, "model.options.max_rows=4", stop_after=1
    )
    assert not run.is_finished
    assert train_model("transformer", run.path, *settings).read_result().accumulation == 2
    assert_same_run(
        run, train_model("transformer", project / "b", *settings, "train.accumulation=2")
    )


def test_a_run_that_runs_out_of_memory_later_continues_from_its_checkpoint(settings, project):
    limit = "model.options.max_rows=4", "model.options.free_calls=3", "train.checkpoint_minutes=0"
    result = train_model("transformer", project / "run", *settings, *limit).read_result()
    assert (result.accumulation, result.resumed_from_step, result.steps) == (2, 2, 6)


def test_an_evaluation_that_runs_out_of_memory_splits_only_its_own_batches(settings, project):
    limited, plain = (
        train_model("transformer", project / name, *settings, *limit).read_result()
        for name, limit in (("limited", ["model.options.max_evaluated_rows=5"]), ("plain", []))
    )
    assert (limited.accumulation, limited.f1) == (1, plain.f1)
    assert limited.nll == pytest.approx(plain.nll, abs=1e-5)


def test_a_model_that_never_fits_names_the_remedies(settings, project):
    with pytest.raises(RunError, match=r"1 and activation checkpointing.*zero_stage=3"):
        train_model("transformer", project / "run", *settings, "model.options.max_rows=0")


def test_a_run_that_shares_its_gpu_leaves_the_choice_to_its_supervisor(
    settings, project, monkeypatch
):
    (project / "load").write_text("2")
    monkeypatch.setenv(GPU_LOAD_VARIABLE, str(project / "load"))
    with pytest.raises(torch.OutOfMemoryError):
        train_model("transformer", project / "run", *settings, "model.options.max_rows=3")
    assert not (project / "run/memory.json").exists()


def test_activation_checkpointing_keeps_fewer_activations(settings):
    def count_saved_values(*overrides):
        step = DataParallelStep(build_spec("transformer", *settings, *overrides), CPU, "fp32")
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.append(x.numel()) or x, lambda x: x
        ):
            step.run(0)
        return sum(sizes)

    assert count_saved_values("train.activation_checkpointing=true") < count_saved_values() / 3


def test_a_step_without_an_average_has_one_network_and_one_gradient(settings):
    step = DataParallelStep(build_spec("transformer", *settings), CPU, "fp32")
    step.run(0)
    assert step.averaged is step.network
    gradients = [*step.gradients, *(parameter.grad for parameter in step.network.parameters())]
    assert len({gradient.untyped_storage().data_ptr() for gradient in gradients}) == 1


def test_the_gradient_of_a_large_model_is_clipped_to_the_requested_norm(settings):
    step = DataParallelStep(build_spec("transformer", *settings), CPU, "fp32")
    step.gradients = [torch.full((40_000_000,), 0.1)]
    norms = []
    step.optimizer.update = lambda gradients, *_: norms.append(gradients[0][0] * 40_000_000**0.5)
    step._apply_gradient({"lr": torch.zeros(())})
    assert norms[0].item() == pytest.approx(step.config.clip, rel=0.01)


def test_a_checkpoint_loads_in_chunks_and_a_large_table_trains_alike(
    settings, tmp_path, monkeypatch
):
    spec = build_spec("transformer", *settings, "train.warmup_steps=0")
    expected = DataParallelStep(spec, CPU, "fp32")
    expected.run(0)
    expected.save(tmp_path)
    monkeypatch.setattr("qa_dist.training.steps.state._CHUNK_BYTES", 10_000)
    monkeypatch.setattr("qa_dist.training.steps.data_parallel._MIN_TABLE_SIZE", 1)
    actual = DataParallelStep(spec, CPU, "fp32")
    actual.load(tmp_path)
    assert actual.weights.equal(expected.weights)
    for step in actual, expected:
        step.run(1)
    torch.testing.assert_close(
        actual.optimizer.moments, expected.optimizer.moments, atol=1e-7, rtol=1e-4
    )


def test_the_library_reads_streamed_weights_of_any_type_and_layout(tmp_path):
    shared = torch.randn(3, 5)
    weights = {"flag": torch.tensor([True]), "tied": shared, "größe": shared.T, "row": shared[1]}
    weights |= {"count": torch.tensor(7), "empty": torch.ones(0, 2), "half": shared.bfloat16()}
    write_weights(tmp_path / "weights", weights)
    torch.testing.assert_close(load_file(tmp_path / "weights"), weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.zero_stage=3", "needs train.backend=deepspeed"),
        ("train.activation_checkpointing=true", "needs model.pretrained"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(tiny_config_path, capsys, setting, message):
    assert message in get_cli_error(capsys, "train", "--config", tiny_config_path, setting)
