"""Fine-tune an encoder with stock PyTorch and Transformers, on the batches of a run.

python -m benchmarks.stock_loop RUN_DIR
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from qa_dist.data.encoding.corpus import Indices
from qa_dist.model.core.interface import Featurizer
from qa_dist.model.core.transfer import upload_arrays
from qa_dist.model.ops.precision import autocast, resolve_precision
from qa_dist.model.serving.factory import create_model
from qa_dist.runs.run_directory import RunDirectory
from qa_dist.runs.schedule import Schedule

CPU = torch.device("cpu")


class StockLoop:
    def __init__(self, run: RunDirectory) -> None:
        spec = run.read_spec()
        model = create_model(spec.config, spec.data)
        self.featurizers = {
            role: model.build_featurizer(spec.data[role].open_corpus(), CPU)
            for role in ("train", "dev")
        }
        self.schedule = Schedule(spec.config, spec.data)
        self.precision = resolve_precision("auto", CPU, kernels="stock")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.network: nn.Module = transformers.AutoModelForQuestionAnswering.from_pretrained(
            spec.data["pretrained"].directory, dtype=torch.float32
        ).train()
        self.optimizer = torch.optim.AdamW(self.network.parameters(), 3e-5, fused=True)

    def take_step(self, examples: Indices) -> None:
        with autocast(CPU, self.precision):
            loss = self.network(**build_inputs(self.featurizers["train"], examples)).loss
        loss.backward()
        nn.utils.clip_grad_norm_(self.network.parameters(), 1)
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(self) -> None:
        featurizer = self.featurizers["dev"]
        for examples in featurizer.plan_inference(np.arange(len(featurizer.windows))):
            with autocast(CPU, self.precision):
                self.network.eval()(**build_inputs(featurizer, examples))


def build_inputs(featurizer: Featurizer, examples: Indices) -> dict[str, Tensor]:
    batch = featurizer.build_batch(upload_arrays(featurizer.compute_indices(examples), CPU))
    positions = (batch.targets + batch.passage_starts[:, None] - 1) * (batch.targets > 0)
    starts, ends = positions.T
    return batch.get_encoder_inputs() | {"start_positions": starts, "end_positions": ends}


if __name__ == "__main__":
    loop = StockLoop(RunDirectory(Path(sys.argv[1])))
    for step_index in range(loop.schedule.total_steps):
        loop.take_step(loop.schedule.get_batch(step_index))
    loop.evaluate()
