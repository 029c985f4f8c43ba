# A small study on generated questions, some of which take two hops.
base: demo
data: {train: synthetic-hard-train, dev: synthetic-hard-dev}
seeds: [1, 2, 3]
axes:
  model.attention: [dot, bidaf]
  model.modeling_layers: [0, 1]
claims:
  - {better: attention=dot modeling_layers=1, than: attention=dot modeling_layers=0}
  - {better: attention=bidaf modeling_layers=0, than: attention=dot modeling_layers=0}
