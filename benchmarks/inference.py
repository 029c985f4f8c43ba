"""Throughput of predicting and scoring the dev set, against the textbook baseline."""

import sys
import tempfile
from functools import partial
from pathlib import Path
from subprocess import check_output

import numpy as np
import torch

import qa_dist
from benchmarks.baselines import Baseline
from benchmarks.common import DEVICE, BenchmarkIteration, make_run, measure_throughput, time_call
from benchmarks.tables import print_header, print_row
from qa_dist.config.site import load_site
from qa_dist.data.encoding.corpus import Indices
from qa_dist.data.examples.outcomes import choose_answers
from qa_dist.data.questions import QuestionReader
from qa_dist.data.shards import find_dataset
from qa_dist.model.core.decoding import decode_spans
from qa_dist.model.serving.inference import Predictor
from qa_dist.runs.process import configure_allocator
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.scored_answers import AnswerKey, ScoredAnswers
from qa_dist.scoring.metrics import SCORERS

ITERATION_COUNT = 6


def benchmark_inference() -> None:
    print_header("dev questions/s", "textbook", "qa_dist", "× textbook", "decoding and scoring")
    for preset in ("bidaf", "bidaf-char", "bigru"):
        with tempfile.TemporaryDirectory() as directory:
            run = make_run(Path(directory), preset)
            implementations = {
                "textbook": (build_textbook_iteration, run),
                "qa_dist": (build_qa_dist_iteration, run),
            }
            rates = measure_throughput(implementations, range(ITERATION_COUNT))
            scoring_fraction = rates["qa_dist"] / measure_decoding_and_scoring_rate(run)
        figures = rates["textbook"], rates["qa_dist"], rates["qa_dist"] / rates["textbook"]
        print_row(preset, *(f"{figure:.1f}" for figure in figures), f"{scoring_fraction:.1%}")


def benchmark_prediction_latency() -> None:
    """Latency of `qa-dist predict` and `Reader.answer` with a trained `bidaf-char`."""
    command = [sys.executable, "-m", "qa_dist"]
    with tempfile.TemporaryDirectory() as directory:
        check_output([*command, "train", "--out", directory, "train.max_steps=1"])
        sample = list(QuestionReader(find_dataset("squad-2.0-course-dev", load_site())))[::60]
        question_options = "--context", sample[0].passage, "--question", sample[0].text
        data_options = "--data", "squad-2.0-course-dev", "--out", f"{directory}/answers.json"
        print_header("`bidaf-char`", "measured")
        for name, options in (
            ("one question", question_options),
            ("6,078 questions", data_options),
        ):
            _, seconds = time_call(
                partial(check_output, [*command, "predict", directory, *options])
            )
            print_row(f"`qa-dist predict`, {name}", f"{seconds:.1f} s")
        answer = qa_dist.load(directory).answer
        times = [time_call(partial(answer, context=q.passage, question=q.text))[1] for q in sample]
        print_row(f"`reader.answer`, median of {len(times)}", f"{1000 * np.median(times):.1f} ms")


def build_textbook_iteration(run: RunDirectory) -> BenchmarkIteration:
    """Batches of 64 in the file's order, and the full table of start and end products."""
    baseline = Baseline(run, "textbook", "dev")
    corpus = baseline.featurizer.corpus

    @torch.no_grad()
    def run_iteration(index: int) -> float:
        examples = np.arange(128) + int((index + 0.5) / ITERATION_COUNT * (len(corpus) - 128))
        for batch in examples.reshape(-1, 64):
            starts, ends = baseline.network.eval()(baseline.build_batch(batch)).exp().unbind(1)
            joint = (starts[:, :, None] * ends[:, None, :]).triu().tril(14)
            for example, best_index in zip(batch, joint.flatten(1).argmax(1).tolist(), strict=True):
                first, last = divmod(best_index, joint.shape[1])
                tokens = corpus.passages[corpus.passage_of[example]][first : last + 1]
                prediction = " ".join(corpus.words[token] for token in tokens)
                SCORERS["squad"].score_answer(prediction, corpus.get_record(example)[2])
        return len(examples)

    run_iteration(0)
    return run_iteration


def build_qa_dist_iteration(run: RunDirectory) -> BenchmarkIteration:
    """The whole dev set, a sixth in each iteration."""
    configure_allocator()
    baseline = Baseline(run, "qa_dist", "dev")
    corpus = baseline.featurizer.corpus
    plan = baseline.featurizer.plan_inference(np.arange(len(corpus)))

    def run_iteration(index: int, stride: int = ITERATION_COUNT) -> float:
        outcomes = predict_outcomes(baseline, plan[index::stride])
        ScoredAnswers(AnswerKey(corpus, "squad"), outcomes).summarize_scores()
        return len(outcomes)

    run_iteration(0, stride=len(plan))
    return run_iteration


def predict_outcomes(baseline: Baseline, plan: list[Indices]) -> np.ndarray:
    predictor = Predictor(
        baseline.model, baseline.network.eval(), baseline.featurizer, baseline.precision
    )
    return choose_answers(predictor.predict_batches(plan), baseline.model.can_abstain)


def measure_decoding_and_scoring_rate(run: RunDirectory) -> float:
    baseline = Baseline(run, "qa_dist", "dev")
    corpus = baseline.featurizer.corpus
    plan = baseline.featurizer.plan_inference(np.arange(len(corpus)))[::10]
    outcomes = predict_outcomes(baseline, plan)
    lengths = baseline.featurizer.windows.lengths
    scores = [torch.randn(len(batch), 2, lengths[batch].max()) for batch in plan]
    _, decoding_seconds = time_call(
        lambda: [decode_spans(score.to(DEVICE), 15, True) for score in scores]
    )
    _, scoring_seconds = time_call(
        ScoredAnswers(AnswerKey(corpus, "squad"), outcomes).summarize_scores
    )
    return len(outcomes) / (decoding_seconds + scoring_seconds)
