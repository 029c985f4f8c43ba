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
published: # EM and F1 on dev
  source: >-
    Anderson, “Analyzing Modeling Layers for the SQuAD Challenge”, one seed. Its dev figures seem to
    use a harsher metric than the official one (its best model scores 72.48 F1 on test), so compare
    only their order.
  scores:
    bigru attention=dot modeling_layers=0: [29.29, 40.02]
    bigru attention=quadratic modeling_layers=0: [27.54, 38.00]
    bigru attention=bidaf modeling_layers=0: [31.21, 42.12]
    bigru attention=dot modeling_layers=1: [49.10, 64.33]
    bigru attention=quadratic modeling_layers=1: [48.56, 63.17]
    bigru attention=bidaf modeling_layers=1: [50.59, 65.05]
    bigru attention=dot modeling_layers=2: [50.66, 65.55]
    bigru attention=quadratic modeling_layers=2: [48.56, 63.17]
    bigru attention=bidaf modeling_layers=2: [47.84, 63.26]
