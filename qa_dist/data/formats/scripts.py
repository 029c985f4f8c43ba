"""Choose the scorer that suits the script of a data set's passages, questions and answers."""

from collections import Counter

import regex

from qa_dist.data.formats.layouts import Question

# Both are under a half, because names in Latin letters are common in every language.
_MIN_LETTER_SHARE = 0.2  # of a passage and its first question
_MIN_QUESTION_SHARE = 0.3  # of the data set
_SCRIPT_CLASSES = {  # by the scorer's name; Korean and Japanese also use Han, so they go first
    "korquad": r"\p{Hangul}",
    "characters": r"\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}",
    "mlqa-zh": r"\p{Han}",
    "mlqa-ar": r"\p{Arabic}",
    "mlqa-hi": r"\p{Devanagari}",
}
_SCRIPTS = {name: regex.compile(f"[{script}]+") for name, script in _SCRIPT_CLASSES.items()}
_ANY_SCRIPT = regex.compile(f"[{''.join(_SCRIPT_CLASSES.values())}]")
_LETTERS = regex.compile(r"\p{L}+")


class ScriptCounter:
    """A question counts for the main scripts of its passage, and for any script in its answer."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._question_count = 0
        self._passage = ""
        self._passage_scripts: set[str] = set()

    def add_question(self, question: Question) -> None:
        self._question_count += 1
        if question.passage != self._passage:
            self._passage = question.passage
            self._passage_scripts = _find_main_scripts(question)
        names = self._passage_scripts
        if question.answers and not (answer := question.answers[0].text).isascii():
            names = names | {name for name, script in _SCRIPTS.items() if script.search(answer)}
        for name in names:
            self._counts[name] += 1

    def choose_scoring(self) -> str:
        minimum = max(_MIN_QUESTION_SHARE * self._question_count, 1)
        return next((name for name in _SCRIPTS if self._counts[name] >= minimum), "squad")


def _find_main_scripts(question: Question) -> set[str]:
    """Return none for a passage without them, since the question may be in another language."""
    if question.passage.isascii() or not _ANY_SCRIPT.search(question.passage):
        return set()
    text = f"{question.passage} {question.text}"
    minimum = max(_MIN_LETTER_SHARE * _count_characters(_LETTERS, text), 1)
    return {name for name, script in _SCRIPTS.items() if _count_characters(script, text) >= minimum}


def _count_characters(pattern: regex.Pattern[str], text: str) -> int:
    return sum(map(len, pattern.findall(text)))
