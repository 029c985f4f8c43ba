# `fast` with and without the match flag: half an epoch of SQuAD 1.1.
base: fast
seeds: [1, 2, 3]
data: {train: squad-1.1-train, dev: squad-1.1-dev}
train: {max_steps: 1350}
axes:
  model.match_flag: [true, false]
data.long_examples: skip
model.max_span: 15
train.warmup_steps: 200
