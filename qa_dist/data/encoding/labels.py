"""Find where a gold answer is in its passage, since files often give a wrong offset or none."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from qa_dist.data.formats.layouts import GoldAnswer

REPAIR_DISTANCE = 100  # characters between a wrong `answer_start` and the answer's text
_MAX_OCCURRENCES = 1000  # of a text in one passage; with more, no single one is evident
# Browsers count CRLF as one character, and a file that is read as text loses the CR it had.
_LINE_END_CONVERSIONS = (re.compile("\r\n"), "\n"), (re.compile("(?<!\r)\n"), "\r\n")

Span = tuple[int, int]  # start and end, in characters


class TokenizedPassage(NamedTuple):
    text: str
    starts: Sequence[int]  # of each token, in characters; subwords may share a character
    ends: Sequence[int]

    def find_tokens(self, span: Span) -> tuple[int, int]:
        """Return the first and last token of the narrowest range that covers `span`.

        The range is empty, with first > last, if no token overlaps `span`.
        """
        start, end = span
        first = bisect_right(self.starts, start) - 1
        if first < 0 or self.ends[first] <= start:  # no token has this character
            first += 1
        last = bisect_left(self.ends, end, first)
        if last == len(self.ends) or self.starts[last] >= end:
            last -= 1
        return first, last

    def is_aligned(self, span: Span) -> bool:
        """Return whether `span` consists of whole tokens."""
        first, last = self.find_tokens(span)
        return first <= last and span == (self.starts[first], self.ends[last])


AnswerLocator = Callable[[GoldAnswer, TokenizedPassage], Span | None]


def locate_answer(gold: GoldAnswer, passage: TokenizedPassage) -> Span | None:
    """Return the span of `gold` without its outer whitespace, or None if no span is evident."""
    text = gold.text.strip()
    if gold.start is None or gold.start < 0:
        return _select_only_span(_find_occurrences(text, passage), passage)
    start = gold.start + len(gold.text) - len(gold.text.lstrip())
    if passage.text.isascii() and passage.text.startswith(text, start):  # the usual case
        return start, start + len(text)
    if span := _match_at_offset(text, start, passage):
        return span

    search_end = start + REPAIR_DISTANCE + 2 * len(text)
    nearby = _find_occurrences(text, passage, max(start - REPAIR_DISTANCE, 0), search_end)
    nearby = [span for span in nearby if abs(span[0] - start) <= REPAIR_DISTANCE]
    if nearby:
        return min(nearby, key=lambda span: (not passage.is_aligned(span), abs(span[0] - start)))
    return _select_only_span(_find_occurrences(text, passage), passage)


def occurs_in_passage(answer_text: str, passage_text: str) -> bool:
    return bool(_compile_ignoring_whitespace(answer_text).search(passage_text))


def _match_at_offset(text: str, offset: int, passage: TokenizedPassage) -> Span | None:
    """Return the span of `text` if it is at `offset`, in any of the ways to count one."""
    inexact_span = None
    for start in _convert_offset(offset, passage.text):
        if passage.text.startswith(text, start):
            if passage.is_aligned(span := (start, start + len(text))):
                return span
            inexact_span = inexact_span or span
    if inexact_span:  # it begins or ends inside a token, as before a particle
        return inexact_span
    pattern = _compile_ignoring_whitespace(text)
    matches = (
        pattern.match(passage.text, start) for start in _convert_offset(offset, passage.text)
    )
    return next((match.span() for match in matches if match), None)


def _convert_offset(offset: int, text: str) -> Iterator[int]:
    """Yield the index in `text` for each unit and each line end that `offset` may count."""
    yield from _convert_units(offset, text)
    for line_end, counted_line_end in _LINE_END_CONVERSIONS:
        counted_text, line_count = line_end.subn(counted_line_end, text[: 2 * offset])
        for index in _convert_units(offset, counted_text) if line_count else ():
            for match in line_end.finditer(text):
                if match.start() >= index:
                    break
                index += len(match[0]) - len(counted_line_end)
            yield index
    if indent := len(text) - len(text.lstrip()):  # the annotation tool may have trimmed it
        yield from (indent + index for index in _convert_offset(offset, text[indent:]))


def _convert_units(offset: int, text: str) -> Iterator[int]:
    """Yield `offset` in characters, if it counts characters, UTF-16 units or UTF-8 bytes."""
    yield offset
    if not text.isascii():
        for encoding, unit_size in (("utf-16-le", 2), ("utf-8", 1)):
            prefix = text[:offset].encode(encoding, "replace")[: offset * unit_size]
            yield len(prefix.decode(encoding, "ignore"))


def _find_occurrences(
    text: str, passage: TokenizedPassage, start: int = 0, end: int = 2**62
) -> list[Span]:
    """Return the matches with whitespace where `text` has it or, failing that, of whole tokens."""

    def find_spans(pattern: re.Pattern[str]) -> list[Span]:
        matches = islice(pattern.finditer(passage.text, start, end), _MAX_OCCURRENCES)
        return [match.span() for match in matches]

    if spans := find_spans(re.compile(r"\s+".join(map(re.escape, text.split())))):
        return spans
    return list(filter(passage.is_aligned, find_spans(_compile_ignoring_whitespace(text))))


def _compile_ignoring_whitespace(text: str) -> re.Pattern[str]:
    """Match `text` even if it or the passage was joined from tokens, as in "was n't"."""
    return re.compile(r"\s*".join(map(re.escape, "".join(text.split()))))


def _select_only_span(spans: list[Span], passage: TokenizedPassage) -> Span | None:
    candidates = list(filter(passage.is_aligned, spans)) or spans
    return candidates[0] if len(candidates) == 1 else None
