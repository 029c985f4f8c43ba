# `fast` on SQuAD 2.0.
base: fast
seeds: [1, 2]
data.long_examples: skip
model.max_span: 15
train.warmup_steps: 200
