# The trials of tuning.yaml, with its tuning seed, trained to the end.
base: fast
seeds: [1000000]
data: {train: squad-1.1-train, dev: squad-1.1-dev, max_questions: 12000}
model: {attention: dot, hidden_size: 24, modeling_layers: 1, characters: false}
train: {epochs: 1, warmup_steps: 20}
variants:
  trial1: {train.lr: 0.0503, model.dropout: 0.3}
  trial2: {train.lr: 0.008, model.dropout: 0.05}
  trial3: {train.lr: 0.00314, model.dropout: 0.15}
  trial4: {train.lr: 0.0147, model.dropout: 0.05}
  trial5: {train.lr: 0.0213, model.dropout: 0.3}
  trial6: {train.lr: 0.00107, model.dropout: 0.15}
  trial7: {train.lr: 0.00421, model.dropout: 0.3}
  trial8: {train.lr: 0.0624, model.dropout: 0.05}
  trial9: {train.lr: 0.0944, model.dropout: 0.15}
  trial10: {train.lr: 0.00478, model.dropout: 0.05}
  trial11: {train.lr: 0.00162, model.dropout: 0.3}
  trial12: {train.lr: 0.0241, model.dropout: 0.05}
