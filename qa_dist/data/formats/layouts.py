"""Turn a file's records into questions: SQuAD's layout, MRQA's, or a flat one."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

Entry = dict[str, Any]

_FLAT_TEXT_KEYS = ("answers.text", "answer_text", "answer")
_FLAT_START_KEYS = ("answers.answer_start", "answer_start")
_QUESTION_KEYS = (
    "id",
    "qid",
    "context",
    "question",
    "text",
    "answers",
    *_FLAT_TEXT_KEYS,
    *_FLAT_START_KEYS,
)
ANSWER_KEY_NAMES = (
    "'answers', 'answers.text', 'answer_text', 'answer', or 'text' with 'answer_start'"
)
# QuAC and SubjQA append one of these to each passage, and its span means "no answer".
_NO_ANSWER_SENTINELS = ("CANNOTANSWER", "ANSWERNOTFOUND")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


class GoldAnswer(NamedTuple):
    text: str
    start: int | None  # in characters, as declared in the file


class Question(NamedTuple):
    id: str
    passage: str
    text: str
    answers: list[GoldAnswer] | None  # empty if unanswerable; None if they are blank or missing
    label: GoldAnswer | None = None  # the span to train on, if the file gives it apart
    is_marked_impossible: bool = False


class LayoutError(Exception):
    """Its message follows the file's name."""


def parse_questions(values: Iterable[Any], articles: tuple[str, ...]) -> Iterator[Question]:
    """Yield the questions of `articles`, or of all if it is empty. A missing id is empty."""
    for location, entry, paragraph in _iterate_entries(values, articles):
        try:
            yield _parse_question(entry, paragraph)
        except KeyError as error:
            keys = _format_keys(paragraph | entry)
            raise LayoutError(
                f"{location}: {error} is missing; found the keys {keys}, and expected 'context' "
                "with 'question' and 'answers' or with 'qas', or else 'paragraphs'"
            ) from None
        except (ValueError, TypeError) as error:
            raise LayoutError(f"{location}: {error}") from None


def parse_further_fields(values: Iterable[Any]) -> dict[str, Entry]:
    """Return each question's scalar fields other than its text and answers, by its id."""
    fields: dict[str, Entry] = {}
    for _, entry, paragraph in _iterate_entries(values, articles=()):
        fields[parse_id(entry) or f"#{len(fields) + 1}"] = {
            key: value
            for key, value in (paragraph | entry).items()
            if key not in _QUESTION_KEYS and isinstance(value, str | int | float)
        }
    return fields


def parse_text(value: Any, key: str) -> str:
    if type(value) is int:  # e.g. a year that a spreadsheet converted to a number
        return str(value)
    if type(value) is float and math.isfinite(value):
        return str(value).removesuffix(".0")
    if not isinstance(value, str):
        raise TypeError(f"{key!r} should be text, not {value!r:.40}")
    return value


def remove_sentinel(answer: str) -> str:
    """Return the empty answer in place of a text that stands for it."""
    return "" if answer.strip() in _NO_ANSWER_SENTINELS else answer


def parse_id(entry: Entry) -> str:
    value = entry.get("id", entry.get("qid"))
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"'id' should be text or a number, not {value!r:.40}")
    return "" if value is None else str(value)


def _iterate_entries(
    values: Iterable[Any], articles: tuple[str, ...]
) -> Iterator[tuple[str, Entry, Entry]]:
    """Yield each question's location in the file, its object, and the object with its passage."""
    for location, record in _iterate_objects(_unwrap_records(values), "record"):
        if articles and record.get("title", articles[0]) not in articles:
            continue
        paragraphs: Iterable[tuple[str, Entry]] = [(location, record)]
        if "paragraphs" in record:
            paragraphs = _iterate_objects(record["paragraphs"], f"{location}, paragraph")
        for location, paragraph in paragraphs:
            entries: Iterable[tuple[str, Entry]] = [(location, paragraph)]
            if "qas" in paragraph:
                entries = _iterate_objects(paragraph["qas"], f"{location}, question")
            for location, entry in entries:
                yield location, entry, paragraph


def _unwrap_records(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, dict) and "context" not in value:
            data = value.get("data")
            if isinstance(data, list) or (isinstance(data, dict) and "paragraphs" in data):
                value = data
        for record in _ensure_list(value):
            if not isinstance(record, dict) or record.keys() != {"header"}:  # MRQA's first line
                yield record


def _iterate_objects(items: Any, item_name: str) -> Iterator[tuple[str, Entry]]:
    if isinstance(items, dict):  # converters from XML write a list of one in this way
        items = [items]
    if not isinstance(items, list | Iterator):
        raise LayoutError(f"{item_name}s should be a list, not {items!r:.40}")
    for number, item in enumerate(items, 1):
        if not isinstance(item, dict):
            raise LayoutError(f"{item_name} {number} should be an object, not {item!r:.40}")
        yield f"{item_name} {number}", item


