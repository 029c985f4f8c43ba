# Is my convolutional layer better than BiDAF's recurrent one? docs/tutorial.md goes through this file.
base: fast
data:
  train: squad-1.1-train
  dev: dev.jsonl
  evals: {short: short.jsonl, long: long.jsonl}
variants:
  bidaf: {}
  mine: {model.modeling: "blocks:Conv", model.options.kernel: 7}
  minilm:
    base: transformer
    tune: {space: {train.lr: {log: [1e-5, 3e-4]}}}
predictions:
  overlap: {dev: overlap.json, short: overlap.json, long: overlap.json}
tune:
  trials: 12
  space:
    train.lr: {log: [2e-4, 1e-2]}
    model.dropout: [0.1, 0.2, 0.3]
seeds: {min: 3, max: 10}
claims:
  - {better: mine, than: bidaf}
