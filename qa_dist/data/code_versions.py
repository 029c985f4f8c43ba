"""The code that decides each kind of cache entry. An edit to its logic invalidates the entry."""

_QUESTION_MODULES = (
    *("data/sources.py", "data/records.py", "data/json_text.py", "data/delimited_text.py"),
    *("data/layouts.py", "data/questions.py", "data/scripts.py", "data/labels.py"),
    "data/corpus.py",
)
WORD_MODULES = (*_QUESTION_MODULES, "data/tokens.py")
FORMAT_1_MODULES = (*WORD_MODULES, "data/format_1.py")
SUBWORD_MODULES = (*_QUESTION_MODULES, "data/subwords.py")
VECTOR_MODULES = ("data/vector_text.py", "data/vectors.py")
PROBE_MODULES = ("data/subwords.py", "model/transformer")
