"""Every run's answer to every question, as one table."""

from functools import cache
from typing import Any

import numpy as np
import pandas

from qa_dist.data.encoding.corpus import Corpus
from qa_dist.errors import InputError
from qa_dist.results.leaderboard import Leaderboard
from qa_dist.results.ranking import Entry, group_entries
from qa_dist.runs.scored_answers import AnswerKey
from qa_dist.sweep.inputs import open_scored_corpus, read_further_fields

_COLUMNS = [
    "name",
    "seed",
    "id",
    "question",
    "answers",
    "prediction",
    "probability",
    "em",
    "f1",
    "context",
]


def build_answers_table(leaderboard: Leaderboard, set_name: str) -> pandas.DataFrame:
    leaderboard.get_rankings(set_name)  # which raises for an unknown name
    frames = []
    for entries in group_entries(leaderboard.entries, set_name):
        if entries := [entry for entry in entries if entry.ranked_rows[set_name].evaluations]:
            corpus = open_scored_corpus(leaderboard.sweep, entries[0].configuration, set_name)
            if corpus is None:
                raise InputError(
                    f"{leaderboard.sweep.path} does not hold the questions of {set_name}; "
                    "repeat the sweep command to add them"
                )
            frame = pandas.concat(_build_frames(entries, set_name, corpus))
            frames.append(frame.join(_read_fields(leaderboard, entries, set_name), on="id"))
    return (
        pandas.concat(frames, ignore_index=True) if frames else pandas.DataFrame(columns=_COLUMNS)
    )


def _read_fields(leaderboard: Leaderboard, entries: list[Entry], set_name: str) -> pandas.DataFrame:
    """Return the file's further fields by id. A name that is taken gets the prefix `data.`."""
    candidates = (
        read_further_fields(leaderboard.sweep, entry.configuration, set_name) for entry in entries
    )
    fields = next(filter(None, candidates), {})
    frame = pandas.DataFrame(list(fields.values()), index=pandas.Index(fields, dtype=object))
    return frame.rename(columns={column: f"data.{column}" for column in _COLUMNS})


def _build_frames(entries: list[Entry], set_name: str, corpus: Corpus) -> list[pandas.DataFrame]:
    key = AnswerKey(corpus, entries[0].configuration.scored_sets[set_name].scoring)
    ids, questions, golds = zip(*map(corpus.get_record, range(len(corpus))), strict=True)
    passages = list(map(corpus.get_passage_text, range(len(corpus))))
    score_text = cache(key.score_text)
    frames = []
    for entry in entries:
        for number, evaluation in enumerate(entry.ranked_rows[set_name].evaluations, 1):
            predictions = list(map(evaluation.read_predictions().get, ids))
            scores = list(map(score_text, range(len(ids)), predictions))
            em, f1 = 100 * np.array([score[:2] if score else (np.nan,) * 2 for score in scores]).T
            seeds = (
                run.seed
                for run in entry.runs
                if evaluation.directory.is_relative_to(run.directory.path)
            )
            sample_number = None if entry.configuration.is_fixed(set_name) else number
            values: list[Any] = [
                entry.name,
                next(seeds, sample_number),
                ids,
                questions,
                golds,
                predictions,
            ]
            values += evaluation.read_probabilities(), em, f1, passages
            frames.append(
                pandas.DataFrame(dict(zip(_COLUMNS, values, strict=True))).astype({"seed": "Int64"})
            )
    return frames
