"""Call a function on host arrays: directly, or by replaying one CUDA graph for each shape."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from qa_dist.model.core.transfer import Arrays, Tensors, pack_arrays, unpack_arrays, upload_arrays

DeviceFunction = Callable[[Tensors], None]  # leaves its results in tensors that outlive the call


class EagerExecutor:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def execute(self, function: DeviceFunction, arrays: Arrays) -> None:
        function(upload_arrays(arrays, self.device))


class GraphExecutor(EagerExecutor):
    """Gives the same bits as EagerExecutor, random numbers included."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._initialized_functions: set[DeviceFunction] = set()
        self._pool = torch.cuda.graph_pool_handle()  # one graph runs at a time, so they can share
        self._capture_stream = torch.cuda.Stream(device)

    def execute(self, function: DeviceFunction, arrays: Arrays) -> None:
        if function not in self._initialized_functions:
            # The first call creates library handles and compiles kernels, which capture forbids.
            self._initialized_functions.add(function)
            super().execute(function, arrays)
            torch.cuda.empty_cache()  # the graphs' pool cannot reuse that memory
            return
        key = function, *(array.shape for array in arrays.values())
        host_buffer = pack_arrays(arrays, self.device)
        if key not in self.graphs:
            device_buffer = torch.empty_like(host_buffer, device=self.device)
            graph = self._capture_graph(function, unpack_arrays(device_buffer, arrays))
            self.graphs[key] = graph, device_buffer
        graph, device_buffer = self.graphs[key]
        device_buffer.copy_(host_buffer, non_blocking=True)
        graph.replay()

    def _capture_graph(self, function: DeviceFunction, inputs: Tensors) -> torch.cuda.CUDAGraph:
        # torch.cuda.graph() would also wait for the device and empty the allocator's cache.
        graph = torch.cuda.CUDAGraph()
        # Starting a capture writes the random seed that all graphs read, so it must come after
        # the running step and before the next.
        self._capture_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._capture_stream):
            # NCCL's watchdog thread makes CUDA calls meanwhile, which the default mode forbids.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                function(inputs)
            finally:  # a run may go on after it has run out of memory
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._capture_stream)
        return graph
