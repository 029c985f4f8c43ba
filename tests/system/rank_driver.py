"""Train several runs in one process group, since starting the ranks takes longer than the runs.

torchrun -m tests.system.rank_driver CASES.json
"""

import gc
import json
import os
import sys
from pathlib import Path

import torch.distributed as dist
from accelerate.state import AcceleratorState

from qa_dist.runs.run_directory import RunDirectory
from qa_dist.training import worker
from qa_dist.training.steps import backends, data_parallel, sharding
from tests.helpers import StopRequestStub


def record_traffic(messages):
    all_reduce = dist.all_reduce

    def record_and_reduce(tensor, *arguments, **options):
        messages.append([str(tensor.dtype), tensor.numel()])
        return all_reduce(tensor, *arguments, **options)

    dist.all_reduce = record_and_reduce


if __name__ == "__main__":
    # So that a tiny encoder counts as large.
    backends._MIN_OVERLAPPED_PARAMETERS = 10_000
    data_parallel._MIN_TABLE_SIZE = 5_000
    sharding.ZERO_3_SETTINGS["stage3_param_persistence_threshold"] = 100
    sharding.ZERO_3_SETTINGS["stage3_prefetch_bucket_size"] = 2_000
    backends.Backend.close = lambda _: AcceleratorState._reset_state(reset_partial_state=True)
    record_traffic(messages := [])
    for path, stop_after in json.loads(Path(sys.argv[1]).read_text()):
        run = RunDirectory(Path(path))
        worker.train_run(run, run.read_spec(), StopRequestStub(stop_after))
        if os.environ["RANK"] == "0":
            (run / "messages.json").write_text(json.dumps(messages))
        messages.clear()
        gc.freeze()  # DeepSpeed calls gc.collect often, which would scan every imported module
    dist.destroy_process_group()
