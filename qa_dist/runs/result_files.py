"""Write a finished run's result, and keep its evaluations on further data sets up to date."""

import json

import numpy as np

from qa_dist.data.encoded_file import PreparedData, get_test_sets
from qa_dist.runs import evaluations
from qa_dist.runs.records import EvaluationRequest, RunManifest, RunResult, TrainingSummary
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.scored_answers import AnswerKey, ScoredAnswers, ScoredPredictions
from qa_dist.scoring.cross_fit import CrossFit
from qa_dist.storage import remove_atomically, write_text


def write_result_files(
    run: RunDirectory,
    dev: ScoredAnswers,
    cross_fit: CrossFit | None,
    test: ScoredAnswers | None,
    summary: TrainingSummary,
) -> RunResult:
    manifest = RunManifest.read(run / "run.json")
    fields = dev.summarise_scores().model_dump() | summary.model_dump()
    if test:
        file = manifest.data["test"]
        write_text(run.test_predictions_file, json.dumps(test.get_predictions()))
        directory = run.get_evaluation_directory(file.comparison_key)
        if scores := evaluations.write_evaluation(directory, test, file.has_answers):
            fields |= {"test_em": scores.em, "test_f1": scores.f1, "test_avna": scores.avna}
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


def request_evaluations(run: RunDirectory, data: PreparedData) -> bool:
    """Record the test sets that the run must score, and return whether they have changed.

    It is safe while the run trains.
    """
    request = EvaluationRequest(sets=get_test_sets(data))
    has_changed = _list_contents(request) != _list_contents(run.read_evaluation_request())
    if has_changed:
        request.write(run / "evaluations.json")
    return has_changed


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


def _list_contents(request: EvaluationRequest) -> dict[str, tuple[str, str]]:
    """Return what identifies each set, without the paths, which differ once a sweep has moved."""
    return {name: (file.content, file.comparison_key) for name, file in request.sets.items()}
