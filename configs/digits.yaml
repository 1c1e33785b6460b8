# A 1-block VGG on scikit-learn's handwritten digits. It downloads nothing.
data:
  class_path: Digits
  init_args:
    batch_size: 64
model:
  backbone: vgg
  backbone_args: {blocks: 1, batch_norm: true}
  activation: adact
  activation_args: {hinges: 9}
  optimizer: adamw
  optimizer_args: {lr: 0.003}
trainer:
  max_epochs: 20
