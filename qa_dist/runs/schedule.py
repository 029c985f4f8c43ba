"""The batch, learning rate, EMA decay and evaluation schedule, as pure functions of the step."""

import math

from qa_dist.config.schema import Config
from qa_dist.data.batch_plans import plan_epoch
from qa_dist.data.corpus import Indices
from qa_dist.data.encoded_file import PreparedData
from qa_dist.data.training_set import open_training_set


class Schedule:
    """`step` counts the updates already made."""

    def __init__(self, config: Config, data: PreparedData) -> None:
        self.config = config.train
        self.training_set = open_training_set(config.data, data)
        self.examples = self.training_set.examples
        self.steps_per_epoch = math.ceil(len(self.examples) / config.train.batch_size)
        step_count = config.train.epochs * self.steps_per_epoch
        self._decay_steps = min(step_count, config.train.max_steps or step_count)
        self.total_steps = math.ceil(self._decay_steps * (config.train.stop_at or 1))
        windows = self.training_set.windows
        self._lengths = windows.lengths[self.examples]
        if config.model.pretrained:  # which reads the question and the passage as one sequence
            self._lengths += windows.get_question_bounds(self.examples).lengths
        self.mean_passage_length = float(self._lengths.mean())
        self._epoch = -1
        self._plan: list[Indices] = []

    def get_batch(self, step: int) -> Indices:
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch = epoch
            self._plan = plan_epoch(self._lengths, self.config.batch_size, self.config.seed, epoch)
        return self.examples[self._plan[batch_index]]

    def get_learning_rate(self, step: int) -> float:
        warmup_steps = self.config.warmup_steps
        if step < warmup_steps:
            return self.config.lr * (step + 1) / warmup_steps
        progress = (step - warmup_steps) / max(self._decay_steps - warmup_steps, 1)
        decay = {
            "constant": 1,
            "linear": 1 - progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
        }
        return self.config.lr * decay[self.config.schedule]

    def get_ema_decay(self, step: int) -> float:
        return min(self.config.ema, (1 + step) / (10 + step))

    def is_evaluation_step(self, step: int) -> bool:
        interval = self.config.eval_every
        if not interval:
            return step > 0 and step % self.steps_per_epoch == 0
        example_count = step * self.config.batch_size
        return (
            step > 0
            and example_count // interval > (example_count - self.config.batch_size) // interval
        )
