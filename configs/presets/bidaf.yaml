# Andrikopoulos: the baseline, with word vectors only.
base: bidaf-char
model:
  characters: false
