# Does my head improve an encoder that is adapted to a small domain? docs/tutorial.md goes through this file.
base: transformer
data:
  train: train.jsonl
  dev: dev.jsonl
  evals: {heldout: heldout.jsonl}
variants:
  squad: {data.train: squad-1.1-train, train.lr: 1e-4}
  adapted: {after: squad}
  mine: {after: squad, model.network: "mine:Refined", model.options.kernel: 7}
  lora:
    after: squad
    model.lora_rank: 8
    tune: {space: {train.lr: {log: [1e-4, 3e-3]}}}
  bidaf: {model.hybrid: true, model.modeling_layers: 1, train.head_lr: 1e-3}
predictions:
  overlap:
    dev: [overlap-1.json, overlap-2.json, overlap-3.json]
    heldout: [overlap-1.json, overlap-2.json, overlap-3.json]
tune:
  trials: 12
  space: {train.lr: {log: [1e-5, 3e-4]}}
seeds: {min: 3, max: 10}
claims:
  - {better: mine, than: adapted}
