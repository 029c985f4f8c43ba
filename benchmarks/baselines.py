"""The same models in stock PyTorch, with the default allocator.

textbook  random batches, packed RNNs, the character CNN on every token, fp32
tuned     length buckets, unpacked RNNs, the character CNN once per distinct word, autocast in
          the device's native precision, and a fused or foreach optimizer
"""

import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from benchmarks.common import DEVICE
from qa_dist.data.encoding.corpus import Indices
from qa_dist.model.batches import Batch
from qa_dist.model.core.span_model import compute_span_losses
from qa_dist.model.layers import RecurrentLayer
from qa_dist.model.ops.precision import autocast, resolve_precision
from qa_dist.model.ops.recurrence import BiRNN
from qa_dist.model.serving.factory import create_model
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.schedule import Schedule

WORD_FIELDS = ("vectors", "unknown", "shapes", "chars", "tuned", "folded")


class PackedRNN(nn.Module):
    def __init__(self, layer: BiRNN) -> None:
        super().__init__()
        sizes = layer.ahead.input_size, layer.ahead.hidden_size
        self.rnn = type(layer.ahead)(*sizes, batch_first=True, bidirectional=True)
        for parameter, source_parameter in zip(
            self.rnn.parameters(), layer.parameters(), strict=True
        ):
            parameter.data.copy_(source_parameter)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.rnn(packed)[0], True, total_length=x.shape[1])[0]


def expand_words_to_tokens(batch: Batch) -> Batch:
    tokens = torch.cat([batch.passages.flatten(), batch.questions.flatten()])
    positions = torch.arange(len(tokens), device=tokens.device)
    passages, questions = positions.tensor_split([batch.passages.numel()])
    return replace(
        batch,
        passages=passages.view_as(batch.passages),
        questions=questions.view_as(batch.questions),
        **{name: getattr(batch, name)[tokens] for name in WORD_FIELDS},
    )


class Baseline:
    """`style` is textbook or tuned; or qa_dist, for qa_dist's own network with the same weights."""

    def __init__(self, run: RunDirectory, style: str, role: str = "train") -> None:
        spec = run.read_spec()
        config = spec.config
        self.train_config = config.train
        self.is_textbook = style == "textbook"
        kernels = "fused" if style == "qa_dist" else "stock"
        self.model = replace(create_model(config, spec.data), kernels=kernels)
        self.featurizer = self.model.build_featurizer(spec.data[role].open_corpus(), DEVICE)
        self.schedule = Schedule(config, spec.data)

        torch.manual_seed(0)
        self.network = self.model.build_network()
        for layer in self.network.modules():
            if self.is_textbook and isinstance(layer, RecurrentLayer):
                layer.rnn = PackedRNN(layer.rnn)
        self.network.to(DEVICE)
        self.averaged = copy.deepcopy(list(self.network.parameters()))

        self.precision = "fp32" if self.is_textbook else resolve_precision("auto", DEVICE, kernels)
        self.scaler = torch.amp.GradScaler(DEVICE.type, enabled=self.precision == "fp16")
        is_adam = config.train.optimizer == "adam"
        optimizer_options = {}
        if not self.is_textbook:
            optimizer_options["fused" if is_adam else "foreach"] = True
        optimizer_class = torch.optim.Adam if is_adam else torch.optim.Adadelta
        self.optimizer = optimizer_class(
            self.network.parameters(), config.train.lr, **optimizer_options
        )

    def build_batch(self, examples: Indices) -> Batch:
        batch = self.featurizer(examples)
        return expand_words_to_tokens(batch) if self.is_textbook else batch

    def step(self, step: int) -> int:
        examples = self.schedule.get_batch(step)
        if self.is_textbook:
            examples = np.random.default_rng(step).choice(self.schedule.examples, len(examples))
        return self.train_on_examples(examples)

    def train_on_examples(self, examples: Indices) -> int:
        batch = self.build_batch(examples)
        with autocast(DEVICE, self.precision):
            loss = compute_span_losses(self.network(batch), batch.targets).mean()
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.network.parameters(), self.train_config.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        if self.train_config.ema:
            with torch.no_grad():
                parameters = list(self.network.parameters())
                torch._foreach_lerp_(self.averaged, parameters, 1 - self.train_config.ema)
        return len(examples)
