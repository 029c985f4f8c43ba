# Anderson, "Analyzing Modeling Layers for the SQuAD Challenge", Table 1.
base: bigru
seeds: [1, 2, 3]
axes:
  model.attention: [dot, quadratic, bidaf]
  model.modeling_layers: [0, 1, 2]
claims:
  # One modeling layer matters more than the best attention without any.
  - {better: attention=dot modeling_layers=1, than: attention=bidaf modeling_layers=0}
  - {better: attention=bidaf modeling_layers=1, than: attention=dot modeling_layers=1}
  - {better: attention=dot modeling_layers=1, than: attention=quadratic modeling_layers=1}
  # A second layer helps dot-product attention, and overfits with BiDAF's.
  - {better: attention=dot modeling_layers=2, than: attention=dot modeling_layers=1}
  - {better: attention=bidaf modeling_layers=1, than: attention=bidaf modeling_layers=2}
