"""Write a finished run's result, and keep its evaluations on further data sets up to date."""

import json

import numpy as np

from qa_dist.data.store.encoded_file import EncodedFile, PreparedData, get_test_sets
from qa_dist.runs import evaluations
from qa_dist.runs.records import RunManifest, RunResult, Scores, TrainingSummary
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.scored_answers import AnswerKey, ScoredAnswers, ScoredPredictions
from qa_dist.scoring.cross_fit import CrossFit
from qa_dist.storage import remove_atomically, write_text


def write_result_files(
    run: RunDirectory,
    dev: ScoredAnswers,
    cross_fit: CrossFit | None,
    summary: TrainingSummary,
) -> RunResult:
    manifest = RunManifest.read(run.manifest_file)
    fields = dev.summarize_scores().model_dump() | summary.model_dump()
    evaluations.write_answer_files(run.path, dev)
    if cross_fit:
        _, question_counts = evaluations.sum_by_passage(dev)
        table = np.stack([cross_fit.passage_sums, question_counts])
        evaluations.write_passage_scores(run / evaluations.CROSS_FIT_SCORES, table)
        fields["f1_cross_fit"] = cross_fit.passage_sums.sum() / question_counts.sum()
    scoring = manifest.data["dev"].scoring
    result = RunResult(**fields, scoring=scoring, id=manifest.id, data=manifest.data)
    run.write_result(result)
    return result


def write_test_set_files(
    run: RunDirectory, name: str, file: EncodedFile, answers: ScoredAnswers
) -> Scores | None:
    """Write a finished run's evaluation. That of `data.test` is also in the run's own files."""
    result = run.read_result()
    if result and name == "test" and "test" in result.data:
        write_text(run.test_predictions_file, json.dumps(answers.get_predictions()))
        if file.has_answers:
            scores = answers.summarize_scores()
            fields = {"test_em": scores.em, "test_f1": scores.f1, "test_avna": scores.avna}
            run.write_result(result.model_copy(update=fields))
    directory = run.get_evaluation_directory(file.comparison_key)
    return evaluations.write_evaluation(directory, answers, file.has_answers)


def repair_evaluations(run: RunDirectory, data: PreparedData) -> None:
    """Remove damaged evaluations, so that they are made again, and add those of format 1."""
    for name, file in get_test_sets(data).items():
        directory = run.get_evaluation_directory(file.comparison_key)
        if (evaluation := evaluations.read_evaluation(directory)) and not evaluation.is_intact:
            remove_atomically(directory)
        # Format 1 kept only the predictions on `data.test`, and they are all that is needed.
        stored = run.test_predictions_file
        if name == "test" and "test" in data and stored.exists() and not directory.exists():
            key = AnswerKey(file.open_corpus(), file.scoring)
            answers = ScoredPredictions.from_texts(key, json.loads(stored.read_bytes()))
            evaluations.write_evaluation(directory, answers, file.has_answers)
