"""Score a network on a data set, each rank taking a share of the batches."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from qa_dist.data.encoding.corpus import Indices
from qa_dist.data.examples.outcomes import choose_answers
from qa_dist.errors import DivergenceError
from qa_dist.model.core.transfer import Tensors
from qa_dist.model.serving.inference import Predictor
from qa_dist.runs.scored_answers import AnswerKey, ScoredAnswers
from qa_dist.runs.signals import Interrupted, StopRequest
from qa_dist.training.steps.backends import Backend


class Evaluator:
    """Batches are the same on any number of ranks and none repeats, so predictions are too."""

    def __init__(
        self, predictor: Predictor, backend: Backend, scoring: str, questions: Indices | None = None
    ) -> None:
        self.predictor = predictor
        self.backend = backend
        self.key = AnswerKey(predictor.featurizer.windows.corpus, scoring)
        if questions is None:
            questions = np.arange(len(self.key.corpus))
        plan = predictor.plan_batches(questions)
        self._plan = plan[backend.rank :: backend.world_size]
        self._is_collective = backend.config.shards_weights
        # Ranks that gather weights from each other must all take as many batches.
        has_fewer = len(self._plan) < math.ceil(len(plan) / backend.world_size)
        self._padding = plan[:1] if self._is_collective and has_fewer else []

    @cached_property
    def _batch_indices(self) -> list[Tensors]:
        """Upload the batches once, to stay on the device for all evaluations."""
        return [self.predictor.upload_batch(examples) for examples in self._plan + self._padding]

    def evaluate(self, stop: StopRequest) -> ScoredAnswers:
        predictions = []
        for examples, indices in zip(self._plan + self._padding, self._batch_indices, strict=True):
            predictions.append(self._predict_within_memory(examples, indices))
            if any(self.backend.gather(stop.signal)) if self._is_collective else stop.signal:
                break
        del predictions[len(self._plan) :]
        share = self.predictor.read_outcomes(self._plan[: len(predictions)], predictions)
        signals, shares = zip(*self.backend.gather((stop.signal, share)), strict=True)
        if any(signals):
            raise Interrupted(max(signals))
        outcomes = choose_answers(np.concatenate(shares), self.predictor.model.can_abstain)
        if not np.isfinite(outcomes["probability"]).all():
            raise DivergenceError(
                "the model's output is not finite, so training diverged; lower train.lr"
            )
        return ScoredAnswers(self.key, outcomes)

    def _predict_within_memory(self, examples: Indices, indices: Tensors) -> Tensor:
        try:
            return self.predictor.predict_batch(indices)
        except torch.OutOfMemoryError:
            if self._is_collective or len(examples) == 1:
                raise
        predictions = [
            self._predict_within_memory(half, self.predictor.upload_batch(half))
            for half in np.array_split(examples, 2)
        ]
        return torch.cat(predictions, dim=1)
