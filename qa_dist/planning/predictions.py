"""Score other systems' answers, so that they stand in the leaderboard beside the runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain

from qa_dist.config.site import Site
from qa_dist.data.formats.sources import find_source
from qa_dist.data.prepare import Log
from qa_dist.data.questions import read_predictions
from qa_dist.data.store.encoded_file import EncodedFile, PreparedData, get_scored_sets
from qa_dist.errors import InputError, format_suggestion
from qa_dist.storage import hash_value
from qa_dist.sweep.manifest import Configuration

_MIN_ANSWERED_FRACTION = 0.5  # under this, the file is for another data set


@dataclass(frozen=True)
class ExternalPredictions:
    file: EncodedFile
    texts: dict[str, str]  # by id
    path: str  # that they were read from

    @property
    def directory_name(self) -> str:
        return hash_value([self.file.comparison_key, self.texts])

    @cached_property
    def scored_texts(self) -> dict[str, str]:
        """Return the answers to the questions of `file`, by id."""
        corpus = self.file.open_corpus()
        ids = (corpus.get_record(index).id for index in range(len(corpus)))
        return {key: self.texts[key] for key in ids if key in self.texts}


def plan_system(
    name: str,
    files: dict[str, list[str]],
    reference_rows: list[tuple[Configuration, PreparedData]],
    site: Site,
    log: Log,
) -> Iterator[tuple[Configuration, list[ExternalPredictions]]]:
    """Yield a row for each dev set that the system has answered, with its predictions.

    `reference_rows` has one configuration of each dev set.
    """
    origin = f"predictions: {name}"
    if "dev" not in files:
        raise InputError(f"{origin}: 'dev' is missing")
    if any(len(set(paths)) < len(paths) for paths in files.values()):
        raise InputError(f"{origin}: a file is listed twice, which would count as two samples")
    read_texts = cache(lambda path: read_predictions(find_source(path, site)))
    first_path = files["dev"][0]
    counts = [
        len(ExternalPredictions(data["dev"], read_texts(first_path), first_path).scored_texts)
        for _, data in reference_rows
    ]
    matches = [
        row for row, count in zip(reference_rows, counts, strict=True) if count == max(counts)
    ]
    for reference, data in matches:
        sets = get_scored_sets(data)
        for key in files.keys() - sets.keys():
            raise InputError(f"{origin}: no set is named {key!r}{format_suggestion(key, sets)}")
        samples = {
            key: [ExternalPredictions(sets[key], read_texts(path), path) for path in paths]
            for key, paths in files.items()
        }
        for sample in chain.from_iterable(samples.values()):
            _check_coverage(sample, origin, log)
        directory_names = {key: [item.directory_name for item in samples[key]] for key in samples}
        configuration = Configuration(
            name=name if len(matches) == 1 else f"{name} on {reference.dataset}",
            dataset=reference.dataset,
            dev_hash=reference.dev_hash,
            scoring=reference.scoring,
            test_sets={
                key: scored_set for key, scored_set in reference.test_sets.items() if key in files
            },
            grid="",
            levels={},
            settings={},
            runs=[],
            # Queued jobs of version 0.2 can read only a single name.
            predictions={
                key: names if names[1:] else names[0] for key, names in directory_names.items()
            },
        )
        yield configuration, list(chain.from_iterable(samples.values()))


def _check_coverage(predictions: ExternalPredictions, origin: str, log: Log) -> None:
    answered_count = len(predictions.scored_texts)
    total = len(predictions.file.open_corpus())
    summary = (
        f"{predictions.path} has {answered_count:,} of the {total:,} ids of {predictions.file.name}"
    )
    if answered_count < _MIN_ANSWERED_FRACTION * total:
        raise InputError(f"{origin}: {summary}; is it for that data set?")
    if answered_count < total:
        log(f"warning: {summary}; the others score zero")
