"""A reference to an encoded file in the cache. It imports NumPy lazily, to keep `status` fast."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import Field

from qa_dist.errors import InputError
from qa_dist.storage import Record, get_cache_root, hash_value

if TYPE_CHECKING:
    from qa_dist.data.encoding.corpus import Corpus


class Encoding(Record):
    """What one version of a source was encoded to. The defaults describe format 1's."""

    content: str  # a hash of the encoded arrays, and their directory's name
    # These two are a pretrained encoder's InputFormat.
    max_tokens: int | None = None
    has_type_ids: bool | None = None
    location: str | None = None  # from which it was fetched; equal content may have several
    # The other fields are of question files.
    questions_hash: str | None = None  # independent of the tokenizer
    tokens: str = "words"  # the tokenizer's name
    scoring: str = "squad"  # the scorer's name
    has_answers: bool = True
    counts: Counter[str] = Field(default_factory=Counter)  # of irregular records, by their kind


class EncodedFile(Encoding):
    """Runs store these, so that a later edit to the source file changes no run."""

    name: str  # as in the config
    names: list[str] = Field(default_factory=list)  # its parts, where the config has a list
    file: str  # the path that was read
    member: str | None

    @property
    def source_key(self) -> str:
        """Return a key that is equal for any encoding of the same source."""
        return self.questions_hash or self.content

    @property
    def comparison_key(self) -> str:
        """Return a key that is equal only where scores are comparable."""
        return hash_value([self.source_key, self.scoring, self.counts["unlabelled"]])

    @property
    def directory(self) -> Path:
        return get_encoded_root() / self.content

    def open_corpus(self) -> Corpus:
        from qa_dist.data.encoding.corpus import Corpus

        if not self.directory.is_dir():
            raise InputError(
                f"{self.name} is not encoded under {get_cache_root()}; set QA_DIST_DATA to the "
                "cache that the sweep used, or repeat the sweep command"
            )
        return Corpus.open(self.directory)


PreparedData = dict[str, EncodedFile]  # by role: train, dev, test, evals.NAME, vectors, pretrained


def get_test_sets(data: PreparedData) -> dict[str, EncodedFile]:
    """Return `data.test` and `data.evals`, by name."""
    return {role.removeprefix("evals."): data[role] for role in data if is_test_role(role)}


def get_scored_sets(data: PreparedData) -> dict[str, EncodedFile]:
    return {"dev": data["dev"], **get_test_sets(data)}


def is_test_role(role: str) -> bool:
    return role == "test" or role.startswith("evals.")


def get_encoded_root() -> Path:
    return get_cache_root() / "encoded-v1"
