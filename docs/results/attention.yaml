# The second paper's four models, at about 17 minutes of one core each.
include: [attention]
seeds: [1, 2]
model:
  cell: gru
  hidden_size: 64
  coattention_size: 64
  projection: false
  highway_layers: 0
  dropout: 0
  no_answer_odds: 1.5
train:
  epochs: 3
  batch_size: 32
  optimizer: adam
  lr: 0.002
  schedule: linear
  warmup_steps: 400
  ema: 0
  eval_every: null
