"""Checks that every architecture must pass."""

import itertools

import pandas
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qa_dist.config.schema import BUILTIN_PARTS, ModelConfig
from qa_dist.data.encoding.corpus import encode_corpus
from qa_dist.data.formats.layouts import Question
from qa_dist.model.core.decoding import decode_spans
from qa_dist.model.core.span_model import compute_span_losses
from qa_dist.model.core.transfer import upload_arrays
from qa_dist.model.embedding import CharCNN
from qa_dist.model.ops.precision import autocast
from tests.model.helpers import (
    CPU,
    EXAMPLES,
    LONG_PASSAGE,
    OPTIONAL_FEATURES,
    QUESTIONS,
    build_model,
    build_network_and_featurizer,
    build_reader,
)

ARCHITECTURES = [
    {"attention": attention, "cell": cell, "modeling_layers": layers, "head": head}
    for attention, cell, layers, head in itertools.product(
        BUILTIN_PARTS["attention"], ["lstm", "gru"], [0, 1, 3], ["mlp", "bidaf"]
    )
] + [
    {"attention": attention, "modeling_layers": layers, **options}
    for attention, layers in (("bidaf", 2), ("dual", 3), ("dot", 0))
    for options in (
        OPTIONAL_FEATURES,
        {"question_to_context": "max", "dropout_on": "inputs", "hidden_size": 7},
        {"projection": False, "highway_layers": 0},
        {"projection": False, "characters": False},
    )
]
parametrize_architectures = pytest.mark.parametrize(
    "options", ARCHITECTURES, ids=lambda options: "-".join(map(str, options.values()))
)


@parametrize_architectures
@torch.no_grad()
def test_outputs_are_invariant_to_batching_padding_and_passage_sharing(options):
    network, featurizer = build_network_and_featurizer(**options)
    network.eval()
    indices = upload_arrays(featurizer.compute_indices(EXAMPLES, pad_to_bucket=True), CPU)
    batches = (
        featurizer(EXAMPLES),
        featurizer(EXAMPLES, for_inference=True),
        featurizer.build_batch(indices),
    )
    for batched in map(network, batches):
        for example in EXAMPLES:
            unbatched = network(featurizer(EXAMPLES[[example]]))[0]
            torch.testing.assert_close(batched[example, :, : unbatched.shape[1]], unbatched)
            assert batched[example, :, unbatched.shape[1] :].isneginf().all()


@parametrize_architectures
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_every_parameter_gets_a_finite_gradient(options, precision):
    network, featurizer = build_network_and_featurizer(**options)
    batch = featurizer(EXAMPLES)
    with autocast(torch.device("cpu"), precision):
        log_probs = network(batch)
    assert log_probs.dtype == torch.float32
    (compute_span_losses(log_probs, batch.targets).sum() * 256).backward()
    for name, parameter in network.named_parameters():
        assert parameter.grad.isfinite().all(), name
        assert parameter.grad.any(), name
    # Gradients that share memory would be clipped, unscaled and accumulated twice.
    addresses = [parameter.grad.data_ptr() for parameter in network.parameters()]
    assert len(set(addresses)) == len(addresses)


def test_character_pooling_ignores_how_much_padding_follows_a_word():
    network, featurizer = build_network_and_featurizer()
    chars = featurizer(EXAMPLES[:1]).chars
    torch.testing.assert_close(
        network.embedding.chars(chars), network.embedding.chars(chars[:, :5])
    )


