# Andrikopoulos: BiDAF's attention and coattention, side by side.
base: bidaf-char
model:
  attention: dual
