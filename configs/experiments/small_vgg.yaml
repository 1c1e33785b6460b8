# Table 3 of the AdAct paper. Apply it after images.yaml, and set model.backbone_args.blocks.
# The paper specifies the network, `hinges` and `where`. The other settings are not from the paper,
# and are the same for all variants.
data:
  class_path: CIFAR10
  init_args: {batch_size: 64, val_fraction: 0.04, augment: true}
model:
  activation: relu
  optimizer_args: {lr: 0.007}
trainer:
  max_epochs: 3
folds: 1
variants:
  relu: ""
  leaky relu: --model.activation leaky_relu
  adact: >-
    --model.activation adact --model.activation_args.hinges 3
    --model.activation_args.init leaky_relu --model.where last_stage --model.calibration centered
    --model.curve_lr null
