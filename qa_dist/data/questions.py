"""Read the questions of a data set, across its shards, and files of predictions."""

from collections.abc import Iterator
from typing import Any

import xxhash

from qa_dist.data.formats.layouts import (
    ANSWER_KEY_NAMES,
    LayoutError,
    Question,
    parse_id,
    parse_questions,
    parse_text,
    remove_sentinel,
)
from qa_dist.data.formats.records import read_records
from qa_dist.data.formats.scripts import ScriptCounter
from qa_dist.data.formats.sources import Source
from qa_dist.data.shards import Dataset
from qa_dist.errors import InputError

_PREDICTION_KEYS = ("prediction_text", "prediction", "answer")


class QuestionReader:
    """Streams the questions once. Its attributes describe those that it has yielded."""

    def __init__(self, dataset: Dataset, requires_ids: bool = False) -> None:
        self.dataset = dataset
        self.requires_ids = requires_ids
        self.repeated_count = 0
        self.has_answers = False  # a test set with hidden answers has none
        self.scripts = ScriptCounter()
        self.hasher = xxhash.xxh3_64()  # of the ids, questions, passages and answers
        self._digests: dict[str, int] = {}  # by id
        self._passage = self._passage_digest = ""

    def __iter__(self) -> Iterator[Question]:
        for source in self.dataset.sources:
            try:
                yield from self._read_source(source)
            except LayoutError as error:
                raise InputError(f"{source.path}: {error}") from None
        if not self._digests:
            raise InputError(f"{self.dataset.location}: the file holds no questions")

    def _read_source(self, source: Source) -> Iterator[Question]:
        for number, question in enumerate(
            parse_questions(read_records(source), source.articles), 1
        ):
            if not question.id:
                if self.requires_ids:
                    raise LayoutError(f"question {number}: 'id' is missing")
                question = question._replace(id=f"#{len(self._digests) + 1}")
            digest = self._hash_question(question)
            if question.id in self._digests:
                if self._digests[question.id] != digest:
                    raise LayoutError(f"question {number}: the id {question.id!r} is used twice")
                self.repeated_count += 1
                continue
            self._digests[question.id] = digest
            self.hasher.update(digest.to_bytes(8))
            self.has_answers |= bool(question.answers) or question.is_marked_impossible
            self.scripts.add_question(question)
            yield question

    def _hash_question(self, question: Question) -> int:
        if question.passage is not self._passage:  # a long passage may have many questions
            self._passage = question.passage
            self._passage_digest = xxhash.xxh3_64_hexdigest(_encode_text(question.passage))
        fields = [question.id, question.text, self._passage_digest]
        for gold in filter(None, [*(question.answers or ()), question.label]):
            fields += gold.text, str(gold.start)
        if question.answers is None:
            fields.append("unlabelled")
        return xxhash.xxh3_64_intdigest(_encode_text("\0".join(fields)))


def format_missing_answers(location: str) -> str:
    return (
        f"{location}: no question has an answer under {ANSWER_KEY_NAMES}, so it cannot be trained "
        "on or scored; if they are hidden, use it as data.test or with `qa-dist predict`"
    )


def read_predictions(source: Source) -> dict[str, str]:
    """Read answers by id from `{id: answer}`, or from records with `id` and `prediction_text`."""
    values = list(read_records(source))
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    if values and all(map(_is_prediction_record, values)):
        pairs = [
            (parse_id(record), next(record[key] for key in _PREDICTION_KEYS if key in record))
            for record in values
        ]
    elif len(values) == 1 and isinstance(values[0], dict):
        pairs = list(values[0].items())
    else:
        raise InputError(
            f"{source.path}: expected one object of the form {{id: answer}}, or records with "
            f"'id' and 'prediction_text', but found {values[:1]!r:.80}"
        )
    predictions: dict[str, str] = {}
    for question_id, answer in pairs:
        if isinstance(answer, list) and all(isinstance(span, str) for span in answer):
            raise InputError(
                f"{source.path}: the answer to {question_id!r} is a list, but should be one text; "
                "answers of several spans, as in Quoref, are not supported"
            )
        try:
            text = "" if answer is None else remove_sentinel(parse_text(answer, question_id))
        except TypeError as error:
            raise InputError(f"{source.path}: the answer to {error}") from None
        if predictions.setdefault(question_id, text) != text:
            raise InputError(f"{source.path}: the id {question_id!r} has two different answers")
    return predictions


def _is_prediction_record(value: Any) -> bool:
    """Tell a prediction from a question, which may have `id` and a gold `answer` too."""
    if not isinstance(value, dict) or not isinstance(value.get("id", value.get("qid")), str | int):
        return False
    keys = _PREDICTION_KEYS[:-1] if "context" in value else _PREDICTION_KEYS
    return any(key in value for key in keys)


def _encode_text(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
