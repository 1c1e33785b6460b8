# ConvNeXt-Tiny from scratch on eight GPUs, after that paper's ImageNet recipe. It has not been run
# at that scale. Add --trainer.devices 8, and --data.path with a directory that has train/ and val/.
# See docs/guides/large-image-sets.md.
data:
  class_path: Images
  init_args:
    batch_size: 1024  # over all ranks
    image_size: 224
    test_fraction: 0
    split_copies: true  # the search for copies would read every file
    flip: true
    crop_scale: [0.08, 1.0]
    crop_pct: 0.875
    rand_augment: rand-m9-mstd0.5-inc1
model:
  backbone: timm
  backbone_args: {name: convnext_tiny, options: {drop_path_rate: 0.1}}
  activation: adact
  activation_args: {hinges: 9}
  optimizer: adamw
  optimizer_args: {lr: 0.001, weight_decay: 0.05}  # scale lr in proportion to the batch size
  schedule: wsd
  label_smoothing: 0.1
  mixup_alpha: 0.8
  cutmix_alpha: 1.0
  ema_decay: 0.9999
trainer:
  max_epochs: 300
