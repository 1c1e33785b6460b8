# A small VGG on your images. Add --data.path with a directory that has one subdirectory per class,
# or with a CSV file of image paths and targets.
data:
  class_path: Images
  init_args:
    batch_size: 64
model:
  backbone: vgg
  backbone_args: {blocks: 3, batch_norm: true}
  activation: adact
  activation_args: {hinges: 9, base: gelu, shared: true}
  optimizer: adamw
  optimizer_args: {lr: 0.015, weight_decay: auto}  # 0.05, or more for small datasets
  curve_lr: 0.02
trainer:
  max_epochs: 20
