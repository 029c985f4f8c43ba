"""The batch, learning rate, EMA decay and evaluation schedule, as pure functions of the step."""

import math
from typing import NamedTuple

import numpy as np

from qa_dist.config.schema import Config, DataConfig, TrainConfig
from qa_dist.data.encoding.corpus import Indices
from qa_dist.data.examples.batch_plans import plan_epoch
from qa_dist.data.examples.training_set import open_training_set
from qa_dist.data.store.encoded_file import PreparedData
from qa_dist.errors import InputError

_AUTO_WARMUP_FRACTION = 0.1


class TrainingSetSize(NamedTuple):
    example_count: int
    question_count: int
    available_question_count: int  # before `data.max_questions`
    has_unanswerable_questions: bool

    def count_epoch_steps(self, config: TrainConfig) -> int:
        """Return the steps of all epochs, before `train.max_steps`."""
        return config.epochs * math.ceil(self.example_count / config.batch_size)


_sizes: dict[object, TrainingSetSize] = {}


def measure_training_set(config: DataConfig, data: PreparedData) -> TrainingSetSize:
    """Return the training set's size. It is cached, because a grid asks for each of its runs."""
    if (key := (config, *(file.content for file in data.values()))) not in _sizes:
        training_set = open_training_set(config, data)
        _sizes[key] = TrainingSetSize(
            len(training_set.examples),
            len(training_set.questions),
            len(training_set.corpus) - sum(training_set.left_out.values()),
            training_set.has_unanswerable_questions,
        )
    return _sizes[key]


def resolve_warmup(config: Config, data: PreparedData) -> Config:
    """Return `config` with a number for `train.warmup_steps`, which the run must get past."""
    train = config.train
    step_count = measure_training_set(config.data, data).count_epoch_steps(train)
    step_count = min(step_count, train.max_steps or step_count)
    if train.warmup_fraction:
        warmup_steps = math.ceil(train.warmup_fraction * step_count)
        train = train.model_copy(update={"warmup_steps": warmup_steps})
    elif train.warmup_steps == "auto":
        limit = config.model.family.max_auto_warmup_steps
        warmup_steps = min(limit, math.ceil(_AUTO_WARMUP_FRACTION * step_count) or limit)
        train = train.model_copy(update={"warmup_steps": warmup_steps})
    elif train.warmup_steps > step_count > 0:
        raise InputError(
            f"train.warmup_steps={train.warmup_steps}: the run has {step_count} steps, so it would "
            f"never reach train.lr={train.lr}; set train.warmup_steps=auto"
        )
    return config.model_copy(update={"train": train})


class Schedule:
    """`step` counts the updates already made."""

    def __init__(self, config: Config, data: PreparedData) -> None:
        self.config = config.train
        self.training_set = open_training_set(config.sampled_data, data)
        self.examples = self.training_set.examples
        self.steps_per_epoch = math.ceil(len(self.examples) / config.train.batch_size)
        step_count = config.train.epochs * self.steps_per_epoch
        self._decay_steps = min(step_count, config.train.max_steps or step_count)
        self.total_steps = math.ceil(self._decay_steps * (config.train.stop_at or 1))
        windows = self.training_set.windows
        self._lengths = windows.lengths[self.examples]
        if config.model.family.joins_question_and_passage:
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

    def get_longest_examples(self, count: int) -> Indices:
        """Return the longest examples that the run reaches, repeated if it has too few."""
        plan = plan_epoch(self._lengths, self.config.batch_size, self.config.seed, epoch=0)
        positions = np.concatenate(plan[: max(self.total_steps, 1)])
        return np.resize(self.examples[positions[np.argsort(-self._lengths[positions])]], count)

    def get_learning_rate(self, step: int) -> float:
        warmup_steps = self.config.warmup_steps
        assert warmup_steps != "auto"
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
