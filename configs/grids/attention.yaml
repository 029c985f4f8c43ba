# Andrikopoulos, "Exploring the Impacts of Character Modeling, Co-Attention, and Dual Attention
# on BiDAF Performance", Table 2.
seeds: [1, 2, 3]
axes:
  base: [bidaf, bidaf-char, coattention, dual]
claims:
  - {better: bidaf-char, than: bidaf}
  - {better: bidaf-char, than: coattention}
  - {better: dual, than: coattention}
  - {better: dual, than: bidaf-char}
published: # EM and F1
  source: >-
    Andrikopoulos, “Exploring the Impacts of Character Modeling, Co-Attention, and Dual Attention
    on BiDAF Performance”, one seed.
  scores:
    bidaf: [56.90, 60.41]
    bidaf-char: [60.21, 63.45]
    coattention: [58.58, 62.01]
    dual: [60.93, 64.40]
