"""Evaluate during training, and keep the weights with the highest dev F1."""

import numpy as np
import torch

from qa_dist.data.examples.outcomes import PREDICTION
from qa_dist.data.store.encoded_file import PreparedData
from qa_dist.model.core.interface import Featurizer
from qa_dist.model.serving.inference import Predictor
from qa_dist.runs.evaluations import sum_by_passage
from qa_dist.runs.records import Scores
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.scored_answers import ScoredAnswers
from qa_dist.runs.signals import StopRequest
from qa_dist.scoring.cross_fit import CrossFit, update_cross_fit
from qa_dist.training.evaluation import Evaluator
from qa_dist.training.steps.backends import Backend
from qa_dist.training.steps.state import TrainingState
from qa_dist.training.steps.step import Step

TRAIN_SAMPLE_SIZE = 500  # training questions scored at each evaluation, to show overfitting


class ModelSelector:
    def __init__(
        self,
        run: RunDirectory,
        data: PreparedData,
        step: Step,
        backend: Backend,
        state: TrainingState,
    ) -> None:
        self.run = run
        self.step = step
        self.backend = backend
        self.state = state
        featurizer = step.model.build_featurizer(data["dev"].open_corpus(), step.device)
        self.dev_evaluator = Evaluator(
            self._build_predictor(featurizer), backend, data["dev"].scoring
        )
        sample_size = min(TRAIN_SAMPLE_SIZE, len(self.dev_evaluator.key.corpus))
        questions = step.schedule.training_set.questions
        sample = np.random.default_rng(0).permutation(questions)[:sample_size]
        predictor = self._build_predictor(step.featurizer)
        self.train_evaluator = Evaluator(predictor, backend, data["train"].scoring, sample)

    def evaluate(self, stop: StopRequest) -> tuple[ScoredAnswers, Scores, Scores]:
        """Return the dev answers, their scores, and the scores on the training sample."""
        state = self.state
        step = self.step
        with step.use_evaluation_mode():
            dev = self.dev_evaluator.evaluate(stop)
            train_scores = self.train_evaluator.evaluate(stop).summarize_scores()
        dev_scores = dev.summarize_scores()

        if state.cross_fit or state.best_outcomes is None:
            passage_sums, _ = sum_by_passage(dev)
            cross_fit = update_cross_fit(self.get_cross_fit(), passage_sums)
            state.cross_fit = list(map(torch.tensor, cross_fit))
        state.evaluated_step = state.step
        state.evaluations_since_best += 1
        if dev_scores.f1 > state.best_f1:
            state.best_f1 = dev_scores.f1
            state.best_step = state.step
            state.evaluations_since_best = 0
            state.best_outcomes = torch.from_numpy(dev.outcomes.view(np.uint8))
            self.backend.write_weights(step.averaged, self.run.weights_file)
            if self.backend.rank == 0:
                step.model.save(self.run.model_directory, step.precision)
        return dev, dev_scores, train_scores

    def get_cross_fit(self) -> CrossFit | None:
        arrays = [tensor.numpy() for tensor in self.state.cross_fit]
        return CrossFit(*arrays) if arrays else None

    def get_best_dev_answers(self) -> ScoredAnswers:
        assert self.state.best_outcomes is not None
        return ScoredAnswers(
            self.dev_evaluator.key, self.state.best_outcomes.numpy().view(PREDICTION)
        )

    def _build_predictor(self, featurizer: Featurizer) -> Predictor:
        return Predictor(self.step.model, self.step.averaged, featurizer, self.step.precision)
