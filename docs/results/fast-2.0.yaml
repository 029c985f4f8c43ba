# `fast` on SQuAD 2.0.
base: fast
seeds: [1, 2]
