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
