"""Download and encode a config's data, and validate that it can be trained on."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from qa_dist.config.schema import Config, DataConfig
from qa_dist.config.site import Site
from qa_dist.data import encoder_checks, validation
from qa_dist.data.examples.training_set import open_training_set
from qa_dist.data.formats.sources import KNOWN_DOWNLOADS, find_source
from qa_dist.data.shards import Dataset, find_dataset
from qa_dist.data.store.cache import (
    encode_questions,
    encode_subwords,
    encode_vectors,
    fetch_pretrained,
)
from qa_dist.data.store.encoded_file import EncodedFile, PreparedData

# A finer tokenizer is used if it makes this much more of the training labels exact. It makes
# passages longer and word vectors less useful, so stray offsets must not select it.
_MIN_LABEL_GAINS = {"mixed": 0.05, "characters": 0.2}

Log = Callable[[str], None]


class _Request(NamedTuple):
    """The settings that preparation reads."""

    data: DataConfig
    max_span: int | None
    pretrained: str | None

    @classmethod
    def from_config(cls, config: Config) -> "_Request":
        data = config.data
        model = config.model
        if model.pretrained:
            data = data.model_copy(update={"vectors": None})
        return cls(data, model.max_span, model.pretrained)


def prepare_data(config: Config, site: Site, log: Log) -> PreparedData:
    return prepare_datasets([config], site, log)[0]


def prepare_datasets(configs: Iterable[Config], site: Site, log: Log) -> list[PreparedData]:
    """Prepare each config's data. Configs with the same data share the work."""
    configs = list(configs)
    requests = [_Request.from_config(config) for config in configs]
    for request in dict.fromkeys(requests):
        _check_local_files(request.data, site)
    for name in dict.fromkeys(filter(None, (request.pretrained for request in requests))):
        _, report = fetch_pretrained(name)
        for config in configs:
            if config.model.pretrained == name:
                encoder_checks.check_training(name, report, config)
    prepared = {request: _prepare_files(request, site, log) for request in dict.fromkeys(requests)}
    return [prepared[request] for request in requests]


def _check_local_files(config: DataConfig, site: Site) -> None:
    """Report a missing file before any long download starts."""
    for files in filter(None, [*config.question_files.values(), config.vectors]):
        for name in [files] if isinstance(files, str) else files:
            if name not in KNOWN_DOWNLOADS or name in site.files:
                find_dataset(name, site)


def _prepare_files(request: _Request, site: Site, log: Log) -> PreparedData:
    config = request.data
    datasets = {role: find_dataset(files, site) for role, files in config.question_files.items()}
    if request.pretrained:
        pretrained, report = fetch_pretrained(request.pretrained)
        data = {role: encode_subwords(dataset, pretrained) for role, dataset in datasets.items()}
        data["pretrained"] = pretrained
    else:
        tokens = _choose_tokens(datasets["train"]) if config.tokens == "auto" else config.tokens
        data = {role: encode_questions(dataset, tokens) for role, dataset in datasets.items()}
    if config.scoring != "auto":
        for role in datasets:
            data[role].scoring = config.scoring

    training_set = open_training_set(config, data)
    for line in validation.check_training_set(data["train"], training_set, request.max_span):
        log(line)
    for role in sorted(datasets.keys() - {"train"}):
        for line in validation.check_evaluation_set(role, data[role], training_set.corpus):
            log(line)
    if request.pretrained:
        for role in datasets:
            for line in encoder_checks.check_unknown_tokens(role, data[role], pretrained, report):
                log(line)
    if config.vectors:
        data["vectors"] = encode_vectors(find_source(config.vectors, site))
        whole_words = encode_questions(datasets["train"])
        log(validation.check_coverage(data["train"], whole_words, data["vectors"], config.lookup))
    return data


def _choose_tokens(train: Dataset) -> str:
    """Return the coarsest tokenizer whose tokens the training answers seldom split."""

    def get_inexact_share(file: EncodedFile) -> float:
        return file.counts["widened"] / len(file.open_corpus())

    chosen = encode_questions(train)
    for tokens, min_gain in _MIN_LABEL_GAINS.items():
        if get_inexact_share(chosen) > min_gain:
            finer = encode_questions(train, tokens)
            if get_inexact_share(chosen) - get_inexact_share(finer) > min_gain:
                chosen = finer
    return chosen.tokens
