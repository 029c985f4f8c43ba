"""A sweep directory with simulated answers, to exercise everything downstream of training."""

import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np

from qa_dist.config.code import hash_training_code
from qa_dist.config.schema import Config
from qa_dist.config.site import Site
from qa_dist.data.examples.outcomes import PREDICTION
from qa_dist.data.store.encoded_file import EncodedFile
from qa_dist.planning.grid import expand_grid
from qa_dist.planning.plan import make_plan
from qa_dist.runs.evaluations import sum_by_passage
from qa_dist.runs.records import MetricsLine, TrainingSummary
from qa_dist.runs.result_files import write_result_files
from qa_dist.runs.run_directory import RunDirectory, RunSpec
from qa_dist.runs.scored_answers import AnswerKey, ScoredAnswers
from qa_dist.scoring.cross_fit import update_cross_fit
from qa_dist.sweep.sweep_directory import SweepDirectory

GetAccuracy = Callable[[Config], float | None]  # None for a run that never started


def simulate_sweep(
    grid: Path,
    output_directory: Path,
    get_accuracy: GetAccuracy,
    site: Site,
    distinct_count: int = 999,
) -> None:
    """After the first `distinct_count` runs, results are copies, which are faster to make."""
    sweep = SweepDirectory(output_directory.absolute())
    plan = make_plan(expand_grid(str(grid), {}, {}), site, sweep, lambda _: None)
    sweep.write_manifest(plan.manifest)
    runs = list(map(sweep.get_run, plan.specs))
    for index, run in enumerate(runs):
        if index >= distinct_count:
            shutil.copytree(runs[index % distinct_count].path, run.path)
            continue
        spec = plan.specs[run.name]
        run.create(spec)
        if (accuracy := get_accuracy(spec.config)) is not None:
            simulate_run(run, spec, accuracy)


def simulate_answers(spec: RunSpec, file: EncodedFile, accuracy: float) -> ScoredAnswers:
    rng = np.random.default_rng(int(spec.identity.id, 16))
    corpus = file.open_corpus()
    outcomes = np.zeros(len(corpus), PREDICTION)
    outcomes["example"] = examples = np.arange(len(corpus))
    is_correct = rng.random(len(corpus)) < accuracy
    if accuracy > 0:  # otherwise it always abstains
        first, last = np.where(is_correct, corpus.answers.T, 0)
        outcomes["start"], outcomes["end"] = corpus.get_character_spans(examples, first, last).T
    return ScoredAnswers(AnswerKey(corpus, "squad"), outcomes)


def simulate_run(run: RunDirectory, spec: RunSpec, accuracy: float) -> None:
    summary = TrainingSummary(
        final_loss=1,
        steps=30,
        best_step=30,
        stopped_early=False,
        parameters=1000,
        train_examples=spec.config.data.max_questions or 3000,
        left_out={},
        train_seconds=2.5,
        device_hours=accuracy,
        device="cpu",
        world_size=1,
        backend="ddp",
        precision="fp32",
        restarts=0,
        resumed_from_step=0,
        code=[hash_training_code()],
        torch="",
    )
    answers = simulate_answers(spec, spec.data["dev"], accuracy)
    cross_fit = update_cross_fit(None, sum_by_passage(answers)[0])
    f1 = write_result_files(run, answers, cross_fit, summary).f1
    run.write_metrics(
        [
            MetricsLine(step=n, epoch=n, dev_f1=f1 - 9 / n, train_f1=f1, dev_nll=3, train_nll=2)
            for n in range(1, 31)
        ]
    )
