"""Score a finished run's kept weights on the test sets that it has not answered yet."""

import sys

from qa_dist.model.serving.factory import load_model
from qa_dist.model.serving.inference import Predictor
from qa_dist.runs.result_files import write_test_set_files
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.signals import StopRequest
from qa_dist.training.evaluation import Evaluator
from qa_dist.training.reporting.trackers import Trackers
from qa_dist.training.steps.backends import Backend


def evaluate_pending_sets(run: RunDirectory, backend: Backend, stop: StopRequest) -> None:
    """Score the pending test sets on all ranks, until a launcher has requested no more."""
    metrics: dict[str, float] = {}
    while pending := backend.gather(run.list_pending_sets())[0]:
        backend.free_memory()
        model, network, _ = load_model(run.path, is_mapped=True)
        backend.place_network(network)
        for name, file in pending.items():
            featurizer = model.build_featurizer(file.open_corpus(), backend.device)
            predictor = Predictor(model, network, featurizer, backend.precision)
            answers = Evaluator(predictor, backend, file.scoring).evaluate(stop)
            if backend.rank == 0:
                scores = write_test_set_files(run, name, file, answers)
                directory = run.get_evaluation_directory(file.comparison_key)
                if scores:
                    metrics |= {f"{name}/em": scores.em, f"{name}/f1": scores.f1}
                summary = f"EM {scores.em:.2f}  F1 {scores.f1:.2f}" if scores else "predictions"
                print(f"{name}: {summary}  in {directory}", file=sys.stderr)
    if metrics and (result := run.read_result()):
        trackers = Trackers(run, history=None)
        trackers.submit(lambda tracker: tracker.log_scores(metrics, result.steps))
        trackers.close("FINISHED")
