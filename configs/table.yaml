# The default ensemble on your table. Add --data.path FILE --data.target COLUMN.
data:
  class_path: Table
model:
  backbone: auto  # the backbone that the optimizer is designed for
  activation: adact
  activation_args: {hinges: 65}
  optimizer: anneal
trainer:
  max_epochs: 100  # an upper bound: anneal stops early, after at most 29 epochs
