"""Pretrained encoders, on tiny models that the tests build."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers

import qa_dist
from fixtures.tiny_encoders import write_tiny_encoder
from qa_dist.data.encoding.corpus import encode_corpus
from qa_dist.data.encoding.subwords import SubwordTokenizer
from qa_dist.data.examples.windows import LARGEST_WINDOW, Windows
from qa_dist.data.formats.layouts import GoldAnswer, Question
from qa_dist.data.store.pretrained import InputFormat
from qa_dist.model.transformer.batches import SubwordFeaturizer
from qa_dist.training.steps.data_parallel import DataParallelStep
from tests.helpers import (
    assert_same_run,
    build_spec,
    get_error_line,
    invoke_cli,
    run_cli,
    train_model,
)

CPU = torch.device("cpu")
CONTEXT, QUESTION = "Bo keeps bees. Ada lives in New Delhi.", "Where does Ada live?"


@pytest.fixture(scope="module")
def encoder_settings(tmp_path_factory, tiny_config_path):
    directory = write_tiny_encoder(tmp_path_factory.mktemp("encoder"), max_positions=48)
    return (
        f"model.pretrained={directory}",
        *(f"data.{role}={tiny_config_path.with_name(f'{role}.json')}" for role in ("train", "dev")),
        *("train.lr=0.01", "train.warmup_steps=0", "train.precision=fp32", "train.log_every=2"),
    )


@pytest.mark.parametrize("family", ["bert", "roberta", "xlm-roberta"])
def test_offsets_and_inputs_equal_those_of_the_tokenizer(tmp_path, family):
    tokenizer = SubwordTokenizer(write_tiny_encoder(tmp_path, family))
    passage = " 🎉 Zoë  keeps\xa0bees\r\nin 北京 (1901) [SEP] </s> \ud83d. Ada lives in New Delhi."
    answers = ["🎉", "Zoë", "keeps\xa0bees", "北京", "1901", "Ada", "New Delhi"]
    questions = [
        Question(text, passage, "?", [GoldAnswer(text, passage.index(text))]) for text in answers
    ]
    corpus = encode_corpus(questions, tokenizer)
    spans = corpus.get_character_spans(np.arange(len(answers)), *corpus.answers.T)
    assert [passage[start:end] for start, end in spans] == answers

    windows = Windows(
        encode_corpus([Question("", CONTEXT, QUESTION, None)], tokenizer), LARGEST_WINDOW
    )
    featurizer = SubwordFeaturizer(windows, tokenizer, InputFormat(max_tokens=128), CPU)
    indices = featurizer.compute_indices(np.array([0]))
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(QUESTION, CONTEXT)
    assert indices["tokens"][0, : indices["lengths"][0]].tolist() == expected["input_ids"]
    assert indices["passage_starts"][0] == expected.sequence_ids().index(1)


def test_an_encoder_trains_in_windows_resumes_exactly_and_exports(
    encoder_settings, tmp_path, capsys
):
    settings = *encoder_settings, "train.epochs=6"
    train_model("transformer", tmp_path / "run", *settings, stop_after=3)
    run = train_model("transformer", tmp_path / "run", *settings)
    assert "windows of up to 32 tokens" in capsys.readouterr().out
    assert_same_run(run, train_model("transformer", tmp_path / "uninterrupted", *settings))
    losses = [line.loss for line in run.read_metrics() if line.loss]
    assert losses[-1] < losses[0] - 2

    invoke_cli(capsys, "export", run.path, tmp_path / "own")
    invoke_cli(capsys, "export", run.path, tmp_path / "hub", "--format", "transformers")
    [answers] = qa_dist.load(tmp_path / "own").answer_batch(
        [{"context": CONTEXT, "question": QUESTION}], 2
    )
    answer = next(answer for answer in answers if answer.text)
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "hub")(
        QUESTION, CONTEXT, return_tensors="pt"
    )
    outputs = transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path / "hub")(**inputs)
    is_excluded = torch.tensor([False, *(text != 1 for text in inputs.sequence_ids()[1:])])
    starts, ends = (each[0].masked_fill(is_excluded, -torch.inf).softmax(0) for each in outputs[:2])
    first, last = (inputs.char_to_token(0, offset, 1) for offset in (answer.start, answer.end - 1))
    assert answer.probability == pytest.approx((starts[first] * ends[last]).item(), rel=1e-3)


def test_zero_epochs_score_the_model_as_it_is(encoder_settings, tmp_path, capsys):
    trained = train_model("transformer", tmp_path / "trained", *encoder_settings)
    invoke_cli(capsys, "export", trained.path, tmp_path / "hub", "--format", "transformers")
    settings = f"model.pretrained={tmp_path / 'hub'}", *encoder_settings[1:], "train.epochs=0"
    result = train_model("transformer", tmp_path / "scored", *settings).read_result()
    assert (result.steps, result.final_loss) == (0, None)
    assert result.nll == pytest.approx(trained.read_result().nll)


def test_the_step_equals_torch_adamw_without_decay_on_vectors(encoder_settings):
    spec = build_spec("transformer", *encoder_settings, "train.weight_decay=0.5", "train.clip=0")
    step = DataParallelStep(spec, CPU, "fp32")
    network, examples = copy.deepcopy(step.network.eval()), step.schedule.get_batch(0)
    groups = [
        {
            "params": [each for each in network.parameters() if each.ndim == ndim],
            "weight_decay": decay,
        }
        for ndim, decay in ((1, 0), (2, 0.5))
    ]
    indices = {
        name: torch.tensor(each) for name, each in step.featurizer.compute_indices(examples).items()
    }
    batch = step.featurizer.build_batch(indices)
    step.model.compute_losses(network(batch), batch).mean().backward()
    torch.optim.AdamW(groups, 0.01).step()
    step.run(0)
    # Adam magnifies rounding where a gradient is nearly zero.
    differences = (step.weights - torch.nn.utils.parameters_to_vector(network.parameters())).abs()
    assert differences.quantile(0.97) < 1e-6


@pytest.mark.slow
def test_a_directory_that_is_no_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"}))
    settings = "--config", "demo", f"model.pretrained={tmp_path}"
    process = run_cli("prepare", *settings, expected_status=2)
    assert "has no model.safetensors" in get_error_line(process.stderr)


@pytest.mark.slow
def test_an_encoder_trains_under_deepspeed(encoder_settings, tmp_path):
    run_cli("train", "--out", tmp_path, *encoder_settings, "train.backend=deepspeed")
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["backend"] == "deepspeed"
    assert result["final_loss"] < 5.5
