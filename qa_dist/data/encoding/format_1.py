"""Encode questions as format 1's runs had them: their ids and their checkpoints depend on it."""

from collections.abc import Iterable

from qa_dist.data.encoding.corpus import Corpus, encode_corpus
from qa_dist.data.encoding.labels import REPAIR_DISTANCE, Span, TokenizedPassage
from qa_dist.data.encoding.tokens import TOKENIZERS
from qa_dist.data.formats.layouts import GoldAnswer, Question


def encode_format_1_corpus(questions: Iterable[Question]) -> Corpus:
    """Encode as format 1 did, in which a blank answer made its question unanswerable."""
    labelled = (question._replace(answers=question.answers or []) for question in questions)
    return encode_corpus(labelled, TOKENIZERS["words"], _locate_answer)


def _locate_answer(gold: GoldAnswer, passage: TokenizedPassage) -> Span | None:
    """Return the occurrence nearest the declared start or, without one, the only occurrence."""
    text = passage.text
    declared = gold.start
    if declared is None or declared < 0:
        starts = [text.index(gold.text)] if text.count(gold.text) == 1 else []
    else:
        end = declared + len(gold.text)
        previous = text.rfind(gold.text, max(declared - REPAIR_DISTANCE, 0), end)
        following = text.find(gold.text, declared, end + REPAIR_DISTANCE)
        starts = [start for start in (previous, following) if start >= 0]
        starts.sort(key=lambda start: abs(start - declared))
    return (starts[0], starts[0] + len(gold.text)) if starts else None
