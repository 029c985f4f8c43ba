"""Train one model.

accelerate launch qa_dist/train.py
accelerate launch qa_dist/train.py --config bigru model.attention=bidaf train.epochs=1
torchrun --standalone --nproc_per_node 4 qa_dist/train.py train.backend=deepspeed
"""

import sys

from qa_dist.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
