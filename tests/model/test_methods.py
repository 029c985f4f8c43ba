"""Hybrids, users' networks, frozen weights, learning rates and first stages, on a tiny encoder."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file

import qa_dist
from fixtures.tiny_encoders import FAMILIES, write_tiny_encoder
from qa_dist.config.schema import ModelConfig
from qa_dist.model.core.span_model import compute_span_losses
from qa_dist.model.transformer.batches import SubwordBatch
from qa_dist.model.transformer.hybrid import HybridNetwork
from qa_dist.model.transformer.network import build_encoder, read_encoder_config
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.schedule import Schedule
from qa_dist.training.steps.data_parallel import DataParallelStep
from tests.helpers import (
    assert_same_run,
    build_spec,
    get_cli_error,
    invoke_cli,
    read_code_blocks,
    run_cli,
    train_model,
)

CPU = torch.device("cpu")
EXAMPLE = {"context": "Bo keeps bees. Ada lives in New Delhi.", "question": "Where does Ada live?"}
HYBRID = "model.hybrid=true", "model.hidden_size=4", "model.modeling_layers=1"


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_tiny_encoder(tmp_path_factory.mktemp("encoder"), num_hidden_layers=2)


@pytest.fixture(scope="module")
def settings(encoder, tiny_config_path):
    return (
        f"model.pretrained={encoder}",
        *(f"data.{role}={tiny_config_path.with_name(f'{role}.json')}" for role in ("train", "dev")),
        *("train.lr=0.01", "train.warmup_steps=0", "train.precision=fp32", "train.log_every=2"),
    )


@pytest.fixture(scope="module")
def first_run(settings, tmp_path_factory):
    return train_model("transformer", tmp_path_factory.mktemp("first"), *settings)


@pytest.fixture
def documented_networks(project):
    (project / "mine.py").write_text(read_code_blocks("docs/methods.md", "python")[0])


def build_step(*settings):
    return DataParallelStep(build_spec("transformer", *settings), CPU, "fp32")


def read_weights(run):
    return load_file(run.model_directory / "weights.safetensors")


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        HYBRID,
        (*HYBRID, "model.attention=dual", "model.lora_rank=2", "train.head_lr=0.02"),
        ("model.frozen_layers=1", "train.layer_lr_decay=0.5"),
        ("model.network=mine:Gated",),
    ],
    ids=" ".join,
)
@pytest.mark.usefixtures("documented_networks")
def test_a_method_learns_resumes_exactly_and_passes_the_checks(settings, method, tmp_path, capsys):
    settings = *settings, *method, "train.epochs=6"
    train_model("transformer", tmp_path / "run", *settings, stop_after=3)
    run = train_model("transformer", tmp_path / "run", *settings)
    assert_same_run(run, train_model("transformer", tmp_path / "uninterrupted", *settings))
    losses = [line.loss for line in run.read_metrics() if line.loss]
    assert losses[-1] < losses[0] - 0.5
    invoke_cli(capsys, "evaluate", "dev.json", run.path / "predictions.json")
    invoke_cli(capsys, "export", run.path, "exported")
    assert qa_dist.load("exported").answer(**EXAMPLE) == qa_dist.load(run.path).answer(**EXAMPLE)
    invoke_cli(capsys, "check-model", *settings)


@pytest.mark.usefixtures("documented_networks")
def test_the_documented_distillation_adds_the_teachers_cross_entropy(settings, first_run):
    method = "model.network=mine:Distilled", f"model.options.teacher={first_run.path}"
    start = f"model.init_from={first_run.path}", "model.dropout=0"
    plain, distilled = build_step(*settings, *start), build_step(*settings, *start, *method)
    examples = plain.schedule.get_batch(0)
    batch = plain.featurizer.build_batch(
        {key: torch.tensor(x) for key, x in plain.featurizer.compute_indices(examples).items()}
    )
    entropy = torch.distributions.Categorical(logits=plain.network(batch)).entropy().sum(1).mean()
    plain.run(0)
    distilled.run(0)
    assert distilled.read_loss_sum() - plain.read_loss_sum() == pytest.approx(entropy.item(), 1e-4)
    assert distilled.network.state_dict().keys() == plain.network.state_dict().keys()


def test_a_teachers_weights_are_part_of_the_id(settings, documented_networks, tmp_path):
    method = "model.network=mine:Distilled", f"model.options.teacher={tmp_path}"
    ids = set()
    (tmp_path / "model.json").touch()
    for content in b"a", b"b":
        (tmp_path / "weights.safetensors").write_bytes(content)
        ids.add(build_spec("transformer", *settings, *method).identity.id)
    assert len(ids) == 2


@pytest.mark.parametrize("method", ["model.lora_rank=2", "model.frozen_layers=1"])
def test_frozen_weights_are_stored_once_and_the_export_is_whole(
    settings, first_run, method, tmp_path, capsys
):
    settings = *settings, "train.schedule=constant", method, f"model.init_from={first_run.path}"
    runs = [
        train_model("transformer", tmp_path / f"run{seed}", *settings, f"train.seed={seed}")
        for seed in (1, 2)
    ]
    first, second = (run.model_directory / "pretrained/model.safetensors" for run in runs)
    assert first.samefile(second)
    checkpoint = torch.load(runs[0].list_checkpoints()[0] / "optimizer.pt")
    for names in read_weights(runs[0]), checkpoint["weights"]:
        assert not any("embeddings" in name or "base_layer" in name for name in names)
    assert len(checkpoint["optimizer"]["state"]) == len(checkpoint["weights"])

    invoke_cli(capsys, "export", runs[0].path, tmp_path / "hf", "--format", "transformers")
    exported = transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path / "hf")
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(
        "a", "b", return_tensors="pt"
    )
    expected = qa_dist.load(runs[0].path).network.model(**inputs).start_logits
    torch.testing.assert_close(exported(**inputs).start_logits, expected, atol=1e-4, rtol=0)
    initial = read_weights(first_run)
    changed = {
        name for name, x in exported.state_dict().items() if not x.equal(initial[f"model.{name}"])
    }
    assert {"qa_outputs.weight", "bert.encoder.layer.1.output.dense.weight"} <= changed
    assert "bert.embeddings.word_embeddings.weight" not in changed
    assert ("bert.encoder.layer.0.output.dense.weight" in changed) == ("lora" in method)

    # A third stage starts from the merged weights.
    network = build_step(*settings[:-2], f"model.init_from={runs[0].path}").network
    torch.testing.assert_close(network.model.state_dict(), exported.state_dict())


def test_layer_wise_and_head_rates_equal_pytorchs_parameter_groups(settings):
    recipe = "train.layer_lr_decay=0.5", "train.head_lr=0.03", "train.weight_decay=0.5"
    step = build_step(
        *settings, *recipe, "train.schedule=constant", "train.clip=0", "model.dropout=0"
    )
    reference = copy.deepcopy(step.network)
    rates = {"embeddings": 0.0025, "layer.0": 0.005, "layer.1": 0.01, "qa_outputs": 0.03}
    optimizer = torch.optim.AdamW(
        {"params": [parameter], "lr": rate, "weight_decay": 0.5 * (parameter.ndim > 1)}
        for name, parameter in reference.named_parameters()
        for part, rate in rates.items()
        if part in name
    )
    for index in range(3):
        indices = step.featurizer.compute_indices(step.schedule.get_batch(index))
        batch = step.featurizer.build_batch({key: torch.tensor(x) for key, x in indices.items()})
        optimizer.zero_grad()
        compute_span_losses(reference(batch), batch.targets).mean().backward()
        optimizer.step()
        step.run(index)
    for actual, expected in zip(step.network.parameters(), reference.parameters(), strict=True):
        if (
            actual.ndim > 1
        ):  # some biases have no gradient but rounding errors, which Adam scales up
            torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_deepspeed_matches_ddp_and_resumes_with_frozen_weights(settings, tmp_path):
    method = *HYBRID, "model.lora_rank=2", "train.head_lr=0.02", "train.layer_lr_decay=0.5"
    settings = *settings, *method, "model.dropout=0", "train.schedule=constant"
    expected = train_model("transformer", tmp_path / "ddp", *settings).read_metrics()[-1]
    for epochs in (1, 2):
        options = "--out", tmp_path / "zero", "train.backend=deepspeed", f"train.epochs={epochs}"
        run_cli("train", *options[:2], *settings, *options[2:])
    run = RunDirectory(tmp_path / "zero")
    assert run.read_result().resumed_from_step > 0
    assert run.read_metrics()[-1].dev_nll == pytest.approx(expected.dev_nll, abs=1e-3)
    [file] = run.list_checkpoints()[0].glob("deepspeed/*model_states.pt")
    assert not any("base_layer" in name for name in torch.load(file, weights_only=False)["module"])


def test_dropout_reaches_an_encoder_only_if_it_is_given(settings):
    steps = [
        build_step(*settings, *given) for given in ((), ["model.dropout=0"], ["model.dropout=0.2"])
    ]
    assert [step.network.model.config.hidden_dropout_prob for step in steps] == [0.1, 0, 0.2]
    ids = {
        build_spec("transformer", *settings, f"model.dropout={p}").identity.id
        for p in ("null", 0, 0.2)
    }
    assert len(ids) == 3


def test_the_sample_the_warm_up_and_the_overlap_follow_their_settings(settings):
    def build_schedule(*overrides):
        spec = build_spec("transformer", *settings, "data.max_questions=40", *overrides)
        return Schedule(spec.config, spec.data)

    def list_sample(*overrides):
        return build_schedule(*overrides).training_set.questions.tolist()

    assert list_sample("train.seed=1") == list_sample("train.seed=2")
    followed = list_sample("train.seed=2", "data.sample_seed=train")
    assert followed == list_sample("data.sample_seed=2") != list_sample()
    schedule = build_schedule("train.warmup_fraction=0.5", "train.epochs=10")
    assert schedule.config.warmup_steps == schedule.total_steps / 2
    schedule = build_schedule("data.max_passage_tokens=20", "data.window_overlap=12")
    assert schedule.training_set.window_shape == (20, 12)


def test_a_word_model_starts_from_the_stored_weights_and_vocabulary(project):
    first = train_model("tiny.yaml", project / "first", "model.tuned_words=3")
    settings = "model.tuned_words=3", "data.train=dev.json", "model.init_from=first"
    step = DataParallelStep(build_spec("tiny.yaml", *settings), CPU, "fp32")
    torch.testing.assert_close(step.network.state_dict(), read_weights(first), atol=0, rtol=0)
    stored = qa_dist.load(first.path).model.vocabulary
    assert step.model.vocabulary.alphabet == stored.alphabet
    assert step.model.vocabulary.tuned_words == stored.tuned_words


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.pretrained=null model.lora_rank=2", "model.lora_rank=2 needs model.pretrained"),
        ("model.attention=mine:Gated", "unused with model.pretrained; set model.hybrid=true"),
        (
            "model.hybrid=true model.network=mine:Gated",
            "'mine:Gated' would be unused with model.hybrid",
        ),
        ("model.hybrid=true train.epochs=0", "random layers of model.hybrid"),
        ("model.frozen_layers=3", "has 2"),
        ("model.frozen_layers=2 model.lora_rank=2", "leaves no layer for model.lora_rank"),
        ("data.max_passage_tokens=20 data.window_overlap=20", "must be under the 20 tokens"),
        ("model.init_from=missing", "neither a run with weights nor an exported model"),
    ],
)
@pytest.mark.usefixtures("documented_networks")
def test_a_combination_that_cannot_work_is_refused(settings, overrides, message, capsys):
    arguments = {item.partition("=")[0]: item for item in (*settings, *overrides.split())}
    assert message in get_cli_error(capsys, "train", *arguments.values())


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_a_hybrid_with_adapters_its_gradients(family, tmp_path):
    directory = write_tiny_encoder(tmp_path, family)
    config = ModelConfig(pretrained="tiny", hybrid=True, lora_rank=2, hidden_size=4)
    network = HybridNetwork(config, build_encoder(read_encoder_config(directory), directory))
    encoding = transformers.AutoTokenizer.from_pretrained(directory)(*reversed(EXAMPLE.values()))
    tokens, parts = torch.tensor([encoding.input_ids]), encoding.sequence_ids()
    sizes = torch.tensor([[len(parts)], [parts.index(1)], [parts.count(1)]])
    batch = SubwordBatch(tokens, *sizes, targets=torch.tensor([[1, 2]]), is_blank=0 * tokens)
    compute_span_losses(network(batch), batch.targets).sum().backward()
    gradients = [item.grad for name, item in network.named_parameters() if "lora_B" in name]
    assert any(gradient is not None and gradient.any() for gradient in gradients)


def test_an_unfinished_run_is_no_first_stage(project, capsys):
    train_model("tiny.yaml", project / "first", stop_after=10)
    for setting in ("init_from=first", "init_from=first/model", "options.teacher=first"):
        error = get_cli_error(capsys, "train", "--config", "tiny.yaml", f"model.{setting}")
        assert "this run has not finished" in error


def test_new_layers_on_a_first_stage_are_not_scored_untrained(settings, first_run, capsys):
    overrides = *HYBRID, f"model.init_from={first_run.path}", "train.epochs=0"
    assert "has another model.hybrid" in get_cli_error(capsys, "train", *settings, *overrides)
