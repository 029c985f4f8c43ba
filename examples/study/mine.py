"""A plug-in for `model.network`: a convolution over the encoder's states refines its scores."""

from torch import nn

from qa_dist.model.transformer import TransformerNetwork


class Refined(TransformerNetwork):
    def __init__(self, config, model):
        super().__init__(config, model)
        kernel = config.options.get("kernel", 5)
        self.convolution = nn.Conv1d(model.config.hidden_size, 2, kernel, padding="same")
        for parameter in self.convolution.parameters():
            nn.init.zeros_(parameter)  # so that it starts with the first stage's scores

    def compute_scores(self, batch):
        states = self.compute_states(batch)
        mask = batch.get_encoder_inputs()["attention_mask"][:, :, None]
        refinement = self.convolution((states * mask).mT).mT  # padding must not reach real tokens
        return self.model.qa_outputs(states) + refinement