def _parse_question(entry: Entry, paragraph: Entry) -> Question:
    passage = parse_text(paragraph["context"], "context")
    identifier = parse_id(entry)
    text = parse_text(entry["question"], "question")
    flag = str(entry.get("is_impossible")).strip().lower()
    if flag in ("true", "1", "1.0"):
        return Question(identifier, passage, text, [], is_marked_impossible=True)
    answers = _parse_answers(entry, passage)
    spans = [answer for answer in answers or () if remove_sentinel(answer.text)]
    if answers and len(spans) < len(answers):
        if 2 * len(spans) <= len(answers):  # as in QuAC's script, the majority decides
            return Question(identifier, passage, text, [], is_marked_impossible=True)
        answers = spans
    if not answers and flag in ("false", "0", "0.0"):
        answers = None
    return Question(identifier, passage, text, answers, _parse_detected_span(entry, passage))


def _parse_answers(entry: Entry, passage: str) -> list[GoldAnswer] | None:
    if (pairs := _pair_texts_with_starts(entry)) is None:
        return None
    answers = [
        GoldAnswer(_parse_answer_text(text, passage), _parse_offset(start)) for text, start in pairs
    ]
    if written := [answer for answer in answers if answer.text.strip()]:
        return written
    # The start -1 is a common mark for "no answer". Any other blank is a label that was lost.
    return [] if all(answer.start == -1 for answer in answers) else None


def _parse_answer_text(value: Any, passage: str) -> str:
    """Return the answer as text. A decimal number gets the passage's spelling, such as "4.90"."""
    text = "" if value is None else parse_text(value, "text")
    if type(value) is float:
        spellings = [number for number in _NUMBER.findall(passage) if float(number) == value]
        if spellings and text not in spellings:
            return spellings[0]
    return text


def _pair_texts_with_starts(entry: Entry) -> list[tuple[Any, Any]] | None:
    answers = entry.get("answers")
    if isinstance(answers, dict):
        texts = answers["text"]
        starts = answers.get("answer_start")
    elif isinstance(answers, list) and all(isinstance(answer, dict) for answer in answers):
        return [(answer["text"], answer.get("answer_start")) for answer in answers]
    else:
        texts = next((entry[key] for key in _FLAT_TEXT_KEYS if key in entry), answers)
        starts = next((entry[key] for key in _FLAT_START_KEYS if key in entry), None)
        if starts is not None and entry.keys().isdisjoint(("answers", *_FLAT_TEXT_KEYS)):
            texts = _get_text_beside_start(entry, starts)
    if texts is None:
        return None
    texts = _ensure_list(texts)
    starts = [None] * len(texts) if starts is None else _ensure_list(starts)
    if len(texts) != len(starts):
        raise ValueError(f"'answers' has {len(texts)} texts but {len(starts)} starts")
    return list(zip(texts, starts, strict=True))


def _get_text_beside_start(entry: Entry, starts: Any) -> Any:
    """Return `text`, as Haystack names the answer. A valid start shows that it is not hidden."""
    if "text" not in entry and starts not in ("", -1, "-1", []):
        raise ValueError(
            f"it has an answer's start but no text; found the keys {_format_keys(entry)}, and "
            f"expected {ANSWER_KEY_NAMES}"
        )
    return entry.get("text")


def _format_keys(entry: Entry) -> str:
    return ", ".join(map(repr, list(entry)[:12]))


def _parse_detected_span(entry: Entry, passage: str) -> GoldAnswer | None:
    """Return MRQA's span to train on, which it gives apart from `answers` and their aliases."""
    if not (detected := entry.get("detected_answers")):
        return None
    if isinstance(detected, dict):  # in columns, as on the Hugging Face Hub
        columns = detected["char_spans"]
        spans = [
            pair for column in columns for pair in zip(column["start"], column["end"], strict=True)
        ]
    else:
        spans = [span for answer in detected for span in answer["char_spans"]]
    for span in spans:
        start, last = map(_parse_offset, span)
        if start is not None and last is not None and (text := passage[start : last + 1]).strip():
            return GoldAnswer(text, start)
    return None


def _parse_offset(value: Any) -> int | None:
    if value is None or type(value) is int:
        return value
    try:
        if not str(value).strip():
            return None
        if float(value).is_integer():  # pandas writes 37.0 in a column that has a gap
            return int(float(value))
    except (ValueError, TypeError):
        pass
    raise ValueError(f"an answer's offset should be a whole number, not {value!r:.40}")


def _ensure_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
