# An MLP with the SAAF paper's BatchNorm and weight decay. Add --data.path and --data.target.
data:
  class_path: Table
  init_args: {task: regression, split_copies: true}
model:
  backbone: mlp
  backbone_args: {hidden: [64, 64], batch_norm: true}
  optimizer: adam
  optimizer_args: {lr: 0.003, weight_decay: 1.0e-5}
trainer:
  max_epochs: 100
folds: 5
