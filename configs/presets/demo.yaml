# A small reader for the generated corpus: it needs no download and trains in seconds.
base: bigru
data:
  train: synthetic-train
  dev: synthetic-dev
  vectors: synthetic-vectors
  long_examples: keep
model:
  hidden_size: 32
  modeling_layers: 1
  max_span: null
  dropout: 0.05
train:
  epochs: 1
  batch_size: 32
  lr: 0.01
  eval_every: 800
  log_every: 20
