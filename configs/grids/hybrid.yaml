# The axes of Anderson, "Analyzing Modeling Layers for the SQuAD Challenge", on a pretrained encoder.
base: transformer
seeds: [1, 2, 3]
data: {train: squad-1.1-train, dev: squad-1.1-dev}
variants:
  encoder: {}
  hybrid: {model: {hybrid: true, cell: gru, head: mlp}, train.head_lr: 0.001}
axes:
  model.attention: [dot, quadratic, bidaf]
  model.modeling_layers: [0, 1, 2]
exclude:
  # The plain encoder reads neither axis, so one of its cells is enough.
  - {variant: encoder, model.attention: [quadratic, bidaf]}
  - {variant: encoder, model.modeling_layers: [1, 2]}
claims:
  - {better: hybrid attention=bidaf modeling_layers=1, than: encoder attention=dot modeling_layers=0}
  - {better: hybrid attention=dot modeling_layers=1, than: hybrid attention=bidaf modeling_layers=0}
  - {better: hybrid attention=bidaf modeling_layers=1, than: hybrid attention=dot modeling_layers=1}
  - {better: hybrid attention=dot modeling_layers=2, than: hybrid attention=dot modeling_layers=1}
