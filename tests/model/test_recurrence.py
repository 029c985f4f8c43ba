"""Every path through BiRNN against PyTorch's own packed bidirectional layer."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from qa_dist.model.kernels import cpu
from qa_dist.model.ops.dropout import Dropout
from qa_dist.model.ops.recurrence import BiRNN

CELLS = ["lstm", "gru"]


def assert_matches_reference(run_layer, cell, batch_size, step_count, size, tolerance=2e-5):
    torch.manual_seed(0)
    layer = BiRNN(cell, 7, size)
    rnn_class = {"lstm": nn.LSTM, "gru": nn.GRU}[cell]
    reference = rnn_class(7, size, batch_first=True, bidirectional=True)
    reference.double()
    for target, source in zip(reference.parameters(), layer.parameters(), strict=True):
        target.data.copy_(source)
    lengths = torch.randint(1, step_count + 1, (batch_size,))
    x = (3 * torch.randn(batch_size, step_count, 7)).requires_grad_()
    mask = torch.arange(step_count) < lengths[:, None]
    weights = torch.randn(batch_size, step_count, 2 * size) * mask[..., None]

    packed = pack_padded_sequence(x.double(), lengths, batch_first=True, enforce_sorted=False)
    packed_outputs, _ = reference(packed)
    expected, _ = pad_packed_sequence(packed_outputs, batch_first=True, total_length=step_count)
    expected, actual = expected * weights, run_layer(layer, x, lengths) * weights
    pairs = zip(
        [expected, *torch.autograd.grad(expected.sum(), [x, *reference.parameters()])],
        [actual, *torch.autograd.grad(actual.sum(), [x, *layer.parameters()])],
        strict=True,
    )
    for expected_tensor, actual_tensor in pairs:
        max_error = (expected_tensor - actual_tensor).abs().max()
        assert max_error <= tolerance * max(1, expected_tensor.abs().max())


def run_cpu_kernel(layer, x, lengths):
    return layer.forward_fused(cpu.get_kernel(), x, lengths)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("shape", [(1, 1, 2), (5, 9, 16), (19, 12, 100), (35, 6, 131)])
@pytest.mark.parametrize("run_layer", [run_cpu_kernel, BiRNN.forward_native])
def test_outputs_and_gradients_equal_pytorchs(run_layer, cell, shape):
    assert_matches_reference(run_layer, cell, *shape)


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 3e-2), (torch.float16, 4e-3)])
@pytest.mark.parametrize("size", [7, 70])
def test_half_precision_stays_close(cell, dtype, tolerance, size):
    def run_layer(layer, x, lengths):
        with torch.autocast("cpu", dtype):
            outputs = layer(x, lengths)
        assert outputs.dtype == dtype
        return outputs

    assert_matches_reference(run_layer, cell, 19, 10, size, tolerance)


def test_a_second_backward_pass_raises_rather_than_giving_wrong_gradients():
    total = BiRNN("lstm", 3, 4)(torch.randn(2, 5, 3), torch.tensor([5, 2])).sum()
    total.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="inplace"):
        total.backward()


def test_nan_input_propagates_to_the_output():
    x = torch.full((1, 2, 3), torch.nan)
    assert BiRNN("lstm", 3, 4)(x, torch.tensor([2])).isnan().all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_is_unbiased_independent_and_reuses_its_mask_in_backward(dtype):
    torch.manual_seed(0)
    x = torch.ones(500, 400, dtype=dtype, requires_grad=True)
    first, second = Dropout(0.2)(x), Dropout(0.2)(x)
    first.sum().backward()
    assert torch.equal(x.grad, first)
    assert set(first.unique().tolist()) == {0, 1.25}
    dropped = first == 0
    assert dropped.float().mean() == pytest.approx(0.2, abs=0.004)
    for other in (second == 0, dropped.roll(1, 0), dropped.roll(1, 1)):
        assert (dropped & other).float().mean() == pytest.approx(0.04, abs=0.002)


def run_in_subprocess(code, setup="", **environment):
    """Use a new process, because Numba and Triton read their targets once, at import."""
    script = f"{setup}\nfrom tests.model.test_recurrence import *\n{code}"
    subprocess.run([sys.executable, "-c", script], env=os.environ | environment, check=True)


@pytest.mark.slow
@pytest.mark.skipif(cpu.LANES == 16, reason="the other tests already run without AVX-512 here")
def test_the_cpu_kernel_on_a_processor_without_avx512(tmp_path):
    run_in_subprocess(
        "assert cpu.LANES == 16\n"
        "for cell in CELLS: assert_matches_reference(run_cpu_kernel, cell, 19, 7, 37)\n"
        "test_half_precision_stays_close('lstm', torch.bfloat16, 3e-2, 37)",
        NUMBA_CPU_NAME="generic",
        NUMBA_CPU_FEATURES="",
        NUMBA_CACHE_DIR=str(tmp_path),
    )


@pytest.mark.slow
def test_the_gpu_kernel_under_tritons_interpreter():
    """With one slice, and with four, whose weights exceed the registers."""
    pytest.importorskip("triton")
    run_in_subprocess(
        "from qa_dist.model.kernels import gpu\n"
        "def run_gpu_kernel(layer, *inputs): return layer.forward_fused(gpu.KERNEL, *inputs)\n"
        "for cell in CELLS:\n"
        "    for shape in ((19, 6, 2), (11, 6, 37), (9, 6, 201)):\n"
        "        assert_matches_reference(run_gpu_kernel, cell, *shape)",
        setup="import tests.model.gluon_interpreter",
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["forward_kernel", "backward_kernel"])
@pytest.mark.parametrize(("architecture", "dtype"), [(80, "fp16"), (86, "bf16"), (90, "fp16")])
@pytest.mark.parametrize(("gate_count", "hidden_size"), [(4, 100), (3, 400)])
def test_the_gpu_kernel_compiles(name, architecture, dtype, gate_count, hidden_size):
    """Compiling also proves that its layout conversions move no data."""
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget
    from triton.experimental.gluon._runtime import GluonASTSource

    from qa_dist.model.kernels import gpu

    kernel, constants = getattr(gpu, name), gpu.get_constants(gate_count, hidden_size)
    types = {"lengths": "*i64", "bias": "*fp32", "mailbox": "*i32"}
    types |= {"batch_size": "i32", "step_count": "i32"} | dict.fromkeys(constants, "constexpr")
    signature = {argument: types.get(argument, f"*{dtype}") for argument in kernel.arg_names}
    compiled = triton.compile(
        GluonASTSource(kernel, signature, constants),
        target=GPUTarget("cuda", architecture, 32),
        options=gpu.get_compile_options(hidden_size),
    )
    assert compiled.asm["cubin"]
    assert "mma.sync" in compiled.asm["ptx"]
    assert compiled.metadata.shared <= 48 * 1024  # every architecture has this much
