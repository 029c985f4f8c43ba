"""The code that decides each kind of cache entry. An edit to its logic invalidates the entry."""

_QUESTION_MODULES = (
    *(
        "data/formats/sources.py",
        "data/formats/records.py",
        "data/formats/json_text.py",
        "data/formats/delimited_text.py",
    ),
    *(
        "data/formats/layouts.py",
        "data/questions.py",
        "data/formats/scripts.py",
        "data/encoding/labels.py",
    ),
    "data/encoding/corpus.py",
)
WORD_MODULES = (*_QUESTION_MODULES, "data/encoding/tokens.py")
FORMAT_1_MODULES = (*WORD_MODULES, "data/encoding/format_1.py")
SUBWORD_MODULES = (*_QUESTION_MODULES, "data/encoding/subwords.py")
VECTOR_MODULES = ("data/formats/vector_text.py", "data/encoding/vectors.py")
PROBE_MODULES = ("data/encoding/subwords.py", "model/transformer")
