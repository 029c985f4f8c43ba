# Successive halving on real runs. tuning-full.yaml trains the same trials to the end.
base: fast
seeds: [1, 2]
data: {train: squad-1.1-train, dev: squad-1.1-dev, max_questions: 12000}
model: {attention: dot, hidden_size: 24, modeling_layers: 1, characters: false}
train: {epochs: 1, warmup_steps: 20}
tune:
  trials: 12
  space:
    train.lr: {log: [1e-3, 1e-1]}
    model.dropout: [0.05, 0.15, 0.3]
