"""qa-dist evaluate: score predictions as the official script does."""

import json
import sys
from argparse import Namespace

from qa_dist.config.settings import build_config
from qa_dist.config.site import load_site
from qa_dist.data.formats.sources import find_source
from qa_dist.data.questions import QuestionReader, format_missing_answers, read_predictions
from qa_dist.data.shards import find_dataset
from qa_dist.errors import InputError
from qa_dist.scoring.metrics import SCORERS, summarize_official_scores

_MAX_LISTED_IDS = 5


def run_command(options: Namespace) -> None:
    site = load_site()
    scoring = build_config({"data.scoring": options.scoring}).data.scoring
    reader = QuestionReader(find_dataset(str(options.data), site), requires_ids=True)
    answers = {question.id: question.answers for question in reader}
    if not reader.has_answers:
        raise InputError(format_missing_answers(reader.dataset.location))
    golds = {
        key: [gold.text for gold in golds] for key, golds in answers.items() if golds is not None
    }
    predictions = read_predictions(find_source(str(options.predictions), site))

    if reader.repeated_count:
        print(f"skipped {reader.repeated_count:,} repeated records", file=sys.stderr)
    if unlabelled_ids := [key for key in answers if key not in golds]:
        _warn_about_ids(unlabelled_ids, len(answers), "have a blank answer and are not scored")
    if missing_ids := [key for key in golds if key not in predictions]:
        _warn_about_ids(missing_ids, len(golds), "are missing from the predictions and score zero")

    name = reader.scripts.choose_scoring() if scoring == "auto" else scoring
    scores = [SCORERS[name].score_answer(predictions.get(key), golds[key]) for key in golds]
    # For SQuAD's scoring, the output has exactly its script's keys.
    label = {} if name == "squad" else {"scoring": name}
    print(json.dumps({**summarize_official_scores(scores), **label}, indent=2))


def _warn_about_ids(ids: list[str], total_count: int, problem: str) -> None:
    listed_ids = ", ".join(ids[:_MAX_LISTED_IDS]) + (", ..." if ids[_MAX_LISTED_IDS:] else "")
    print(f"warning: {len(ids):,} of {total_count:,} ids {problem}: {listed_ids}", file=sys.stderr)
