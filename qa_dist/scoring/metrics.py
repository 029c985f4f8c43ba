"""Exact match and F1, as each benchmark's official script defines them."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import NamedTuple

import regex

_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ANY_PUNCTUATION = regex.compile(r"\p{P}")
_KORQUAD_SEPARATORS = str.maketrans(dict.fromkeys("'\"《》<>〈〉()‘’", " "))
_ENGLISH_ARTICLES = re.compile(r"\b(?:a|an|the)\b")
_MLQA_ARTICLES = {
    "ar": "ال",
    "de": r"\b(?:ein|eine|einen|einem|eines|einer|der|die|das|den|dem|des)\b",
    "en": _ENGLISH_ARTICLES.pattern,
    "es": r"\b(?:un|una|unos|unas|el|la|los|las)\b",
    "hi": None,
    "vi": r"\b(?:của|là|cái|chiếc|những)\b",
    "zh": None,
}
_CHINESE_TOKEN = re.compile(r"[\u4e00-\u9fa5]|[^\s\u4e00-\u9fa5]+")
_CMRC_PUNCTUATION = str.maketrans("", "", "-:_*^/\\~`+=，。：？！“”；’《》·、「」（）－～『』")
_CMRC_SEGMENT = re.compile(r"[\u4e00-\u9fa5]|[^\u4e00-\u9fa5]+")


class Score(NamedTuple):
    exact: float
    f1: float
    answerable: bool
    is_answerability_correct: bool  # on whether there is an answer


def _count_shared_tokens(predicted: Sequence[str], reference: Sequence[str]) -> int:
    return (Counter(predicted) & Counter(reference)).total()


def _count_longest_shared_run(predicted: Sequence[str], reference: Sequence[str]) -> int:
    return SequenceMatcher(None, predicted, reference, autojunk=False).find_longest_match().size


@dataclass(frozen=True)
class Scorer:
    normalize: Callable[[str], list[str]]  # into the words that exact match compares
    split_words: Callable[[list[str]], Sequence[str]] = list  # into the tokens that F1 counts
    count_overlap: Callable[[Sequence[str], Sequence[str]], int] = _count_shared_tokens
    # Of gold answers that normalize to nothing, such as ".". Only SQuAD 2.0's script ignores them.
    ignores_empty_golds: bool = False

    def score_answer(self, prediction: str | None, golds: Sequence[str]) -> Score:
        """Return the best score against any gold answer. None denotes a missing prediction."""
        if prediction is None:
            return Score(0, 0, bool(golds), False)
        predicted = self.normalize(prediction)
        references = list(map(self.normalize, set(golds)))
        if self.ignores_empty_golds:
            references = list(filter(None, references))
        exact = predicted in (references or [[]])
        if exact and (predicted or not references):
            f1 = 1.0
        else:
            f1 = max((self._compute_f1(predicted, words) for words in references), default=0)
        return Score(float(exact), f1, bool(golds), bool(prediction) == bool(golds))

    def _compute_f1(self, predicted_words: list[str], reference_words: list[str]) -> float:
        predicted = self.split_words(predicted_words)
        reference = self.split_words(reference_words)
        if set(predicted).isdisjoint(reference):
            return 0
        return 2 * self.count_overlap(predicted, reference) / (len(predicted) + len(reference))


def _normalize_squad(text: str) -> list[str]:
    return _ENGLISH_ARTICLES.sub(" ", text.lower().translate(_ASCII_PUNCTUATION)).split()


def _normalize_korquad(text: str) -> list[str]:
    return text.translate(_KORQUAD_SEPARATORS).lower().translate(_ASCII_PUNCTUATION).split()


def _normalize_jsquad(text: str) -> list[str]:
    return text.lower().rstrip("。").split()


def _normalize_cmrc(text: str) -> list[str]:
    """Return the Han characters and the runs between them, whose spaces count for exact match."""
    return _CMRC_SEGMENT.findall(text.lower().strip().translate(_CMRC_PUNCTUATION))


def _split_cmrc_segments(segments: list[str]) -> list[str]:
    """Split into Treebank tokens, as the script's `word_tokenize` does within one sentence."""
    from nltk.tokenize import word_tokenize  # slow to import

    return [token for segment in segments for token in word_tokenize(segment, preserve_line=True)]


def _remove_case_and_punctuation(text: str) -> str:
    return _ANY_PUNCTUATION.sub("", text.lower().translate(_ASCII_PUNCTUATION))


def _normalize_characters(text: str) -> list[str]:
    return list("".join(_remove_case_and_punctuation(text).split()))


def _build_mlqa_scorer(language: str) -> Scorer:
    def normalize(text: str) -> list[str]:
        text = _remove_case_and_punctuation(text)
        if articles := _MLQA_ARTICLES[language]:
            text = re.sub(articles, " ", text)
        return _CHINESE_TOKEN.findall(text) if language == "zh" else text.split()

    return Scorer(normalize)


SCORERS = {
    "squad": Scorer(_normalize_squad, ignores_empty_golds=True),
    "korquad": Scorer(_normalize_korquad, split_words="".join),
    "jsquad": Scorer(_normalize_jsquad, split_words=" ".join),
    "cmrc": Scorer(_normalize_cmrc, _split_cmrc_segments, _count_longest_shared_run),
    **{f"mlqa-{language}": _build_mlqa_scorer(language) for language in _MLQA_ARTICLES},
    "characters": Scorer(_normalize_characters),  # for other scripts without spaces
}


def summarize_official_scores(scores: Sequence[Score]) -> dict[str, float]:
    """Return SQuAD 2.0's keys, and AvNA where some questions are unanswerable."""
    summary: dict[str, float] = {}
    for prefix, group in (
        ("", scores),
        ("HasAns_", [score for score in scores if score.answerable]),
        ("NoAns_", [score for score in scores if not score.answerable]),
    ):
        if group:
            summary[f"{prefix}exact"] = 100 * sum(score.exact for score in group) / len(group)
            summary[f"{prefix}f1"] = 100 * sum(score.f1 for score in group) / len(group)
            summary[f"{prefix}total"] = len(group)
    if "NoAns_total" in summary:
        summary["AvNA"] = (
            100 * sum(score.is_answerability_correct for score in scores) / len(scores)
        )
    return summary
