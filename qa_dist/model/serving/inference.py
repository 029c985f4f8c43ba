"""Run a network over a corpus. Evaluation in training and prediction both use this."""

import numpy as np
import torch
from torch import Tensor, nn

from qa_dist.data.encoding.corpus import UNANSWERABLE, Indices
from qa_dist.data.examples.outcomes import WINDOW_PREDICTION, normalize_scores
from qa_dist.model.core.interface import Featurizer, Model
from qa_dist.model.core.transfer import Tensors, upload_arrays
from qa_dist.model.ops.precision import use_precision


class Predictor:
    """The host waits for the device only in `read_outcomes`."""

    def __init__(
        self,
        model: Model,
        network: nn.Module,
        featurizer: Featurizer,
        precision: str,
        span_count: int = 1,
    ) -> None:
        self.model = model
        self.network = network
        self.featurizer = featurizer
        self.precision = precision
        self.span_count = span_count

    def plan_batches(self, questions: Indices) -> list[Indices]:
        """Return batches of these questions' windows."""
        return self.featurizer.plan_inference(self.featurizer.windows.select_windows(questions))

    def upload_batch(self, examples: Indices) -> Tensors:
        indices = self.featurizer.compute_indices(examples, for_inference=True)
        return upload_arrays(indices, self.featurizer.device)

    @torch.no_grad()
    def predict_batch(self, indices: Tensors) -> Tensor:
        """Return (6, B · span_count): the fields of Spans, then the loss."""
        batch = self.featurizer.build_batch(indices)
        with use_precision(self.network, self.featurizer.device, self.precision):
            outputs = self.network(batch)
        spans = self.model.find_spans(outputs, batch, self.span_count)
        losses = self.model.compute_losses(outputs, batch).repeat_interleave(self.span_count)
        return torch.stack([field.float() for field in (*spans, losses)])

    def read_outcomes(self, plan: list[Indices], predictions: list[Tensor]) -> np.ndarray:
        """Return an array of WINDOW_PREDICTION, from the outputs for each batch of `plan`."""
        if not plan:
            return np.zeros(0, WINDOW_PREDICTION)
        examples = np.concatenate(plan).repeat(self.span_count)
        windows = self.featurizer.windows
        first, last, *scores, losses = torch.cat(predictions, dim=1).cpu().numpy()
        spans = windows.get_character_spans(examples, first.astype(int), last.astype(int))
        outcomes = np.zeros(len(examples), WINDOW_PREDICTION)
        outcomes["example"] = questions = windows.question_of[examples]
        outcomes["start"], outcomes["end"] = spans.T
        outcomes["span_score"], outcomes["no_answer_score"], outcomes["log_normalizer"] = scores
        if self.model.normalizes_windows:
            normalize_scores(outcomes)
        has_target = windows.get_answers(examples)[:, 0] >= 0
        if self.model.can_abstain:
            has_target |= windows.corpus.answers[questions, 0] == UNANSWERABLE
        outcomes["nll"] = np.where(has_target, losses, np.nan)
        return outcomes

    def predict_batches(self, plan: list[Indices]) -> np.ndarray:
        predictions = [self.predict_batch(self.upload_batch(examples)) for examples in plan]
        return self.read_outcomes(plan, predictions)
