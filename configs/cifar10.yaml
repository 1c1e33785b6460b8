# The AdAct paper's 2-block VGG on CIFAR-10, which is downloaded to data/ on first use.
data:
  class_path: CIFAR10
  init_args:
    batch_size: 128
    val_fraction: 0.04
model:
  backbone: vgg
  backbone_args: {blocks: 2, batch_norm: true}
  activation: adact
  activation_args: {hinges: 9}
  optimizer: adam
  optimizer_args: {lr: 0.002}
  schedule: one_cycle
trainer:
  max_epochs: 5
