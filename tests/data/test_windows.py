"""Long passages and answers, samples of the training set, and training without word vectors."""

import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qa_dist
from qa_dist.config.schema import DataConfig, ModelConfig
from qa_dist.data.encoding.corpus import encode_corpus
from qa_dist.data.examples.outcomes import WINDOW_PREDICTION, choose_answers
from qa_dist.data.examples.training_set import TrainingSet
from qa_dist.data.examples.vocabulary import Vocabulary
from qa_dist.data.formats import synthetic
from qa_dist.data.formats.layouts import GoldAnswer, Question
from qa_dist.model.network import Network
from qa_dist.model.serving.export import export_model
from qa_dist.model.serving.reader import Reader
from qa_dist.model.word_model import WordModel
from tests.helpers import build_spec, invoke_cli, train_model


def build_numbered_question(token_count, first, last, name="0"):
    words = [f"w{index}" for index in range(token_count)]
    passage, answer = " ".join(words), " ".join(words[first : last + 1])
    return Question(name, passage, "?", [GoldAnswer(answer, passage.index(answer))])


@given(st.integers(4, 40), st.integers(1, 200), st.data())
def test_windows_cover_the_passage_and_one_holds_the_answer(size, token_count, data):
    first = data.draw(st.integers(0, token_count - 1))
    last = data.draw(st.integers(first, min(first + size * 3 // 4, token_count - 1)))
    question = build_numbered_question(token_count, first, last)
    training_set = TrainingSet(encode_corpus([question]), DataConfig(max_passage_tokens=size))
    windows, examples = training_set.windows, training_set.examples
    assert windows.lengths.max() <= size
    covered = map(range, windows.starts, windows.starts + windows.lengths)
    assert set().union(*covered) == set(range(token_count))
    answers = windows.get_answers(examples)
    has_answer = answers[:, 0] >= 0
    spans = windows.get_character_spans(examples[has_answer], *answers[has_answer].T)
    assert {question.passage[start:end] for start, end in spans} == {question.answers[0].text}


@pytest.mark.parametrize(
    ("policy", "long_count", "expected_left_out"),
    [("keep", 1, 0), ("skip_rare", 1, 1), ("skip_rare", 3, 0), ("skip", 3, 3)],
)
def test_long_examples_are_skipped_only_as_requested(policy, long_count, expected_left_out):
    lengths = [30] * long_count + [5] * (200 - long_count)
    corpus = encode_corpus(build_numbered_question(length, 1, 1) for length in lengths)
    training_set = TrainingSet(corpus, DataConfig(long_examples=policy, max_passage_tokens=10))
    assert sum(training_set.left_out.values()) == expected_left_out
    assert training_set.windows.lengths[training_set.examples].max() <= 10


def test_an_answer_that_no_window_holds_is_counted():
    questions = build_numbered_question(50, 3, 30), build_numbered_question(5, 1, 1)
    training_set = TrainingSet(encode_corpus(questions), DataConfig(max_passage_tokens=10))
    assert training_set.left_out == {"an answer too long for data.max_passage_tokens": 1}


@pytest.mark.slow
def test_the_papers_presets_keep_their_examples_on_squad(real_site):
    for preset in ("bigru", "bidaf"):
        spec = build_spec(preset, site=real_site)
        corpus, config = spec.data["train"].open_corpus(), spec.config.data
        recipe = TrainingSet(corpus, config.model_copy(update={"long_examples": "skip"}))
        assert np.array_equal(TrainingSet(corpus, config).examples, recipe.questions)
        assert (spec.data["train"].tokens, spec.data["dev"].scoring) == ("words", "squad")


def test_a_recipe_that_cannot_give_an_answer_says_so(capsys, tiny_config_path):
    output = invoke_cli(capsys, "prepare", "--config", tiny_config_path, "model.max_span=1").out
    assert "longer than model.max_span=1" in output
    assert "model.max_span=2 covers all" in output


def test_the_best_span_of_any_window_competes_with_the_lowest_no_answer_score():
    rows = [(0, 1, 2, -9, 4, 5, np.nan), (0, 5, 8, 3, 2, 4, 1.5), (1, 3, 4, -3, -1, 0, np.nan)]
    windows = np.array(rows, WINDOW_PREDICTION)
    outcomes = choose_answers(windows, can_abstain=True)
    assert outcomes[["start", "end"]].tolist() == [(5, 8), (0, 0)]
    assert outcomes["no_answer_probability"] == pytest.approx([0.26894, 0.88080], abs=1e-5)
    assert outcomes["probability"] == pytest.approx(np.exp([-1, -1]))
    assert outcomes["nll"][0] == 1.5
    assert choose_answers(windows, can_abstain=False)[["start", "end"]].tolist()[1] == (3, 4)


@pytest.mark.parametrize(("can_abstain", "expected"), [(False, "b"), (True, "c")])
def test_only_a_word_model_that_can_abstain_normalizes_each_window(can_abstain, expected):
    """The first window has the highest logit, and the second the highest probability."""
    logit_by_word = torch.tensor([-9.0, 4.9, 5.0, 1.0, -9.0])  # the slot, then a to d

    class FixedScores(Network):
        def compute_scores(self, batch):
            return logit_by_word[batch.passages][:, :, None].expand(-1, -1, 2)

    config = ModelConfig(max_span=1)
    vocabulary = Vocabulary(4, "lower", True, "", [], "words", (2, 0), must_answer=not can_abstain)
    model = WordModel(config, vocabulary, None, None)
    reader = Reader(model, FixedScores(config, vocabulary), torch.device("cpu"), "fp32")
    assert reader.answer(context="a b c d", question="a").text == expected


def test_a_smaller_sample_is_part_of_a_larger_one(tiny_config_path):
    specs = [build_spec(tiny_config_path, f"data.max_questions={count}") for count in (10, 40)]
    small, large = (
        TrainingSet(spec.data["train"].open_corpus(), spec.config.data) for spec in specs
    )
    assert (len(small.questions), len(large.questions)) == (10, 40)
    assert set(small.questions) < set(large.questions)
    assert specs[0].identity.id != specs[1].identity.id


def write_padded_questions(path, passage_count, seed, max_filler_count):
    data, rng = synthetic.generate_questions(passage_count, seed), random.Random(seed)
    for paragraph in data["data"][0]["paragraphs"]:
        before, after = ("It rains. " * rng.randint(0, max_filler_count) for _ in range(2))
        paragraph["context"] = f"{before}{paragraph['context']} {after}"
        for question in paragraph["qas"]:
            question["answers"][0]["answer_start"] += len(before)
    path.write_text(json.dumps(data))
    return path


@pytest.mark.slow
def test_a_model_without_vectors_learns_to_answer_across_windows(tmp_path):
    run = train_model(
        *("demo", tmp_path / "run", "data.max_passage_tokens=32", "data.vectors=null"),
        f"data.train={write_padded_questions(tmp_path / 'train.json', 1000, 1, 8)}",
        f"data.dev={write_padded_questions(tmp_path / 'dev.json', 50, 2, 100)}",
        *("model.match_flag=true", "train.eval_every=null", "train.schedule=linear"),
    )
    assert run.read_result().f1 > 90
    export_model(run.path, tmp_path / "exported")
    context = "It rains. " * 33_000 + "Bo keeps bees. Ada lives in Oslo. " + "It rains. " * 500
    answer = qa_dist.load(tmp_path / "exported").answer(
        context=context, question="Where does Ada live?"
    )
    assert (answer.text, answer.start) == ("Oslo", context.index("Oslo"))
