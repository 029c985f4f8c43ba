"""Test a model on a few generated questions, for the faults that training would hide."""

import json
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from qa_dist.config.plugins import find_plugin_sources, list_plugins
from qa_dist.config.schema import Config
from qa_dist.config.settings import build_config
from qa_dist.config.site import Site
from qa_dist.data.encoding.corpus import Indices
from qa_dist.data.formats.synthetic import generate_questions
from qa_dist.data.prepare import prepare_data
from qa_dist.model.core.interface import compute_training_losses
from qa_dist.model.core.saved import copy_plugin_sources
from qa_dist.model.core.transfer import Arrays, upload_arrays
from qa_dist.model.core.weights import write_weights
from qa_dist.model.ops.precision import resolve_precision, use_precision
from qa_dist.model.serving.factory import create_model, load_model
from qa_dist.runs.model_directory import WEIGHTS

_TOLERANCE = 1e-3  # on log-probabilities in float32
_OVERFIT_STEPS = 300
_FROZEN_RATE_FACTOR = 10  # fewer weights must move further
_OVERFIT_SHARE = 0.1  # of the first loss
_LENGTH_NAMES = {  # of each padded array of a featurizer
    "passages": "passage_lengths",
    "questions": "question_lengths",
    "tokens": "lengths",
    "type_ids": "lengths",
}
_SHORT_EXAMPLES = np.array([0, 4, 8, 12])  # one question each of four passages
_LONG_EXAMPLES = np.arange(16, 32)
_LONG_PASSAGE_FILLER = " It rains." * 35  # which gives about the mean length of SQuAD's


class Finding(NamedTuple):
    check: str
    has_passed: bool
    detail: str


class _CheckError(Exception):
    """The model has the fault that a check looks for."""


class _RecordingOptions(dict[str, Any]):
    read_keys: set[str]

    def __getitem__(self, key: str) -> Any:
        self.read_keys.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def check_model(config: Config) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory() as directory:
        checker = _ModelChecker(config, Path(directory))
        checks: dict[str, Callable[[], str]] = {
            "shapes": checker.check_shapes,
            "options": checker.check_options,
            "unused parameters": checker.check_gradients,
            "fp16": partial(checker.check_precision, "fp16"),
            "bf16": partial(checker.check_precision, "bf16"),
            "overfitting one batch": checker.check_overfitting,
            # After training, since a new network's outputs are too flat to show a leak.
            "padding": checker.check_padding,
            "batch order": checker.check_batch_order,
            "save and load": checker.check_saving,
            "speed": checker.measure_speed,
        }
        for name, check in checks.items():
            try:
                yield Finding(name, True, check())
            except Exception as error:  # the user's code may raise anything
                yield Finding(name, False, _describe_error(error, config))
                if name == "shapes":  # the other checks need a forward pass
                    return


