"""The code that decides each kind of cache entry. An edit to its logic invalidates the entry."""

from contextlib import suppress
from functools import cache

from qa_dist.config.code import hash_logic, hash_source
from qa_dist.config.settings import PACKAGE
from qa_dist.storage import Record, get_cache_root, hash_value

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


class _StoredHash(Record):
    logic_hash: str


@cache
def hash_modules(modules: tuple[str, ...]) -> str:
    """Hash the modules' logic. The hash is stored, since parsing would slow each launch."""
    sources = [PACKAGE / module for module in modules]
    path = get_cache_root() / "encoding-code-hashes" / hash_value(list(map(hash_source, sources)))
    if not (stored := _StoredHash.read_if_valid(path)):
        stored = _StoredHash(logic_hash=hash_value(list(map(hash_logic, sources))))
        with suppress(OSError):  # the cache may be read-only
            stored.write(path)
    return stored.logic_hash
