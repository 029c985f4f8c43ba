# The candidates for `fast`: half an epoch of SQuAD 1.1, and one change at a time from the first.
base: fast
seeds: [1]
data: {train: squad-1.1-train, dev: squad-1.1-dev}
model: {self_attention: true, dropout: 0.1}
train: {max_steps: 1350}
variants:
  first: {}
  double-lr: {train.lr: 0.004}
  no-self-attention: {model.self_attention: false}
  reattention: {model.self_attention: false, model.reattention: true, model.head: mlp}
  no-match-flag: {model.match_flag: false}
  plain-words: {model.word_shape: false, model.tuned_words: 0}
data.long_examples: skip
model.max_span: 15
train.warmup_steps: 200
