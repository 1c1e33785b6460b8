# An MLP on your .npz file. Add --data.path FILE. For images, also add --model.backbone vgg.
data:
  class_path: Arrays
model:
  backbone: mlp
  activation: adact
  optimizer: adamw
  optimizer_args: {lr: 0.003}
trainer:
  max_epochs: 50
