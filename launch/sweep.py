"""Run a grid of architectures and rank them.

python launch/sweep.py --grid demo
python launch/sweep.py --cluster slurm
"""

import sys

from qa_dist.cli import main

if __name__ == "__main__":
    main(["sweep", *sys.argv[1:]])
