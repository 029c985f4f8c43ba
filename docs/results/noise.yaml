# Real runs from which benchmarks/calibration.py takes its seed and question noise.
base: fast
seeds: [1, 2, 3, 4]
data: {train: squad-1.1-train, dev: squad-1.1-dev, max_questions: 30000}
model: {hidden_size: 40, modeling_layers: 1, characters: false}
train: {epochs: 1, lr: 0.005, warmup_steps: 50}
axes:
  model.attention: [dot, bidaf]
