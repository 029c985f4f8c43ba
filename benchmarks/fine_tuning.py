"""Fine-tuning throughput against the Trainer of `transformers`, as its QA example sets it up.

documented  padding to 384 tokens, random batches, fp32
best        dynamic padding, grouping by length, autocast where the device has it, fused AdamW

All three batch the same windows by their own method, in the example's batches of 12. Each then
trains on its batches at evenly spaced quantiles of length.
"""

import copy
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import transformers.trainer_pt_utils
from torch import Tensor, nn

from benchmarks.common import (
    DEVICE,
    BenchmarkIteration,
    make_run,
    measure_throughput,
    start_trainer,
)
from benchmarks.tables import print_header, print_row
from qa_dist.config.schema import DEFAULT_DROPOUT, ModelConfig
from qa_dist.model.core.span_model import compute_span_losses
from qa_dist.model.network import set_kernels
from qa_dist.model.ops.precision import resolve_precision
from qa_dist.model.serving.factory import create_model
from qa_dist.model.transformer.batches import SubwordBatch
from qa_dist.model.transformer.hybrid import HybridNetwork
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.schedule import Schedule

BATCH_SIZE = 12
MAX_LENGTH = 384
MAX_FEATURE_COUNT = 10_000  # from which the Trainer's batches are selected
STEP_COUNT, ITERATION_COUNT = (100, 3) if DEVICE.type == "cuda" else (10, 2)
SETTINGS = (
    *("data.train=squad-1.1-train", "data.dev=squad-1.1-dev", "data.max_passage_tokens=320"),
    *(f"train.batch_size={BATCH_SIZE}", "data.max_questions=6000"),
)
METHODS = {
    "LoRA, rank 8": ["model.lora_rank=8"],
    "hybrid": ["model.hybrid=true", "model.modeling_layers=1"],
}


def benchmark_fine_tuning(*overrides: str) -> None:
    with tempfile.TemporaryDirectory() as directory:
        run = make_run(Path(directory), "transformer", *SETTINGS, *overrides)
        implementations = {
            "documented": (build_example_iteration, run, False),
            "best": (build_example_iteration, run, True),
            "qa_dist": (build_qa_dist_iteration, run),
        }
        rates = measure_throughput(implementations, range(ITERATION_COUNT))
    print_header("examples/s", *rates, "× documented", "× best")
    speedups = (f"{rates['qa_dist'] / rates[name]:.2f}" for name in ("documented", "best"))
    print_row("`transformer`", *(f"{rate:.1f}" for rate in rates.values()), *speedups)


def benchmark_methods() -> None:
    print_header("examples/s", "best", "qa_dist", "× best")
    for name, overrides in METHODS.items():
        with tempfile.TemporaryDirectory() as directory:
            run = make_run(Path(directory), "transformer", *SETTINGS, *overrides)
            implementations = {
                "best": (build_example_iteration, run, True),
                "qa_dist": (build_qa_dist_iteration, run),
            }
            best, ours = measure_throughput(implementations, range(ITERATION_COUNT)).values()
        print_row(name, f"{best:.1f}", f"{ours:.1f}", f"{ours / best:.2f}")


class StockHybrid(nn.Module):
    """The hybrid's layers with PyTorch's own kernels, on an unchanged encoder."""

    def __init__(self, config: ModelConfig, encoder: transformers.PreTrainedModel) -> None:
        super().__init__()
        config = config.model_copy(update={"dropout": DEFAULT_DROPOUT})
        self.network = set_kernels(HybridNetwork(config, copy.deepcopy(encoder)), "stock")
        self.network.model = encoder

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor,
        start_positions: Tensor,
        end_positions: Tensor,
    ) -> dict[str, Tensor]:
        lengths = attention_mask.sum(dim=1)
        starts = token_type_ids.argmax(dim=1)
        targets = torch.stack([start_positions, end_positions], dim=1) - starts[:, None] + 1
        fields = input_ids, lengths, starts, lengths - starts - 1, targets.clamp(min=0)
        batch = SubwordBatch(*fields, torch.zeros_like(input_ids), token_type_ids)
        return {"loss": compute_span_losses(self.network(batch), batch.targets).mean()}


