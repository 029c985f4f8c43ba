"""Find where a gold answer is in its passage, since files often give a wrong offset or none."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from qa_dist.data.layouts import GoldAnswer

REPAIR_DISTANCE = 100  # characters between a wrong `answer_start` and the answer's text
_MAX_OCCURRENCES = 1000  # of a text in one passage; with more, no single one is evident

Span = tuple[int, int]  # start and end, in characters


@dataclass(frozen=True)
class TokenisedPassage:
    text: str
    offsets: Sequence[int]  # of the tokens of all passages, as start, end, start, end, ...
    low: int  # this passage's are offsets[low:high]
    high: int

    def find_tokens(self, span: Span) -> tuple[int, int]:
        """The first and last token that overlap `span`."""
        first = bisect_right(self.offsets, span[0], self.low, self.high) - self.low
        last = bisect_left(self.offsets, span[1], self.low, self.high) - self.low - 1
        return first // 2, last // 2

    def is_aligned(self, span: Span) -> bool:
        """Whether `span` consists of whole tokens."""
        first, last = self.find_tokens(span)
        if first > last:
            return False
        return span == (self.offsets[self.low + 2 * first], self.offsets[self.low + 2 * last + 1])


AnswerLocator = Callable[[GoldAnswer, TokenisedPassage], Span | None]


def locate_answer(gold: GoldAnswer, passage: TokenisedPassage) -> Span | None:
    """Outer whitespace is not part of an answer, and any inner whitespace matches any other."""
    text, start = gold.text.strip(), gold.start
    if start is None or start < 0:
        return _select_only_span(_find_occurrences(text, passage.text), passage)
    start += len(gold.text) - len(gold.text.lstrip())
    if passage.text.isascii() and passage.text.startswith(text, start):  # the usual case
        return start, start + len(text)

    # Offsets that JavaScript or a byte string gave are right in those units.
    inexact_span = None
    for offset in _convert_offset(start, passage.text):
        if passage.text.startswith(text, offset):
            if passage.is_aligned(span := (offset, offset + len(text))):
                return span
            inexact_span = inexact_span or span
    if inexact_span:  # it begins or ends inside a token, as before a particle
        return inexact_span

    search_end = start + REPAIR_DISTANCE + 2 * len(text)
    nearby = _find_occurrences(text, passage.text, max(start - REPAIR_DISTANCE, 0), search_end)
    nearby = [span for span in nearby if abs(span[0] - start) <= REPAIR_DISTANCE]
    if nearby:
        return min(nearby, key=lambda span: (not passage.is_aligned(span), abs(span[0] - start)))
    return _select_only_span(_find_occurrences(text, passage.text), passage)


def occurs_in_passage(answer_text: str, passage_text: str) -> bool:
    return bool(_find_occurrences(answer_text, passage_text))


def _convert_offset(offset: int, text: str) -> Iterator[int]:
    """`offset` in characters, if it counts characters, UTF-16 units or UTF-8 bytes."""
    yield offset
    if not text.isascii():
        for encoding, unit_size in (("utf-16-le", 2), ("utf-8", 1)):
            prefix = text[:offset].encode(encoding, "replace")[: offset * unit_size]
            yield len(prefix.decode(encoding, "ignore"))


def _find_occurrences(text: str, passage: str, start: int = 0, end: int = 2**62) -> list[Span]:
    pattern = re.compile(r"\s+".join(map(re.escape, text.split())))
    matches = islice(pattern.finditer(passage, start, end), _MAX_OCCURRENCES)
    return [match.span() for match in matches]


def _select_only_span(spans: list[Span], passage: TokenisedPassage) -> Span | None:
    candidates = list(filter(passage.is_aligned, spans)) or spans
    return candidates[0] if len(candidates) == 1 else None
