"""Refuse data that would give a wrong result, and describe the rest in a few lines."""

from collections.abc import Iterator, Sequence

import numpy as np

from qa_dist.data.encoding.corpus import ANSWER_NOT_FOUND, UNANSWERABLE, Corpus, Indices
from qa_dist.data.encoding.labels import occurs_in_passage
from qa_dist.data.encoding.vectors import MISSING, VectorStore
from qa_dist.data.examples.training_set import TrainingSet
from qa_dist.data.formats.sources import KNOWN_DOWNLOADS
from qa_dist.data.questions import format_missing_answers
from qa_dist.data.store.cache import open_vectors
from qa_dist.data.store.encoded_file import EncodedFile
from qa_dist.errors import InputError

MAX_NOT_FOUND_FRACTION = 0.1
MIN_VECTOR_COVERAGE = 0.05


def check_training_set(
    file: EncodedFile, training_set: TrainingSet, max_span: int | None
) -> Iterator[str]:
    corpus = training_set.corpus
    questions = training_set.questions
    if not file.has_answers:
        raise InputError(format_missing_answers(file.file))
    _check_answers_are_found(file, corpus, _list_unlocated(corpus))
    reasons = ", ".join(f"{count:,} with {key}" for key, count in training_set.left_out.items())
    if not len(questions):
        raise InputError(f"{file.file}: nothing is left to train on: {reasons}")

    facts = [f"{file.name}: training on {len(questions):,} of {len(corpus):,} questions"]
    if reasons:
        facts.append(f"left out {reasons}")
    if count := np.sum(corpus.answers[questions, 0] == UNANSWERABLE):
        facts.append(f"{count:,} are unanswerable")
    if (count := len(training_set.examples)) > len(questions):
        facts.append(f"{count:,} windows of up to {training_set.window_shape.size} tokens")
    if file.tokens in ("mixed", "characters"):
        facts.append(f"data.tokens={file.tokens}")
    if count := file.counts["repaired"]:
        facts.append(f"repaired {count:,} answer offsets")
    if count := file.counts["widened"]:
        facts.append(f"widened {count:,} answers to whole tokens")
    if count := file.counts["repeated"]:
        facts.append(f"skipped {count:,} repeated records")
    yield "; ".join(facts)
    if max_span and (count := np.sum(training_set.answer_lengths > max_span)):
        yield (
            f"{count:,} training answers are longer than model.max_span={max_span}, so the model "
            f"cannot give them; model.max_span={training_set.answer_lengths.max()} covers all"
        )


def check_evaluation_set(role: str, file: EncodedFile, train: Corpus) -> Iterator[str]:
    corpus = file.open_corpus()
    if not file.has_answers:
        if role == "dev":
            raise InputError(format_missing_answers(file.file))
        yield f"{file.name}: no question has an answer, so it gets predictions and no score"
    elif count := file.counts["unlabelled"]:
        yield f"{file.name}: {count:,} questions with a blank or missing answer are not scored"
    # Scoring needs only the text, so an answer whose position is ambiguous is no fault here.
    absent = [
        index
        for index in _list_unlocated(corpus)
        if not any(
            occurs_in_passage(gold, corpus.get_passage_text(index))
            for gold in corpus.get_record(index).golds or ()
        )
    ]
    _check_answers_are_found(file, corpus, absent)
    if count := file.counts["repeated"]:
        yield f"{file.name}: skipped {count:,} repeated records"
    if file.has_answers and file.scoring != "squad":
        yield f"{file.name}: scoring is {file.scoring}"
    if count := int(np.isin(corpus.passage_hashes, train.passage_hashes).sum()):
        name = role.removeprefix("evals.")
        yield f"warning: {count:,} {name} passages also occur in train, which inflates scores"


def check_coverage(
    train: EncodedFile, whole_words: EncodedFile, vectors: EncodedFile, lookup: str
) -> str:
    """Describe the vectors' coverage, or refuse it. `whole_words` is `train` with unsplit words."""
    store = open_vectors(vectors)
    corpus = train.open_corpus()
    unsplit = whole_words.open_corpus()
    coverage = _compute_coverage(corpus.words, corpus.word_counts, store, lookup)
    question_counts = np.bincount(unsplit.questions.values, minlength=len(unsplit.words))
    # The vectors are in the right language if they cover the questions' whole words instead.
    if coverage < MIN_VECTOR_COVERAGE and (
        _compute_coverage(unsplit.words, question_counts, store, lookup) < MIN_VECTOR_COVERAGE
    ):
        raise InputError(
            f"{vectors.file}: has vectors for only {coverage:.1%} of the words in {train.file}; "
            f"check its language and data.lookup={lookup}, or set data.vectors=null"
        )
    shape_text = f"{len(store.table):,} × {store.width}"
    file_suffix = f" from {vectors.file}" if vectors.name in KNOWN_DOWNLOADS else ""
    unit = "words" if train.tokens == "words" else "tokens"
    return f"{vectors.name}: {shape_text}{file_suffix}, covering {coverage:.1%} of the {unit}"


def _compute_coverage(words: list[str], counts: Indices, store: VectorStore, lookup: str) -> float:
    counts = counts * np.fromiter((word[:1].isalpha() for word in words), bool)
    has_vector = store.look_up_rows(words, lookup) != MISSING
    return counts[has_vector].sum() / counts.sum() if counts.any() else 1.0


def _list_unlocated(corpus: Corpus) -> list[int]:
    return np.flatnonzero(corpus.answers[:, 0] == ANSWER_NOT_FOUND).tolist()


def _check_answers_are_found(file: EncodedFile, corpus: Corpus, not_found: Sequence[int]) -> None:
    if len(not_found) > max(1, MAX_NOT_FOUND_FRACTION * len(corpus)):
        record = corpus.get_record(not_found[0])
        assert record.golds
        raise InputError(
            f"{file.file}: {len(not_found):,} of {len(corpus):,} answers are not in their "
            "passages, or occur several times and not near their answer_start; the first is "
            f"{record.golds[0]!r} (id {record.id!r})"
        )
