# Leeds Sports Pose at a resolution that trains on a CPU.
# Add --data.path with a directory that contains train.csv and test.csv.
data:
  class_path: Images
  init_args: {batch_size: 32, image_size: [24, 16], stretch: true}
model:
  backbone: vgg
  backbone_args: {blocks: 3, batch_norm: true}
  optimizer: adamw
  optimizer_args: {lr: 0.01, weight_decay: 0.05}
trainer:
  max_epochs: 120
  check_val_every_n_epoch: 10
folds: 1
seeds: 3
