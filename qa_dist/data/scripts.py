"""Choose the scorer that suits the script of a data set's answers."""

from collections import Counter

import regex

# A script decides if this share of the answers that have letters use it. It is under a half,
# because names in Latin letters are common answers in every language.
_MIN_SHARE = 0.3
_SCRIPTS = {  # by the scorer's name; Korean and Japanese also use Han characters, so they go first
    "korquad": regex.compile(r"\p{Hangul}"),
    "characters": regex.compile(
        r"[\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
    ),
    "mlqa-zh": regex.compile(r"\p{Han}"),
    "mlqa-ar": regex.compile(r"\p{Arabic}"),
    "mlqa-hi": regex.compile(r"\p{Devanagari}"),
    "squad": regex.compile(r"\p{L}"),
}


class ScriptCounter:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def add_answer(self, text: str) -> None:
        for name in ["squad"] if text.isascii() else _SCRIPTS:
            if _SCRIPTS[name].search(text):
                self._counts[name] += 1

    def choose_scoring(self) -> str:
        minimum = max(_MIN_SHARE * self._counts["squad"], 1)
        return next((name for name in _SCRIPTS if self._counts[name] >= minimum), "squad")
