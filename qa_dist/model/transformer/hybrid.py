"""The BiDAF family's attention, modeling layers and head, on a pretrained encoder's states."""

import transformers
from torch import Tensor

from qa_dist.config.schema import ModelConfig
from qa_dist.model.layers import Text
from qa_dist.model.network import InteractionLayers
from qa_dist.model.ops.int16 import Linear
from qa_dist.model.transformer.batches import SubwordBatch
from qa_dist.model.transformer.network import TransformerNetwork


class HybridNetwork(TransformerNetwork, InteractionLayers):
    """The encoder reads question and passage together. Both texts begin with its first token."""

    def __init__(self, config: ModelConfig, model: transformers.PreTrainedModel) -> None:
        super().__init__(config, model)
        self.projection = Linear(model.config.hidden_size, 2 * config.hidden_size)
        self.build_interaction_layers(config)

    def forward(self, batch: SubwordBatch) -> Tensor:
        states = self.projection(self.compute_states(batch))
        passage = Text.of(batch.select_window(states), batch.passage_lengths + 1)
        question = Text.of(states, batch.passage_starts)
        return self.compute_logits(passage, question)[0]
