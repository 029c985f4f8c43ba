# Anderson's best model, with the whole recipe.
base: bigru
seeds: [1]
model: {attention: dot, modeling_layers: 2}
