"""The step of a large model on several ranks: DDP sends gradients during the backward pass."""

from collections.abc import Callable
from types import EllipsisType
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from qa_dist.model.core.transfer import Arrays, Tensors, upload_arrays
from qa_dist.training.steps.data_parallel import DataParallelStep
from qa_dist.training.steps.rates import RateSegment

# float16 needs the loss scale that only `fp16` has.
_MESSAGE_DTYPES = {"fp32": torch.float32, "fp16": torch.float16}


class OverlappedStep(DataParallelStep):
    def _allocate_gradients(
        self, parameter_segments: list[RateSegment]
    ) -> tuple[list[RateSegment], list[Tensor]]:
        for parameter in self.parameters:  # DDP replaces each by a view of its bucket
            parameter.grad = torch.zeros_like(parameter)
        self._ddp = DistributedDataParallel(
            _LossModule(self.network, self._compute_scaled_loss),
            broadcast_buffers=False,
            init_sync=False,
            gradient_as_bucket_view=True,
            # This also keeps DDP from regrouping its buckets after the first step, which would
            # make a resumed run sum in another order.
            find_unused_parameters=True,
        )
        tables: set[Tensor] = {table.weight for table in self._list_large_tables()}
        dtype = _MESSAGE_DTYPES.get(self.precision, torch.bfloat16)
        self._ddp.register_comm_hook(_MessageFormat(dtype, tables), _sum_bucket)
        return parameter_segments, [parameter.grad.view(-1) for parameter in self.parameters]  # type: ignore[union-attr]

    def _accumulate_gradient(self, inputs: Tensors) -> None:
        with self._ddp.no_sync():
            self._ddp(inputs).backward()

    def _accumulate_and_exchange_gradient(self, micro_batch: Arrays) -> None:
        self._ddp(upload_arrays(micro_batch, self.device)).backward()


class _LossModule(nn.Module):
    """DDP finds the parameters in use from its module's output, and a loss may use its own."""

    def __init__(self, network: nn.Module, compute_loss: Callable[..., Tensor]) -> None:
        super().__init__()
        self.network = network
        self.compute_loss = compute_loss

    def forward(self, inputs: Tensors) -> Tensor:
        return self.compute_loss(self.network, inputs)


class _MessageFormat(NamedTuple):
    dtype: torch.dtype
    tables: set[Tensor]  # of which only the rows that have a gradient are sent


def _sum_bucket(message_format: _MessageFormat, bucket: dist.GradBucket) -> Future[Tensor]:
    """Start to sum a bucket's gradients over the ranks."""
    buffer = bucket.buffer()
    parts: list[tuple[Tensor, Tensor | EllipsisType]] = [(buffer, ...)]
    if message_format.tables.intersection(bucket.parameters()):
        parts = [
            (gradient, _find_used_rows(gradient) if parameter in message_format.tables else ...)
            for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True)
        ]
    values = [gradient[rows] for gradient, rows in parts]
    message = torch.cat([part.flatten() for part in values]) if values[1:] else values[0].flatten()

    def unpack_sums(future: Future[list[Tensor]]) -> Tensor:
        sums = future.value()[0].split([part.numel() for part in values])
        for (gradient, rows), part, total in zip(parts, values, sums, strict=True):
            part.copy_(total.view_as(part))
            if rows is not ...:
                gradient[rows] = part
                for tensor in (rows, part) if part.is_cuda else ():  # this is another stream
                    tensor.record_stream(torch.cuda.current_stream())
        return buffer

    work = dist.all_reduce(message.to(message_format.dtype), async_op=True)
    return work.get_future().then(unpack_sums)


def _find_used_rows(gradient: Tensor) -> Tensor:
    """Return the indices of the rows that are not zero on some rank."""
    is_used = gradient.view(torch.uint8).amax(dim=1)  # ten times as fast as `any` on a CPU
    dist.all_reduce(is_used, dist.ReduceOp.MAX)
    return is_used.nonzero().flatten()
