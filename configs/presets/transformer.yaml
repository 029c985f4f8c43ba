# Fine-tune a pretrained encoder. For SQuAD 1.1, add data.train=squad-1.1-train data.dev=squad-1.1-dev.
# For an encoder of BERT-base's size or larger, lower train.lr to about 3e-5.
data:
  max_passage_tokens: 380
model:
  pretrained: sentence-transformers/all-MiniLM-L6-v2
train:
  epochs: 2
  batch_size: 32
  accumulation: auto
  optimizer: adamw
  weight_decay: 0.01
  lr: 0.0001
  schedule: linear
  warmup_steps: auto
  clip: 1
  ema: 0
  eval_every: null