class _ModelChecker:
    """`check_shapes` builds the network, and `check_overfitting` trains it."""

    def __init__(self, config: Config, directory: Path) -> None:
        questions = generate_questions(8, seed=0)
        paragraphs = questions["data"][0]["paragraphs"]
        for paragraph in paragraphs[4:]:
            paragraph["context"] += _LONG_PASSAGE_FILLER
        paragraphs[-1]["qas"][-1]["answers"] = []  # so that the model has its no-answer parts
        (file := directory / "questions.json").write_text(json.dumps(questions))
        settings = {key: value for key, value in config.to_settings().items() if key[:5] != "data."}
        settings |= {"data.train": str(file), "data.dev": str(file), "data.vectors": None}
        self.config = build_config(settings)
        self.directory = directory
        self.options = _RecordingOptions(self.config.model.options)
        self.options.read_keys = set()
        model_config = self.config.model.model_copy(update={"options": self.options})
        self.data = prepare_data(self.config, Site(), lambda _: None)
        self.model = create_model(self.config.model_copy(update={"model": model_config}), self.data)
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.featurizer = self.model.build_featurizer(self.data["train"].open_corpus(), self.device)

    def check_shapes(self) -> str:
        torch.manual_seed(0)
        torch.backends.cudnn.allow_tf32 = False  # its rounding would exceed the tolerance
        self.network = self.model.build_network().to(self.device)
        hooks = [
            part.register_forward_hook(
                partial(_check_part_width, name, self._get_width(name, part))
            )
            for name, part in self.network.named_children()
            if name in list_plugins(self.config.model)
        ]
        batch = self._build_batch(_SHORT_EXAMPLES)
        outputs = self.network.eval()(batch)
        for hook in hooks:
            hook.remove()
        if outputs.shape[:2] != (len(_SHORT_EXAMPLES), 2):
            raise _CheckError(f"the scores have shape {tuple(outputs.mT.shape)}, not (B, N, 2)")
        if not self.model.compute_losses(outputs, batch).isfinite().all():
            raise _CheckError("the loss is not finite")
        return f"{sum(parameter.numel() for parameter in self.network.parameters()):,} parameters"

    def check_options(self) -> str:
        # An option that is read in bulk, as by `**options`, leaves no record.
        sources = find_plugin_sources([self.config.model])
        files = [
            file
            for source in sources
            for file in ([source] if source.is_file() else source.rglob("*.py"))
        ]
        code = "".join(file.read_text(errors="replace") for file in files)
        for key in self.options.keys() - self.options.read_keys:
            if key not in code:
                raise _CheckError(f"no plug-in reads model.options.{key}")
        return f"{len(self.options)} given"

    def check_padding(self) -> str:
        """Compare with no padding, since a convolution reads only the first padded positions."""
        padded = self.featurizer.compute_indices(_SHORT_EXAMPLES[:1], pad_to_bucket=True)
        exact = {
            name: array[:, : padded[_LENGTH_NAMES[name]][0]] if name in _LENGTH_NAMES else array
            for name, array in padded.items()
        }
        with torch.no_grad():
            expected, actual = (
                self.network.eval()(self._upload(indices)) for indices in (exact, padded)
            )
        return _compare_outputs(expected, actual, "with padding; use the masks or the lengths")

    def check_batch_order(self) -> str:
        """Compare batches of one shape, so that padding is not the cause of a difference."""
        expected = self._predict(_SHORT_EXAMPLES)
        reordered = self._predict(np.roll(_SHORT_EXAMPLES, 1)).roll(-1, 0)
        _compare_outputs(expected, reordered, "when the batch is reordered")
        other_questions = self._predict(_SHORT_EXAMPLES + (_SHORT_EXAMPLES > 0))
        return _compare_outputs(
            expected[:1], other_questions[:1], "with the batch's other examples"
        )

    def check_gradients(self) -> str:
        self._compute_gradients(_SHORT_EXAMPLES, "fp32")
        parameters = dict(self.network.named_parameters())
        unused = [
            name
            for name, parameter in parameters.items()
            if parameter.requires_grad and parameter.grad is None
        ]
        if self.config.model.pretrained:  # a method may leave out the encoder's own head
            unused = [name for name in unused if not name.startswith("model.")]
        if unused:
            raise _CheckError(f"no gradient reaches {', '.join(unused[:5])}")
        return "none"

    def check_precision(self, precision: str) -> str:
        if (
            precision == "bf16"
            and self.device.type == "cuda"
            and not torch.cuda.is_bf16_supported()
        ):
            return "not tested, since this GPU has none"
        expected = self._compute_gradients(_SHORT_EXAMPLES[:2], "fp32", is_training=False)
        loss = self._compute_gradients(_SHORT_EXAMPLES[:2], precision, is_training=False)
        if not abs(loss - expected) < 0.1 * expected:
            raise _CheckError(f"the loss is {loss:.3g}, but {expected:.3g} in fp32")
        for name, parameter in self.network.named_parameters():
            if parameter.grad is not None and not parameter.grad.isfinite().all():
                raise _CheckError(f"the gradient of {name} is not finite")
        return f"the loss differs from fp32's by {abs(loss - expected):.1g}"

    def check_overfitting(self) -> str:
        rate = self.config.model.family.overfitting_rate
        rate *= _FROZEN_RATE_FACTOR if self.config.model.freezes_weights else 1
        optimizer = torch.optim.Adam(self.network.parameters(), rate, fused=True)
        losses = []
        for _ in range(_OVERFIT_STEPS):
            losses.append(self._compute_gradients(_SHORT_EXAMPLES, "fp32"))
            nn.utils.clip_grad_norm_(self.network.parameters(), 5)
            optimizer.step()
            summary = (
                f"the loss went from {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps"
            )
            if losses[-1] < _OVERFIT_SHARE * losses[0]:
                return summary
        raise _CheckError(summary)

    def check_saving(self) -> str:
        write_weights(self.directory / "model" / WEIGHTS, self.network.state_dict())
        self.model.save(self.directory / "model", "fp32")
        copy_plugin_sources(self.directory / "model", self.config.model)
        expected = self._predict(_SHORT_EXAMPLES)
        self.network = load_model(self.directory)[1].to(self.device)
        advice = "after loading; register every tensor as a parameter or a buffer"
        return _compare_outputs(expected, self._predict(_SHORT_EXAMPLES), advice)

    def measure_speed(self) -> str:
        train = self.config.train
        durations = []
        precision = resolve_precision(train.precision, self.device, train.kernels)
        for _ in range(3):
            start = time.perf_counter()
            self._compute_gradients(_LONG_EXAMPLES, precision)
            durations.append(time.perf_counter() - start)
        rate = len(_LONG_EXAMPLES) / min(durations)
        length = self.featurizer.windows.lengths.max()
        return (
            f"{rate:,.0f} examples/s forward and backward, in batches of {len(_LONG_EXAMPLES)} "
            f"with {length} tokens, on {self.device.type} in {precision}"
        )

    def _get_width(self, name: str, part: nn.Module) -> int:
        required = {"head": 2, "encoder": 2 * self.config.model.hidden_size}
        return required.get(name) or part.width  # type: ignore[return-value]

    def _build_batch(self, examples: Indices) -> Any:
        return self._upload(self.featurizer.compute_indices(examples))

    def _upload(self, indices: Arrays) -> Any:
        return self.featurizer.build_batch(upload_arrays(indices, self.device))

    @torch.no_grad()
    def _predict(self, examples: Indices) -> Tensor:
        return self.network.eval()(self._build_batch(examples))

    def _compute_gradients(
        self, examples: Indices, precision: str, is_training: bool = True
    ) -> float:
        """Run the forward and backward passes, and return the loss."""
        batch = self._build_batch(examples)
        # cuDNN's recurrence has no backward pass in evaluation mode.
        self.network.train(is_training or self.device.type == "cuda").zero_grad()
        with use_precision(self.network, self.device, precision):
            outputs = self.network(batch)
            loss = compute_training_losses(self.model, self.network, outputs, batch).mean()
        loss.backward()
        return loss.item()


