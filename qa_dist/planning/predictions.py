"""Score other systems' answers, so that they stand in the leaderboard beside the runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from qa_dist.config.site import Site
from qa_dist.data.encoded_file import EncodedFile, PreparedData, get_scored_sets
from qa_dist.data.prepare import Log
from qa_dist.data.questions import read_predictions
from qa_dist.data.sources import find_source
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
    files: dict[str, str],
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
    texts = {key: read_predictions(find_source(file, site)) for key, file in files.items()}
    counts = [
        len(ExternalPredictions(data["dev"], texts["dev"], files["dev"]).scored_texts)
        for _, data in reference_rows
    ]
    matches = [
        reference
        for reference, count in zip(reference_rows, counts, strict=True)
        if count == max(counts)
    ]
    for reference, data in matches:
        sets = get_scored_sets(data)
        answers = {}
        for key in files:
            if key not in sets:
                raise InputError(f"{origin}: no set is named {key!r}{format_suggestion(key, sets)}")
            answers[key] = ExternalPredictions(sets[key], texts[key], files[key])
            answered_count = len(answers[key].scored_texts)
            total = len(sets[key].open_corpus())
            summary = (
                f"{files[key]} has {answered_count:,} of the {total:,} ids of {sets[key].name}"
            )
            if answered_count < _MIN_ANSWERED_FRACTION * total:
                raise InputError(f"{origin}: {summary}; is it for that data set?")
            if answered_count < total:
                log(f"warning: {summary}; the others score zero")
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
            predictions={key: predictions.directory_name for key, predictions in answers.items()},
        )
        yield configuration, list(answers.values())
