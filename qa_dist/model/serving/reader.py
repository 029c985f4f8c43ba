"""A trained model that answers questions: what `qa_dist.load` returns."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, overload

import numpy as np
import torch
from torch import nn

from qa_dist.data.encoding.corpus import Corpus, encode_corpus
from qa_dist.data.examples.outcomes import choose_answers, rank_answers
from qa_dist.data.formats.layouts import Question
from qa_dist.errors import InputError
from qa_dist.model.core.interface import Model
from qa_dist.model.ops.precision import resolve_precision
from qa_dist.model.serving.factory import load_model
from qa_dist.model.serving.inference import Predictor

if TYPE_CHECKING:
    from pandas import DataFrame

Examples: TypeAlias = "Iterable[dict[str, str]] | DataFrame"


@dataclass(frozen=True)
class Answer:
    """`text` is `passage[start:end]`, which is empty when the model finds no answer."""

    text: str
    start: int
    end: int
    probability: float
    no_answer_probability: float


class Reader:
    def __init__(
        self, model: Model, network: nn.Module, device: torch.device, precision: str
    ) -> None:
        self.model = model
        self.network = network.to(device)
        self.device = device
        self.precision = precision

    @classmethod
    def load(cls, path: Path, device_name: str | None = None) -> "Reader":
        model, network, precision = load_model(path)
        device = torch.device(device_name or ("cuda" if torch.cuda.is_available() else "cpu"))
        # The run's precision reproduces its predictions, but is slow unless it is native here.
        if precision != resolve_precision("auto", device):
            precision = "fp32"
        return cls(model, network, device, precision)

    def answer(self, *, context: str, question: str) -> Answer:
        return self.answer_batch([{"context": context, "question": question}])[0]

    @overload
    def answer_batch(self, examples: Examples, top_k: None = None) -> list[Answer]: ...
    @overload
    def answer_batch(self, examples: Examples, top_k: int) -> list[list[Answer]]: ...
    def answer_batch(self, examples: Any, top_k: int | None = None) -> Any:
        """Answer each `{"context": ..., "question": ...}` or row of a DataFrame, in order.

        With `top_k`, a list of up to that many for each, best first.
        """
        if top_k is not None and top_k < 1:
            raise InputError(f"top_k={top_k}: should be at least 1")
        rows = examples.to_dict("records") if hasattr(examples, "iloc") else examples
        corpus = self.encode_questions(starmap(_parse_example, enumerate(rows)))
        if not len(corpus):
            return []
        if top_k is None:
            return self.answer_corpus(corpus)
        rankings = rank_answers(self.predict_windows(corpus, top_k), self.model.can_abstain, top_k)
        return [_build_answers(corpus, ranking) for ranking in rankings]

    def encode_questions(self, questions: Iterable[Question]) -> Corpus:
        return encode_corpus(questions, self.model.tokenizer)

    def answer_corpus(self, corpus: Corpus) -> list[Answer]:
        windows = self.predict_windows(corpus, span_count=1)
        return _build_answers(corpus, choose_answers(windows, self.model.can_abstain))

    def predict_windows(self, corpus: Corpus, span_count: int) -> np.ndarray:
        """Return the WINDOW_PREDICTION of each window's `span_count` best spans."""
        featurizer = self.model.build_featurizer(corpus, self.device)
        predictor = Predictor(self.model, self.network, featurizer, self.precision, span_count)
        return predictor.predict_batches(predictor.plan_batches(np.arange(len(corpus))))


def _build_answers(corpus: Corpus, outcomes: np.ndarray) -> list[Answer]:
    return [
        Answer(corpus.get_span_text(example, start, end), start, end, *probabilities)
        for example, start, end, *probabilities, _ in outcomes.tolist()
    ]


def _parse_example(index: int, example: dict[str, str]) -> Question:
    passage = _get_text(example, "context", index)
    text = _get_text(example, "question", index)
    return Question(str(index), passage, text, answers=None)


def _get_text(example: dict[str, str], key: str, index: int) -> str:
    if not isinstance(value := example.get(key), str):
        raise InputError(f"example {index}: {key!r} should be text, not {value!r:.40}")
    return value
