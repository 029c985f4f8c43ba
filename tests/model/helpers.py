"""A tiny word model, and questions for it."""

import numpy as np
import torch

from qa_dist.config.schema import DataConfig, ModelConfig
from qa_dist.config.site import Site
from qa_dist.data.encoding.corpus import encode_corpus
from qa_dist.data.examples.training_set import TrainingSet
from qa_dist.data.examples.vocabulary import build_vocabulary
from qa_dist.data.formats.layouts import GoldAnswer, Question
from qa_dist.data.formats.sources import find_source
from qa_dist.data.store.cache import encode_vectors, open_vectors
from qa_dist.model.serving.reader import Reader
from qa_dist.model.word_model import WordModel

LONG_PASSAGE = "Bo keeps bees. Ada was born in 1901 in Extraordinarilylongname, and lives in Oslo."
QUESTIONS = [
    Question("first", "Oslo", "Where does Ada live?", [GoldAnswer("Oslo", 0)]),
    Question("long", LONG_PASSAGE, "When?", [GoldAnswer("1901", LONG_PASSAGE.index("1901"))]),
    Question("none", LONG_PASSAGE, "What does Cy keep in Lima these days?", []),
]
CPU = torch.device("cpu")
EXAMPLES = np.arange(3)
OPTIONAL_FEATURES = dict.fromkeys(
    ["residual", "reattention", "self_attention", "verifier", "match_flag", "word_shape"], True
)
OPTIONAL_FEATURES |= {"tuned_words": 3, "char_widths": (2, 3, 5)}


def build_model(questions=QUESTIONS, **options):
    torch.manual_seed(0)
    vectors_file = encode_vectors(find_source("synthetic-vectors", Site()))
    vectors = open_vectors(vectors_file)
    config = ModelConfig(**{"hidden_size": 6, "char_size": 4, "max_span": 15} | options)
    corpus = encode_corpus(questions)
    vocabulary = build_vocabulary(
        TrainingSet(corpus, DataConfig()), "words", vectors.width, "cased", config.tuned_words
    )
    return WordModel(config, vocabulary, vectors_file, vectors)


def build_network_and_featurizer(questions=QUESTIONS, **options):
    model = build_model(questions, **options)
    return model.build_network(), model.build_featurizer(encode_corpus(questions), CPU)


def build_reader(questions, **options):
    model = build_model(questions, **options)
    return Reader(model, model.build_network().eval(), CPU, "fp32")
