"""The networks over word tokens. The built-in one is assembled from five parts."""

from torch import Tensor, nn

from qa_dist.config.plugins import load_part
from qa_dist.config.schema import ModelConfig
from qa_dist.data.examples.vocabulary import Vocabulary
from qa_dist.model.batches import Batch
from qa_dist.model.embedding import CharCNN
from qa_dist.model.layers import Text, build_dropout, mask_logits
from qa_dist.model.ops.dropout import Dropout
from qa_dist.model.ops.recurrence import BiRNN
from qa_dist.model.verifier import Verifier


class Network(nn.Module):
    """A subclass computes the scores, and this class masks their padding."""

    def __init__(self, config: ModelConfig, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.config = config
        self.vocabulary = vocabulary

    def compute_scores(self, batch: Batch) -> Tensor:
        """Return (B, N, 2): each passage position's scores as the answer's start and as its end."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        """Return the logits (B, 2, N) of the answer's start and end, in float32."""
        passage = Text.of(self.compute_scores(batch), batch.passage_lengths)
        return mask_logits(passage.states.mT, passage.mask[:, None, :])


class InteractionLayers(nn.Module):
    """The parts that follow an encoder: the attention, the modeling layers and the head."""

    def build_interaction_layers(self, config: ModelConfig) -> None:
        self.attention = load_part("attention", config)(config)
        self.modeling = load_part("modeling", config)(config, self.attention.width)
        self.head = load_part("head", config)(config, self.attention.width, self.modeling.width)

    def compute_logits(self, passage: Text, question: Text) -> tuple[Tensor, Tensor]:
        """Return the logits (B, 2, N), and the output of the modeling layers."""
        attended = self.attention(passage, question)
        modeled = self.modeling(attended, passage, question)
        scores = self.head(attended, modeled, passage.lengths)
        return mask_logits(scores.mT, passage.mask[:, None, :]), modeled


class BiDAFNetwork(Network, InteractionLayers):
    def __init__(self, config: ModelConfig, vocabulary: Vocabulary) -> None:
        super().__init__(config, vocabulary)
        self.embedding = load_part("embedding", config)(config, vocabulary)
        # Later RNNs need no input dropout: layer outputs and `a` have had dropout applied.
        self.drop_inputs = build_dropout("inputs", config)
        self.encoder = load_part("encoder", config)(config, self.embedding.width)
        self.build_interaction_layers(config)
        has_verifier = config.verifier and vocabulary.can_abstain
        self.verifier = Verifier(config, self.modeling.width) if has_verifier else None

    def forward(self, batch: Batch) -> Tensor:
        passages, questions = map(self.drop_inputs, self.embedding(batch))
        c = self.encoder(passages, batch.passage_lengths)
        lengths = batch.passage_lengths
        if batch.passage_of is not None:
            c = c.index_select(0, batch.passage_of)
            lengths = lengths[batch.passage_of]
        passage = Text.of(c, lengths)
        question = Text.of(self.encoder(questions, batch.question_lengths), batch.question_lengths)
        scores, modeled = self.compute_logits(passage, question)
        if self.verifier:
            scores = self.verifier(scores, modeled, passage, question)
        return scores


def build_network(config: ModelConfig, vocabulary: Vocabulary, kernels: str = "auto") -> nn.Module:
    return set_kernels(load_part("network", config)(config, vocabulary), kernels)


def set_kernels(network: nn.Module, kernels: str) -> nn.Module:
    for module in network.modules():
        if isinstance(module, BiRNN | CharCNN | Dropout):
            module.kernels = kernels
    return network
