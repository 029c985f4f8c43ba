"""For the same weights and windows, labels and answers equal the `transformers` example's."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from fixtures import transformers_reference as reference
from fixtures.tiny_encoders import FAMILIES, train_tokenizer, write_tiny_encoder
from qa_dist.config.schema import ModelConfig
from qa_dist.data.encoding.corpus import encode_corpus
from qa_dist.data.examples.vocabulary import Vocabulary
from qa_dist.data.formats.layouts import GoldAnswer, Question
from qa_dist.data.store.pretrained import InputFormat
from qa_dist.model.serving.reader import Reader
from qa_dist.model.transformer.model import TransformerModel

CPU = torch.device("cpu")
MAX_SPAN = 6
TRAINED_WORDS = ["Ada", "lives", "1901", "Zoë", "маяк", "北京", "の橋", "부산에서", "كتاب", "दिल्ली"]
WORDS = [*TRAINED_WORDS, "granite", "(x)", "の港", "京", "เมือง", "🎉", "ﬁn", "Ж"]

words = st.lists(st.sampled_from(WORDS), min_size=1, max_size=6).map(" ".join)
gaps = st.sampled_from([" ", "", ", ", "  ", "\r\n", "\xa0"])
passage_pieces = st.lists(st.tuples(st.sampled_from(WORDS), gaps), min_size=1, max_size=20)
window_shapes = st.sampled_from([(400, 100), (24, 8), (9, 3)])
property_settings = settings(max_examples=30, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module", params=["bert", "roberta", "xlm-roberta", "deberta-v2"])
def encoder(request, tmp_path_factory):
    """Build a WordPiece, a byte-level or a SentencePiece encoder, whose logits vary widely."""
    tokenizer = train_tokenizer(FAMILIES[request.param][0], " ".join(TRAINED_WORDS))
    directory = tmp_path_factory.mktemp("encoder")
    write_tiny_encoder(directory, request.param, 514, tokenizer, initializer_range=0.3)
    stock_model = transformers.AutoModelForQuestionAnswering.from_pretrained(directory).eval()
    with torch.no_grad():  # so that "no answer" wins for some questions
        stock_model.qa_outputs.weight.mul_(0.2)
        inputs = tokenizer("Ada", "lives", return_tensors="pt")
        state = stock_model.base_model(**inputs).last_hidden_state[0, 0]
        stock_model.qa_outputs.weight.add_(0.03 * state)
    stock_model.save_pretrained(directory)
    encoder = SimpleNamespace(directory=directory, tokenizer=tokenizer, stock_model=stock_model)
    encoder.network = build_model(encoder, (9, 3)).build_network().eval()
    return encoder


def build_model(encoder, window_shape, can_abstain=False):
    vocabulary = Vocabulary(0, "", True, "", [], "pretrained", window_shape, not can_abstain)
    has_type_ids = "token_type_ids" in encoder.tokenizer.model_input_names
    input_format = InputFormat(max_tokens=512, has_type_ids=has_type_ids)
    config = ModelConfig(max_span=MAX_SPAN)
    return TransformerModel(config, vocabulary, encoder.directory, input_format, True)


def join_pieces(pieces):
    return "".join(word + gap for word, gap in pieces)


def split_windows(encoder, question, passage, window_shape):
    max_length = reference.get_max_length(encoder.tokenizer, question, window_shape[0])
    return reference.split_windows(
        encoder.tokenizer, question, passage, max_length, window_shape[1]
    )


@property_settings
@given(words, passage_pieces, window_shapes, st.data())
def test_inputs_and_labels_equal_the_reference(encoder, question, pieces, window_shape, data):
    first = data.draw(st.integers(0, len(pieces) - 1))
    last = data.draw(st.integers(first, min(first + 2, len(pieces) - 1)))
    passage = join_pieces(pieces)
    start = len(join_pieces(pieces[:first]))
    end = len(join_pieces(pieces[:last]) + pieces[last][0])
    model = build_model(encoder, window_shape)
    gold = GoldAnswer(passage[start:end], start)
    corpus = encode_corpus([Question("", passage, question, [gold])], model.tokenizer)
    windows = split_windows(encoder, question, passage, window_shape)
    featurizer = model.build_featurizer(corpus, CPU)
    assert len(featurizer.windows) == len(windows)

    [whole] = split_windows(encoder, question, passage, (400, 0))
    whole_first, whole_last = reference.find_label(whole, start, end)
    for index, window in enumerate(windows):
        indices = featurizer.compute_indices(np.array([index]))
        assert indices["tokens"][0, : indices["lengths"][0]].tolist() == window.ids
        targets = indices["targets"][0]
        label = tuple(np.where(targets, targets + indices["passage_starts"][0] - 1, 0))
        expected = reference.find_label(window, start, end)
        if whole_first > whole_last:
            # The example's label ends before it starts if all these tokens share one character.
            assert label in ((0, 0), (expected[0], expected[0]))
        elif expected[1] - expected[0] == whole_last - whole_first or expected == (0, 0):
            assert label == expected
        else:  # the window has only some of a character's tokens
            assert label == (0, 0)


@pytest.mark.parametrize("can_abstain", [False, True])
def test_answers_equal_the_reference(encoder, can_abstain):
    texts = set()

    @property_settings
    @given(words, passage_pieces.map(join_pieces), window_shapes)
    def compare_answers(question, passage, window_shape):
        reader = Reader(
            build_model(encoder, window_shape, can_abstain), encoder.network, CPU, "fp32"
        )
        windows = split_windows(encoder, question, passage, window_shape)
        expected = reference.find_answer(
            encoder.stock_model, encoder.tokenizer, windows, passage, MAX_SPAN, can_abstain
        )
        assert reader.answer(context=passage, question=question).text.strip() == expected
        texts.add(expected)

    compare_answers()
    assert len(texts) > 5
    assert ("" in texts) == can_abstain