def build_stock_model(config: ModelConfig, directory: Path) -> nn.Module:
    model_class = transformers.AutoModelForQuestionAnswering
    model = model_class.from_pretrained(directory, dtype=torch.float32)
    if rank := config.lora_rank:
        import peft

        options = {
            "task_type": "QUESTION_ANS",
            "target_modules": ["query", "key", "value", "dense"],
        }
        return peft.get_peft_model(model, peft.LoraConfig(r=rank, lora_alpha=2 * rank, **options))
    return StockHybrid(config, model) if config.hybrid else model


def build_qa_dist_iteration(run: RunDirectory) -> BenchmarkIteration:
    step = start_trainer(run).step
    batches = map(step.schedule.get_batch, range(step.schedule.steps_per_epoch))
    steps = select_quantiles(
        [step.featurizer.compute_indices(batch)["lengths"].max() for batch in batches]
    )
    for index in steps if DEVICE.type == "cuda" else steps[:1]:
        step.run(index)
    return lambda _: sum(map(step.run, steps))


def build_example_iteration(run: RunDirectory, is_best: bool) -> BenchmarkIteration:
    directory = run.read_spec().data["pretrained"].directory
    precision = resolve_precision("auto", DEVICE, "stock")
    batch_size = run.read_config().train.batch_size
    features = list_features(run)
    if is_best:  # the order of the Trainer's own sampler, on the whole set
        lengths = np.array([len(feature["input_ids"]) for feature in features])
        order = transformers.trainer_pt_utils.get_length_grouped_indices(
            lengths.tolist(), batch_size
        )
        batches = np.reshape(order[: len(order) // batch_size * batch_size], (-1, batch_size))
        selected = batches[select_quantiles(lengths[batches].max(axis=1))]
        features = [features[index] for index in selected.flat]
    else:  # every step costs the same, so fewer are enough
        features = features[: STEP_COUNT // 3 * batch_size]
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    arguments = transformers.TrainingArguments(
        output_dir=str(run / "example"),
        per_device_train_batch_size=batch_size,
        num_train_epochs=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=DEVICE.type == "cpu",
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        fp16=is_best and precision == "fp16",
        bf16=is_best and precision == "bf16",
    )
    padding = {"padding": "max_length", "max_length": MAX_LENGTH}
    if is_best:
        padding = {"pad_to_multiple_of": 8 if precision != "fp32" else None}
    trainer = transformers.Trainer(
        build_stock_model(run.read_config().model, directory),
        arguments,
        transformers.DataCollatorWithPadding(tokenizer, **padding),
        features[:batch_size],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.train_dataset = features

    def run_iteration(_: int) -> float:
        trainer.train()
        return len(trainer.train_dataset)

    return run_iteration


def select_quantiles(lengths: Sequence[int]) -> list[int]:
    positions = ((np.arange(STEP_COUNT) + 0.5) / STEP_COUNT * len(lengths)).astype(int)
    return np.argsort(lengths)[positions].tolist()


def list_features(run: RunDirectory) -> list[dict]:
    spec = run.read_spec()
    features = []
    featurizer = create_model(spec.config, spec.data).build_featurizer(
        spec.data["train"].open_corpus(), DEVICE
    )
    examples = Schedule(spec.config, spec.data).examples
    for example in np.random.default_rng(0).permutation(examples)[:MAX_FEATURE_COUNT]:
        indices = {
            name: each[0] for name, each in featurizer.compute_indices(np.array([example])).items()
        }
        length = min(indices["lengths"], MAX_LENGTH)
        start, end = np.where(
            indices["targets"] > 0, indices["targets"] + indices["passage_starts"] - 1, 0
        )
        features.append(
            {
                "input_ids": indices["tokens"][:length].tolist(),
                "token_type_ids": indices["type_ids"][:length].tolist(),
                "start_positions": int(start),
                "end_positions": int(end),
            }
        )
    return features
