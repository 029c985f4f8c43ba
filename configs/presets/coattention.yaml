# Andrikopoulos: coattention in place of BiDAF's attention.
base: bidaf-char
model:
  attention: coattention