@pytest.mark.parametrize("widths", [(5,), (1, 2, 4)])
def test_the_character_kernel_equals_the_convolution(widths):
    torch.manual_seed(0)
    layer = CharCNN(ModelConfig(char_widths=widths, char_size=6), alphabet_size=5, width=21)
    # Few characters give ties, and words have every length from empty to full.
    chars = torch.randint(7, (200, 16)) * (torch.arange(16) < torch.arange(200)[:, None] % 17)
    d_features = torch.randn(200, layer.width)
    expected, actual = (
        [features, *torch.autograd.grad(features, layer.parameters(), d_features)]
        for features in (layer.forward_native(chars), layer.forward_fused(chars))
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    layer.embedding.weight.data[3] = torch.nan
    assert layer.forward_fused(chars)[(chars == 3).any(dim=1)].isnan().all()


@pytest.mark.parametrize("dropout_on", ["scores", "inputs"])
@pytest.mark.parametrize("dropout", [0, 0.2])
def test_forward_pass_is_deterministic_only_with_dropout_zero(dropout, dropout_on):
    network, featurizer = build_network_and_featurizer(
        attention="dual", dropout=dropout, dropout_on=dropout_on, **OPTIONAL_FEATURES
    )
    assert torch.equal(network(featurizer(EXAMPLES)), network(featurizer(EXAMPLES))) == (
        dropout == 0
    )


def test_no_answer_slot_exists_only_with_unanswerable_training_questions():
    _, featurizer = build_network_and_featurizer()
    assert featurizer(EXAMPLES).targets[[0, 2]].tolist() == [[1, 1], [0, 0]]
    _, featurizer = build_network_and_featurizer(QUESTIONS[:2])
    assert featurizer(EXAMPLES[:1]).targets.tolist() == [[0, 0]]


def test_a_word_unseen_in_training_gets_its_pretrained_vector():
    model = build_model()
    batch = model.build_featurizer(encode_corpus([Question("", "Goats", "?", None)]), CPU)(
        EXAMPLES[:1]
    )
    expected = model.vectors.table[model.vectors.find(["goats"])[0]]
    assert batch.vectors[batch.passages[0, 1]].tolist() == expected.tolist()


@pytest.mark.parametrize("verifier", [False, True])
@pytest.mark.parametrize("train_questions", [QUESTIONS, QUESTIONS[:2]])
def test_every_question_is_answered_once_whatever_its_length(train_questions, verifier):
    contexts = ["Oslo", "", "Ada keeps bees. " * 4000, " ", "北京 🎉"]
    reader = build_reader(train_questions, verifier=verifier)
    answers = reader.answer_batch({"context": text, "question": text[:9]} for text in contexts)
    for context, answer in zip(contexts, answers, strict=True):
        assert answer.text == context[answer.start : answer.end]
        has_abstained = answer.no_answer_probability > 0.5
        assert bool(answer.text) == (bool(context.strip()) and not has_abstained)
        if context.strip() and not reader.model.can_abstain:
            assert answer.no_answer_probability == 0
        assert 0 <= answer.probability <= 1


def predict_answers(train_questions, **options):
    questions = [{"context": "Ada keeps bees in Oslo.", "question": "Where?"}]
    return build_reader(train_questions, **options).answer_batch(questions)


def test_no_answer_odds_scale_start_and_end_only_with_a_slot():
    [baseline], [reweighted] = (
        predict_answers(QUESTIONS),
        predict_answers(QUESTIONS, no_answer_odds=3),
    )
    before, after = (1 / answer.no_answer_probability - 1 for answer in (baseline, reweighted))
    assert before / after == pytest.approx(3 * 3, rel=1e-4)
    assert predict_answers(QUESTIONS[:2], no_answer_odds=3) == predict_answers(QUESTIONS[:2])


def test_verifier_shifts_only_the_slot_equally_for_start_and_end():
    baseline, featurizer = build_network_and_featurizer()
    verified, _ = build_network_and_featurizer(verifier=True)
    difference = verified.eval()(featurizer(EXAMPLES[2:])) - baseline.eval()(
        featurizer(EXAMPLES[2:])
    )
    difference = difference[0, :, : featurizer(EXAMPLES[2:]).passage_lengths[0]]
    slot, words = (difference - difference[:, -1:]).tensor_split([1], dim=1)
    assert words.abs().max() < 1e-5
    assert slot.abs().min() > 1e-5
    torch.testing.assert_close(slot[0], slot[1])


def test_verifier_is_omitted_without_unanswerable_questions():
    baseline, verified = (
        build_network_and_featurizer(QUESTIONS[:2], verifier=is_enabled)[0]
        for is_enabled in (False, True)
    )
    torch.testing.assert_close(verified.state_dict(), baseline.state_dict())


@given(
    st.integers(1, 12), st.integers(0, 4), st.integers(1, 15), st.booleans(), st.integers(0, 999)
)
def test_decoding_equals_brute_force(token_count, padding, max_span, no_answer, seed):
    scores = 2 * torch.randn(
        2, no_answer + token_count, generator=torch.Generator().manual_seed(seed)
    )
    starts, ends = scores.softmax(1)
    span_probabilities = {}
    for first, last in itertools.combinations_with_replacement(range(token_count), 2):
        if last - first < max_span:
            span_probabilities[first, last] = starts[first + no_answer] * ends[last + no_answer]
    best_span = max(span_probabilities, key=span_probabilities.get)

    log_probs = torch.nn.functional.pad(scores.log_softmax(1), (0, padding), value=-torch.inf)
    spans = decode_spans(log_probs[None], max_span, no_answer)
    assert (spans.first.item(), spans.last.item()) == best_span
    assert spans.score.exp().item() == pytest.approx(span_probabilities[best_span].item(), rel=1e-4)
    assert spans.no_answer_score.exp().item() == pytest.approx(
        no_answer * float(starts[0] * ends[0]), rel=1e-4
    )
    top_spans = decode_spans(log_probs[None], max_span, no_answer, count=3)
    expected = sorted(span_probabilities, key=span_probabilities.get, reverse=True)[:3]
    actual = list(zip(top_spans.first.tolist(), top_spans.last.tolist(), strict=True))
    assert actual[: len(expected)] == expected


def test_top_answers_to_a_data_frame_are_distinct_and_begin_with_the_best():
    reader = build_reader(QUESTIONS)
    frame = pandas.DataFrame({"context": [LONG_PASSAGE, "Oslo"], "question": "Where?"})
    long_ranking, short_ranking = reader.answer_batch(frame, top_k=5)
    assert [long_ranking[0], short_ranking[0]] == reader.answer_batch(frame)
    assert len({(answer.start, answer.end) for answer in long_ranking}) == 5
    probabilities = [answer.probability for answer in long_ranking]
    assert probabilities == sorted(probabilities, reverse=True)
    assert {answer.text for answer in short_ranking} == {"", "Oslo"}
