"""One bidirectional recurrent layer over padded sequences, on a fused kernel or stock PyTorch."""

from typing import Any

import torch
from torch import Tensor, nn

from qa_dist.model.kernels import CPU_KERNEL_SETTINGS, RecurrenceKernel
from qa_dist.model.ops.int16 import MIN_INT16_WIDTH, Int16Layer


class BiRNN(Int16Layer):
    """(B, T, inputs) → (B, T, 2·size). What it gives at padded positions is finite, but arbitrary.

    The input is never packed, which would rule out cuDNN's and oneDNN's fast paths.
    """

    def __init__(self, cell: str, inputs: int, size: int) -> None:
        super().__init__()
        kind = {"lstm": nn.LSTM, "gru": nn.GRU}[cell]
        self.ahead = kind(inputs, size, batch_first=True)
        self.behind = kind(inputs, size, batch_first=True)
        self.kernels = "auto"

    @property
    def kind(self) -> str:
        """Return a name such as "lstm-100". Layers of one kind run the same compiled kernel."""
        return f"{self.ahead.mode.lower()}-{self.ahead.hidden_size}"

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        if kernel := self._get_kernel(device, dtype):
            return self.forward_fused(kernel, x.to(dtype), lengths)
        if device == "cuda" and dtype == torch.bfloat16:
            # Autocast would run cuDNN in fp16, where gradients without a loss scale underflow.
            with torch.autocast(device, enabled=False):
                return self.forward_native(x.float(), lengths).to(dtype)
        return self.forward_native(x, lengths)

    def _get_kernel(self, device: str, dtype: torch.dtype) -> RecurrenceKernel | None:
        if device == "cpu" and self.kernels in CPU_KERNEL_SETTINGS and dtype != torch.float64:
            from qa_dist.model.kernels import cpu

            is_eligible = dtype == torch.float32 and self.ahead.hidden_size >= MIN_INT16_WIDTH
            return cpu.get_kernel(is_int16=is_eligible and self.is_int16)
        if device == "cuda" and self.kernels == "fused" and dtype.itemsize == 2:
            from qa_dist.model.kernels import gpu

            return gpu.KERNEL
        return None

    def forward_native(self, x: Tensor, lengths: Tensor) -> Tensor:
        """Run stock PyTorch, reversing each sequence within its length to keep padding last."""
        batch, steps, _ = x.shape
        t = torch.arange(steps, device=x.device)
        mirrored = torch.where(t < lengths[:, None], lengths[:, None] - 1 - t, t)
        order = (mirrored + steps * torch.arange(batch, device=x.device)[:, None]).flatten()
        behind = self.behind(_ReverseSequences.apply(x, order))[0]
        behind = _ReverseSequences.apply(behind, order)
        return torch.cat([self.ahead(x)[0], behind], dim=-1)

    def forward_fused(self, kernel: RecurrenceKernel, x: Tensor, lengths: Tensor) -> Tensor:
        directions = map(_get_kernel_weights, (self.ahead, self.behind))
        input_weights, recurrent, bias = map(torch.stack, zip(*directions, strict=True))
        gates = self.apply_linear(x, input_weights.flatten(0, 1).to(x.dtype))
        if gates.is_cpu and gates.dtype == torch.float16:  # the CPU kernel reads no float16
            return _Recurrence.apply(kernel, gates.float(), bias, recurrent, lengths).half()
        return _Recurrence.apply(kernel, gates, bias, recurrent, lengths)


def get_recurrent_layers(network: nn.Module) -> list[BiRNN]:
    return [module for module in network.modules() if isinstance(module, BiRNN)]


def _get_kernel_weights(rnn: nn.RNNBase) -> tuple[Tensor, Tensor, Tensor]:
    input_weights, recurrent, bias, recurrent_bias = rnn.parameters()
    if isinstance(rnn, nn.LSTM):
        return input_weights, recurrent, bias + recurrent_bias
    split = 2 * rnn.hidden_size  # a GRU's reset gate scales the recurrent bias of its candidate
    parts = [bias[:split] + recurrent_bias[:split], bias[split:], recurrent_bias[split:]]
    return input_weights, recurrent, torch.cat(parts)


class _ReverseSequences(torch.autograd.Function):
    """A permutation of positions that is its own inverse, so its gradient needs no scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor) -> Tensor:
        ctx.order = order
        return x.flatten(0, 1).index_select(0, order).view(x.shape)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _ReverseSequences.apply(gradients[0], ctx.order), None


class _Recurrence(torch.autograd.Function):
    """The steps in time go to the kernel; what can be one large matrix product stays here."""

    @staticmethod
    def forward(
        ctx: Any, kernel: Any, gates: Tensor, bias: Tensor, recurrent: Tensor, lengths: Tensor
    ) -> Tensor:
        gates = gates.unflatten(-1, (2, -1))
        outputs = gates.new_empty(*gates.shape[:3], recurrent.shape[-1])
        memory = torch.empty_like(outputs)
        kernel.forward(gates, bias, recurrent, lengths, outputs, memory)
        ctx.kernel = kernel
        ctx.save_for_backward(gates, recurrent, lengths, outputs, memory)
        return outputs.flatten(2)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor, Tensor, Tensor, None]:
        gates, recurrent, lengths, outputs, memory = ctx.saved_tensors
        d_outputs = gradients[0].contiguous().view_as(outputs)
        previous = torch.empty_like(outputs)
        ctx.kernel.backward(gates, recurrent, lengths, outputs, memory, d_outputs, previous)
        torch.autograd.graph.increment_version(gates)  # overwritten: a second pass must raise

        size = outputs.shape[-1]
        d_gates = gates.flatten(0, 1)
        previous = previous.flatten(0, 1)
        d_bias = d_gates.sum(0)
        d_shares = [d_gates]
        if d_gates.shape[-1] == 3 * size:
            d_candidate = memory.flatten(0, 1)
            d_bias = torch.cat([d_bias, d_candidate.sum(0)], dim=1)
            d_shares = [d_gates[..., : 2 * size], d_candidate]
        # oneDNN is a third faster when the operand to transpose is the narrow one.
        products = [
            ctx.kernel.matmul(previous[:, direction].T, d_share[:, direction])
            for direction in (0, 1)
            for d_share in d_shares
        ]
        d_recurrent = torch.cat([product.T for product in products]).view_as(recurrent)
        return None, gates.flatten(2), d_bias, d_recurrent, None
