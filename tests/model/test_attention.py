"""Each attention against its equations, computed element by element in float64."""

import pytest
import torch

from qa_dist.config.plugins import load_part
from qa_dist.config.schema import BUILTIN_PARTS, ModelConfig
from qa_dist.model.layers import Text


def compute_scores(score, c, q):
    return torch.tensor([[score(c_i, q_j) for q_j in q] for c_i in c], dtype=torch.float64)


def average_by_softmax(scores, vectors):
    weights = scores.exp() / scores.exp().sum()
    return sum(weight * vector for weight, vector in zip(weights, vectors, strict=True))


def concatenate_rows(*parts):
    return torch.stack([torch.cat(row) for row in zip(*parts, strict=True)])


def compute_dot(_, c, q, score=torch.dot):
    return concatenate_rows(c, [average_by_softmax(row, q) for row in compute_scores(score, c, q)])


def compute_quadratic(module, c, q):
    return compute_dot(module, c, q, lambda c_i, q_j: c_i @ module.weight @ q_j)


def compute_semidefinite(module, c, q):
    return compute_dot(module, c, q, lambda c_i, q_j: (c_i @ module.weight) @ (q_j @ module.weight))


def compute_bidaf(module, c, q):
    scores = compute_scores(lambda x, y: module.weight.flatten() @ torch.cat([x, y, x * y]), c, q)
    a = torch.stack([average_by_softmax(row, q) for row in scores])
    if module.question_to_context == "max":
        b = average_by_softmax(scores.max(dim=1).values, c)
    else:
        b = (scores.softmax(1) @ scores.softmax(0).T) @ c
    return concatenate_rows(c, a, c * a, c * b)


def compute_coattention(module, c, q):
    c = [*c, module.sentinels[0]]
    q = [torch.tanh(module.projection.weight @ q_j + module.projection.bias) for q_j in q]
    q.append(module.sentinels[1])
    affinity = compute_scores(torch.dot, c, q)
    summaries = [average_by_softmax(column, c) for column in affinity.T]
    x = concatenate_rows(
        [average_by_softmax(row, summaries) for row in affinity[:-1]],
        [average_by_softmax(row, q) for row in affinity[:-1]],
    )
    assert len(module.layers) == 2
    for layer in module.layers:
        assert isinstance(layer.rnn.ahead, torch.nn.GRU)
        x = concatenate_rows(layer.rnn.ahead(x)[0], layer.rnn.behind(x.flip(0))[0].flip(0))
    return x


def compute_dual(module, c, q):
    return concatenate_rows(
        compute_bidaf(module.bidaf, c, q), compute_coattention(module.coattention, c, q)
    )


# By attention name: the reference function, and the output width in multiples of hidden_size.
REFERENCES = {
    "dot": (compute_dot, 4),
    "quadratic": (compute_quadratic, 4),
    "semidefinite": (compute_semidefinite, 4),
    "bidaf": (compute_bidaf, 8),
    "coattention": (compute_coattention, 8),
    "dual": (compute_dual, 16),
}


@pytest.mark.parametrize("question_to_context", ["max", "softmax"])
@pytest.mark.parametrize("name", BUILTIN_PARTS["attention"])
@torch.no_grad()
def test_attention_equals_its_equations(name, question_to_context):
    torch.manual_seed(0)
    compute_reference, width_factor = REFERENCES[name]
    module = (
        load_part("attention", ModelConfig(attention=name))(
            ModelConfig(hidden_size=3, question_to_context=question_to_context)
        )
        .double()
        .eval()
    )
    for parameter in module.parameters():  # identity or zero weights would mask errors
        parameter.normal_(std=0.5)
    passage = Text.of(torch.randn(3, 7, 6).double(), torch.tensor([7, 1, 4]))
    question = Text.of(torch.randn(3, 5, 6).double(), torch.tensor([2, 5, 1]))
    actual = module(passage, question)
    assert actual.shape[2] == module.width == 3 * width_factor
    for b, (n, m) in enumerate(zip(passage.lengths, question.lengths, strict=True)):
        expected = compute_reference(module, passage.states[b, :n], question.states[b, :m])
        torch.testing.assert_close(actual[b, :n], expected, rtol=1e-10, atol=1e-12)
