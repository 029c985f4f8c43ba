"""`train.precision=int16` against float64."""

import pytest
import torch
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from qa_dist.errors import InputError
from qa_dist.model.core.span_model import compute_span_losses
from qa_dist.model.kernels.cpu_int16 import matmul
from qa_dist.model.ops import precision
from qa_dist.model.ops.int16 import MIN_INT16_WIDTH, Linear
from qa_dist.model.ops.recurrence import BiRNN
from tests.model.helpers import CPU, EXAMPLES, OPTIONAL_FEATURES, build_network_and_featurizer

WIDTH = MIN_INT16_WIDTH + 1
FLOAT16_ERROR = 3e-4  # of a product of random matrices that were rounded to float16
FLOAT32_ERROR = 1e-6


def get_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def concatenate(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 7, 5), (130, 401, 67), (70, 1203, 530)])
def test_products_are_as_accurate_as_float16_in_any_layout(shape):
    row_count, inner_size, column_count = shape

    def list_layouts(*size):
        """Row-major, column-major, a slice of a wider matrix, strided, and broadcast."""
        wide = torch.randn(size[0], 2 * size[1])
        matrices = torch.randn(size), torch.randn(size[::-1]).T, wide[:, : size[1]], wide[:, ::2]
        return *matrices, torch.randn(()).expand(size)

    for left in list_layouts(row_count, inner_size):
        for right in list_layouts(inner_size, column_count)[:-1]:
            bias = torch.randn(column_count)
            expected = left.double() @ right.double() + bias
            assert get_relative_error(matmul(left, right, bias), expected) < FLOAT16_ERROR


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_and_elements_do_not_overflow(sign):
    for left in (torch.ones(20, 400), 7 * torch.eye(33)):
        right = sign * left.T / 3
        torch.testing.assert_close(matmul(left, right), left @ right, rtol=1e-3, atol=0)


def test_each_row_keeps_its_accuracy_beside_much_larger_rows():
    left = torch.randn(21, 100) * torch.logspace(-10, 10, 21)[:, None]
    right = torch.randn(100, 50)
    for actual, expected in zip(matmul(left, right), left.double() @ right.double(), strict=True):
        assert get_relative_error(actual, expected) < FLOAT16_ERROR


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_zeros_stay_zero_and_values_that_are_not_finite_propagate(value):
    left, right = torch.zeros(3, 20), torch.randn(20, 4)
    left[1, 5] = right[2, 3] = value
    for product in (matmul(left, right), matmul(right.T, left.T).T):
        assert not product[1].isfinite().any()
        assert not product[:, 3].isfinite().any()
        assert not product[::2, :3].any()


def test_a_row_depends_neither_on_the_batch_nor_on_the_thread_count(request):
    left, right = torch.randn(300, 900), torch.randn(900, 600)
    thread_count = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(thread_count))
    torch.set_num_threads(1)
    expected = matmul(left, right)
    torch.set_num_threads(2)
    assert torch.equal(matmul(left, right), expected)
    assert torch.equal(matmul(left[17:18], right), expected[17:18])


@pytest.mark.parametrize("size", [MIN_INT16_WIDTH, 131])
@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_the_recurrence_is_rounded_and_stays_close(cell, size):
    layer, lengths = BiRNN(cell, 5, size), torch.randint(1, 41, (19,))
    x, d_outputs = torch.randn(19, 40, 5, requires_grad=True), torch.randn(19, 40, 2 * size)

    def run_layer(name):
        with precision.use_precision(layer, CPU, name):
            outputs = layer(x, lengths)
        return outputs, *torch.autograd.grad(outputs, [x, *layer.parameters()], d_outputs)

    for actual, expected in zip(run_layer("int16"), run_layer("fp32"), strict=True):
        assert FLOAT32_ERROR < get_relative_error(actual, expected) < FLOAT16_ERROR


def test_a_whole_networks_gradient_stays_close():
    network, featurizer = build_network_and_featurizer(
        attention="dual", hidden_size=WIDTH, dropout=0, **OPTIONAL_FEATURES
    )
    batch = featurizer(EXAMPLES)

    def compute_gradient(name):
        with precision.use_precision(network, CPU, name):
            loss = compute_span_losses(network(batch), batch.targets).sum()
        return concatenate(torch.autograd.grad(loss, network.parameters()))

    error = get_relative_error(compute_gradient("int16"), compute_gradient("fp32"))
    assert FLOAT32_ERROR < error < 5e-3


def compute_gradient_penalty(layer, x):
    [gradient] = torch.autograd.grad(layer(x).tanh().sum(), x, create_graph=True)
    return gradient


def call_under_autocast(layer, x):
    with torch.autocast("cpu", torch.bfloat16):
        return layer(x)


# What a plug-in may do with a linear layer, and whether that is computed in int16.
USES = {
    "plain": (lambda layer, x: layer(x), True),
    "in place": (lambda layer, x: layer(x).mul_(2), True),
    "one vector": (lambda layer, x: layer(x[0, 0]), True),
    "no bias": (lambda layer, x: layer.apply_linear(x, layer.weight), True),
    "second derivative": (compute_gradient_penalty, True),
    "narrow": (lambda layer, x: layer.apply_linear(x, layer.weight[:2]), False),
    "float64": (lambda layer, x: layer.apply_linear(x.double(), layer.weight.double()), False),
    "empty": (lambda layer, x: torch.cat([layer(x[:0]), x]), False),
    "checkpoint": (lambda layer, x: checkpoint(layer, x, use_reentrant=False), True),
    "functional": (lambda layer, x: linear(x, layer.weight), False),
    "autocast": (call_under_autocast, False),
}


@pytest.mark.parametrize("name", USES)
def test_linear_layers_work_wherever_pytorchs_do(name):
    use, is_rounded = USES[name]
    layer, x = Linear(WIDTH, WIDTH), torch.randn(2, 9, WIDTH, requires_grad=True)

    def compute_results(precision_name):
        with precision.use_precision(layer, CPU, precision_name):
            outputs = use(layer, x)
        inputs = [x, *layer.parameters()]
        gradients = torch.autograd.grad(outputs.square().sum(), inputs, materialize_grads=True)
        return concatenate([outputs, *gradients])

    error = get_relative_error(compute_results("int16"), compute_results("fp32"))
    assert FLOAT32_ERROR < error < FLOAT16_ERROR if is_rounded else error == 0


def test_a_wrong_shape_gets_pytorchs_error():
    layer = Linear(WIDTH, WIDTH)
    with (
        precision.use_precision(layer, CPU, "int16"),
        pytest.raises(RuntimeError, match="cannot be multiplied"),
    ):
        layer(torch.randn(3, WIDTH + 1))


@pytest.mark.parametrize(
    ("cpu_name", "has_bf16", "kernels", "expected"),
    [
        ("znver3", False, "auto", "int16"),
        ("znver3", False, "stock", "fp32"),
        ("znver2", False, "auto", "fp32"),
        ("znver5", True, "auto", "bf16"),
    ],
)
def test_auto_depends_on_the_processor(monkeypatch, cpu_name, has_bf16, kernels, expected):
    monkeypatch.setattr("llvmlite.binding.get_host_cpu_name", lambda: cpu_name)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    assert precision.resolve_precision("auto", CPU, kernels) == expected


def test_a_gpu_refuses_int16():
    with pytest.raises(InputError, match="is for CPUs"):
        precision.resolve_precision("int16", torch.device("cuda"))
