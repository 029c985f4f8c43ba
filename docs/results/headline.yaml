# Anderson's best model, with the whole recipe.
base: bigru
seeds: [1]
