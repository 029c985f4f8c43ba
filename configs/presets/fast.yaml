# Our own: the best scores that we found for a few epochs. The learning rate falls to zero at the
# end of `train.epochs`. For SQuAD 1.1, add data.train=squad-1.1-train data.dev=squad-1.1-dev.
data:
  vectors: glove-6b-100d
model:
  cell: gru
  projection: false
  highway_layers: 0
  char_size: 32
  dropout: 0.15
  dropout_on: inputs
  residual: true
  verifier: true
  match_flag: true
  word_shape: true
  tuned_words: 1000
  no_answer_odds: 1.5 # SQuAD 2.0 has 1 unanswerable question in 3 in train, and 1 in 2 in dev
train:
  epochs: 4
  batch_size: 32
  optimizer: adam
  lr: 0.002
  schedule: linear
  warmup_steps: auto
  ema: 0
  eval_every: null
