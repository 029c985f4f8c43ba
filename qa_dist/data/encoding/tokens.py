"""Split text into tokens, with their character offsets. The text is never modified."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import regex

_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_ASCII_WORD = regex.compile(r"(\w+|\S)")
_CHARACTER = r"\S\p{M}*"


class Tokenizer(Protocol):
    def tokenize(self, text: str) -> list[str]: ...

    def tokenize_with_offsets(self, text: str) -> tuple[list[str], list[int]]:
        """Return the tokens, and their character offsets as start, end, start, end, ..."""


@dataclass(frozen=True)
class PatternTokenizer:
    pattern: regex.Pattern[str]
    ascii_pattern: regex.Pattern[str] = _ASCII_WORD  # equal on ASCII, and faster

    def tokenize(self, text: str) -> list[str]:
        return self._select_pattern(text).findall(text)

    def tokenize_with_offsets(self, text: str) -> tuple[list[str], list[int]]:
        pieces = self._select_pattern(text).split(text)  # gap, token, gap, ..., token, gap
        return pieces[1::2], list(accumulate(map(len, pieces[:-1])))

    def _select_pattern(self, text: str) -> regex.Pattern[str]:
        return self.ascii_pattern if text.isascii() else self.pattern


def _compile_token(pattern: str) -> regex.Pattern[str]:
    return regex.compile(f"({pattern})", regex.VERSION1)


# From coarse to fine. Stored models name theirs, so a changed pattern needs a new name.
TOKENIZERS = {
    # Scripts that put no spaces between words are split into characters.
    "words": PatternTokenizer(_compile_token(rf"[\w--[{_UNSPACED_SCRIPTS}]]+|{_CHARACTER}")),
    # So are those that attach particles to words, such as Hangul, Arabic and Hebrew.
    "mixed": PatternTokenizer(
        _compile_token(rf"(?:[\p{{Latin}}\p{{Cyrillic}}\p{{Greek}}\d_]\p{{M}}*)+|{_CHARACTER}")
    ),
    "characters": PatternTokenizer(_compile_token(_CHARACTER), _compile_token(r"\S")),
}
