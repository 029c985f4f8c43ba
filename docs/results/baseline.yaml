# Andrikopoulos's baseline, with the whole recipe and its seed.
base: bidaf
seeds: [224]