def _check_part_width(name: str, width: int, _: nn.Module, inputs: Any, outputs: Any) -> None:
    for output in outputs if isinstance(outputs, tuple) else [outputs]:
        source = getattr(inputs[0], "states", inputs[0])  # the passage, or an earlier part's output
        sizes = source.shape[:2] if isinstance(source, Tensor) else output.shape[:2]
        if output.shape != (expected := (*sizes, width)):
            raise _CheckError(f"model.{name} gives shape {tuple(output.shape)}, not {expected}")


def _compare_outputs(expected: Tensor, actual: Tensor, condition: str) -> str:
    expected = expected.log_softmax(dim=-1)
    actual = actual.log_softmax(dim=-1)
    width = min(expected.shape[-1], actual.shape[-1])
    expected = expected[..., :width]
    actual = actual[..., :width]
    difference = (actual - expected)[expected.isfinite()].abs().max().item()
    if not difference < _TOLERANCE:
        raise _CheckError(f"an output changes by {difference:.2g} {condition}")
    return f"outputs differ by at most {difference:.1g}"


def _describe_error(error: Exception, config: Config) -> str:
    if isinstance(error, _CheckError):
        return str(error)
    sources = find_plugin_sources([config.model])
    locations = [
        f" (at {frame.filename}:{frame.lineno})"
        for frame in traceback.extract_tb(error.__traceback__)
        if any(map(Path(frame.filename).is_relative_to, sources))
    ]
    return f"{type(error).__name__}: {' '.join(str(error).split())}{''.join(locations[-1:])}"
