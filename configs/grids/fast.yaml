# The `fast` preset on both versions of SQuAD.
base: fast
seeds: [1, 2, 3]
variants:
  squad-1.1: {data.train: squad-1.1-train, data.dev: squad-1.1-dev, train.epochs: 3}
  squad-2.0: {}
