# Anderson: a bidirectional GRU reader on SQuAD 1.1. This is the paper's best cell.
data:
  train: squad-1.1-train
  dev: squad-1.1-dev
  vectors: glove-6b-100d
  lookup: lower
  long_examples: skip_rare
  max_passage_tokens: 600
  max_question_tokens: 30
  max_answer_tokens: null
model:
  attention: dot
  question_to_context: max
  cell: gru
  hidden_size: 200
  modeling_layers: 2
  head: mlp
  projection: false
  highway_layers: 0
  characters: false
  max_span: 15
  dropout: 0.15
  dropout_on: inputs
train:
  epochs: 10
  batch_size: 100
  optimizer: adam
  lr: 0.001
  ema: 0
  eval_every: null
