# The first paper's grid, with a quarter of the width and a tenth of the epochs.
include: [modeling-layers]
seeds: [1, 2]
model: {hidden_size: 48}
train: {epochs: 1, batch_size: 64}
