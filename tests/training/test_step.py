"""The training step, uncaptured, against the same recipe in stock PyTorch."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qa_dist.model.core.span_model import compute_span_losses
from qa_dist.model.ops.precision import use_precision
from qa_dist.model.word_model import WordModel
from qa_dist.training.steps import optimizers
from qa_dist.training.steps.data_parallel import DataParallelStep
from tests.helpers import build_spec

CPU = torch.device("cpu")
OPTIMIZER_SETTINGS = {
    "adadelta": ["train.clip=0.3"],
    "adam": ["train.optimizer=adam", "train.lr=0.003", "train.schedule=linear", "train.clip=0"],
}


def build_step(config_path, *overrides):
    spec = build_spec(config_path, *overrides)
    return DataParallelStep(spec, CPU, spec.config.train.precision)


class ReferenceTrainer:
    def __init__(self, step):
        self.step, self.network = step, copy.deepcopy(step.network)
        self.averaged = [parameter.detach().clone() for parameter in self.network.parameters()]
        optimizer_class = {"adam": torch.optim.Adam, "adadelta": torch.optim.Adadelta}[
            step.config.optimizer
        ]
        self.optimizer = optimizer_class(self.network.parameters())
        self.scaler = torch.amp.GradScaler(
            "cpu",
            optimizers.INITIAL_LOSS_SCALE,
            growth_interval=optimizers.LOSS_SCALE_GROWTH_INTERVAL,
            enabled=step.precision == "fp16",
        )

    def run(self, index):
        schedule = self.step.schedule
        batch = self.step.featurizer(schedule.get_batch(index))
        with use_precision(self.network, CPU, self.step.precision):
            loss = compute_span_losses(self.network(batch), batch.targets).mean()
        self.optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), schedule.config.clip or 1e30)
        self.optimizer.param_groups[0]["lr"] = schedule.get_learning_rate(index)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for averaged, parameter in zip(self.averaged, self.network.parameters(), strict=True):
            averaged.lerp_(parameter.detach(), 1 - schedule.get_ema_decay(index))
        return loss.item()


def assert_same_weights(step, reference, tolerance):
    actual = [*step.network.parameters(), *step.averaged.parameters()]
    expected = [*reference.network.parameters(), *reference.averaged]
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("optimizer", OPTIMIZER_SETTINGS)
@pytest.mark.parametrize("accumulation", [1, 3])
def test_the_step_equals_stock_pytorch(tiny_config_path, optimizer, accumulation):
    settings = *OPTIMIZER_SETTINGS[optimizer], f"train.accumulation={accumulation}"
    step = build_step(tiny_config_path, "model.dropout=0", *settings)
    reference, indices = ReferenceTrainer(step), range(16)
    expected_loss = sum(map(reference.run, indices))
    assert sum(map(step.run, indices)) == 2 * 92
    assert step.read_loss_sum() == pytest.approx(expected_loss, rel=1e-5)
    assert_same_weights(step, reference, 1e-4)


@pytest.mark.parametrize("optimizer", OPTIMIZER_SETTINGS)
def test_an_overflow_skips_the_update_and_halves_the_scale(
    tiny_config_path, optimizer, monkeypatch
):
    monkeypatch.setattr(optimizers, "LOSS_SCALE_GROWTH_INTERVAL", 1)  # so that overflows recur
    step = build_step(
        tiny_config_path, "model.dropout=0", "train.precision=fp16", *OPTIMIZER_SETTINGS[optimizer]
    )
    reference, overflow_count = ReferenceTrainer(step), 0
    for index in range(14):
        state = step.weights, step.optimizer.step_count, *step.optimizer.moments.values()
        before, scale = copy.deepcopy(state), step.loss_scale.value.item()
        step.run(index)
        reference.run(index)
        assert step.loss_scale.value.item() == reference.scaler.get_scale()
        has_overflowed = step.loss_scale.value.item() < scale
        assert all(map(torch.equal, state, before)) == has_overflowed
        overflow_count += has_overflowed
    assert overflow_count > 1
    assert_same_weights(step, reference, 1e-2)


@pytest.mark.parametrize("optimizer", OPTIMIZER_SETTINGS)
def test_a_checkpoint_of_torch_optim_resumes_with_frozen_and_unused_parameters(
    tiny_config_path, tmp_path, optimizer, monkeypatch
):
    build_network = WordModel.build_network

    def build_edited_network(model):
        network = build_network(model)
        network.embedding.projection.requires_grad_(False)
        network.attention.unused = torch.nn.Parameter(torch.ones(3))
        return network

    monkeypatch.setattr(WordModel, "build_network", build_edited_network)
    settings = "model.dropout=0", "train.ema=0", *OPTIMIZER_SETTINGS[optimizer]
    step = build_step(tiny_config_path, *settings)
    reference = ReferenceTrainer(step)
    for index in range(3):
        reference.run(index)
    state = {
        "optimizer": reference.optimizer.state_dict(),
        "weights": reference.network.state_dict(),
    }
    torch.save(state | {"scaler": {}}, tmp_path / "optimizer.pt")
    step.load(tmp_path)
    step.run(3)
    reference.run(3)
    actual, expected = step.network.state_dict(), reference.network.state_dict()
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


class HostReadDetector(TorchDispatchMode):
    """Records operations whose output value or shape forces a host-device synchronization."""

    def __init__(self):
        super().__init__()
        self.operation_count, self.reads = 0, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operation_count += 1
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operation.tags}:
            is_integer_index = operation is torch.ops.aten.index.Tensor and all(
                index is None or index.dtype == torch.int64 for index in args[1]
            )
            if not is_integer_index:
                self.reads.append(operation)
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("optimizer", OPTIMIZER_SETTINGS)
def test_the_step_reads_nothing_on_the_host(tiny_config_path, optimizer):
    features = "verifier", "match_flag", "word_shape", "self_attention", "reattention"
    settings = "model.attention=dual", "model.modeling_layers=2", "model.tuned_words=3"
    settings += "train.precision=fp16", "train.kernels=stock", *OPTIMIZER_SETTINGS[optimizer]
    step = build_step(tiny_config_path, *settings, *(f"model.{name}=true" for name in features))
    with HostReadDetector() as detector:
        step.run(0)
        assert detector.operation_count > 500
        assert not detector.reads
        step.read_loss_sum()
    assert len(detector.reads) == 1


@pytest.mark.slow
def test_an_epoch_of_squad_has_few_padded_shapes(real_site):
    step, shapes = DataParallelStep(build_spec("bidaf", site=real_site), CPU, "fp32"), set()
    for index in range(step.schedule.steps_per_epoch):
        indices = step.featurizer.compute_indices(
            step.schedule.get_batch(index), pad_to_bucket=True
        )
        shapes.add(tuple(array.shape for array in indices.values()))
    assert len(shapes) < 40
