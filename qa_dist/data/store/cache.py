"""Encode each file once for each version of the code, and store it under its content's hash."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from qa_dist.config.code import hash_modules
from qa_dist.config.site import load_site
from qa_dist.data.encoding.corpus import Corpus, TooLongError, encode_corpus
from qa_dist.data.encoding.format_1 import encode_format_1_corpus
from qa_dist.data.encoding.subwords import SubwordTokenizer
from qa_dist.data.encoding.tokens import TOKENIZERS
from qa_dist.data.encoding.vectors import VectorStore, write_store
from qa_dist.data.formats.layouts import Question
from qa_dist.data.formats.sources import Source
from qa_dist.data.questions import QuestionReader
from qa_dist.data.shards import Dataset
from qa_dist.data.store import code_versions
from qa_dist.data.store.encoded_file import EncodedFile, Encoding, get_encoded_root
from qa_dist.data.store.pretrained import (
    PRETRAINED_TOKENS,
    ProbeReport,
    Provenance,
    import_pretrained,
    probe_pretrained,
)
from qa_dist.errors import InputError
from qa_dist.storage import (
    get_cache_root,
    hash_value,
    hold_lock,
    publish_path,
    remove_staging_paths,
    reserve_staging_path,
)

_Encoder = Callable[[Path], Encoding]  # writes into the given directory
CorpusEncoder = Callable[[Iterable[Question]], Corpus]


def encode_questions(dataset: Dataset, tokens: str = "words") -> EncodedFile:
    encoder = partial(encode_corpus, tokenizer=TOKENIZERS[tokens])
    kind = f"questions in {tokens}, {hash_modules(code_versions.WORD_MODULES)}"
    return _encode_dataset(dataset, kind, tokens, encoder)


def encode_subwords(dataset: Dataset, pretrained: EncodedFile) -> EncodedFile:
    def encode(questions: Iterable[Question]) -> Corpus:
        return encode_corpus(questions, SubwordTokenizer(pretrained.directory))

    code_hash = hash_modules(code_versions.SUBWORD_MODULES)
    kind = f"questions in the subwords of {pretrained.content}, {code_hash}"
    return _encode_dataset(dataset, kind, PRETRAINED_TOKENS, encode)


def encode_format_1_questions(dataset: Dataset) -> EncodedFile:
    kind = f"questions of format 1, {hash_modules(code_versions.FORMAT_1_MODULES)}"
    file = _encode_dataset(dataset, kind, "words", encode_format_1_corpus)
    return file.model_copy(update={"scoring": "squad", "has_answers": True})


def encode_vectors(source: Source) -> EncodedFile:
    def write_vectors(directory: Path) -> Encoding:
        from qa_dist.data.formats.vector_text import read_vectors  # Numba is slow to import

        return Encoding(content=write_store(read_vectors(source), directory))

    kind = f"vectors, {hash_modules(code_versions.VECTOR_MODULES)}"
    encoding = _encode_once([source], kind, write_vectors)
    return EncodedFile(
        name=source.name, file=str(source.path), member=source.member, **encoding.model_dump()
    )


def open_vectors(file: EncodedFile, copies: Iterable[Path] = ()) -> VectorStore:
    """Open the vectors. If the cache lacks them, encode a file with the same content again."""
    if not file.directory.is_dir():
        paths = [*copies, Path(file.file), load_site().files.get(file.name)]
        sources = [
            Source(file.name, path, file.member) for path in paths if path and path.is_file()
        ]
        if not any(encode_vectors(source).content == file.content for source in sources):
            raise InputError(
                f"the word vectors ({file.file}) are not in the cache {get_cache_root()}; set "
                "QA_DIST_DATA, run `qa-dist prepare`, or `qa-dist export` the model where it "
                "was trained"
            )
    return VectorStore(file.directory)


def fetch_pretrained(name: str) -> tuple[EncodedFile, ProbeReport]:
    """Copy an encoder into the cache, and probe it.

    The copy's key has no code version, so a name stays at the commit that was first fetched.
    """

    def copy_model(directory: Path) -> Encoding:
        provenance = import_pretrained(name, directory)
        return Encoding(content=provenance.content, location=provenance.location)

    files = []
    if (path := Path(name).expanduser()).is_dir():
        name = str(path.resolve())
        files = [Source(name, file) for file in sorted(Path(name).iterdir()) if file.is_file()]
    encoding = _encode_once(files, f"pretrained {name}", copy_model)
    directory = get_encoded_root() / encoding.content
    report = probe_pretrained(name, directory)
    encoder = EncodedFile(
        name=name,
        file=encoding.location or Provenance.read(directory / "source.json").location,
        member=None,
        content=encoding.content,
        max_tokens=report.max_tokens,
        has_type_ids=report.has_type_ids,
    )
    return encoder, report


def read_corpus(reader: QuestionReader, encoder: CorpusEncoder) -> Corpus:
    try:
        return encoder(reader)
    except TooLongError as error:
        raise InputError(f"{reader.dataset.location}: {error}") from None


def _encode_dataset(
    dataset: Dataset, kind: str, tokens: str, encoder: CorpusEncoder
) -> EncodedFile:
    def write_corpus(directory: Path) -> Encoding:
        corpus = read_corpus(reader := QuestionReader(dataset), encoder)
        corpus.save(directory)
        return Encoding(
            content=corpus.hash_content(),
            questions_hash=reader.hasher.hexdigest(),
            tokens=tokens,
            scoring=reader.scripts.choose_scoring(),
            has_answers=reader.has_answers,
            counts=Counter({**corpus.counts, "repeated": reader.repeated_count}),
        )

    return EncodedFile(
        name=" + ".join(dataset.names),
        names=list(dataset.names),
        file=dataset.location,
        member=dataset.sources[0].member,
        **_encode_once(dataset.sources, kind, write_corpus).model_dump(),
    )


def _encode_once(sources: Sequence[Source], kind: str, encoder: _Encoder) -> Encoding:
    root = get_encoded_root()
    key = list[object]([kind])
    for source in sources:
        stat = source.path.stat()
        version = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
        key += [str(source.path), source.member, source.articles, version]
    index_file = root / "index" / f"{hash_value(key)}.json"

    def read_encoding() -> Encoding | None:
        encoding = Encoding.read_if_valid(index_file)
        return encoding if encoding and (root / encoding.content).is_dir() else None

    if encoding := read_encoding():
        return encoding
    with hold_lock(root / ".lock"):
        return read_encoding() or _store_encoding(encoder, index_file)


def _store_encoding(encoder: _Encoder, index_file: Path) -> Encoding:
    remove_staging_paths(get_encoded_root(), index_file.parent)
    with reserve_staging_path(get_encoded_root() / "encoding") as staging:
        staging.mkdir()
        encoding = encoder(staging)
        publish_path(staging, get_encoded_root() / encoding.content)
    encoding.write(index_file)
    return encoding
