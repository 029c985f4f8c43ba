# Andrikopoulos: BiDAF with character embeddings, on SQuAD 2.0.
# The other settings have their defaults; docs/configuration.md lists them.
data:
  long_examples: skip_rare
model:
  max_span: 15
  attention: bidaf
  characters: true
