# Fine-tunes all weights and activations of a pretrained network. Apply it after images.yaml.
# See docs/guides/fine-tuning.md.
model:
  backbone: timm
  backbone_args: {name: resnet18.a1_in1k, pretrained: true}
  activation: adact
  activation_args: {hinges: 9}  # initially equal to the activation that it replaces
  freeze_statistics: true
  optimizer: adamw
  optimizer_args: {lr: 0.0002, weight_decay: 0.05}
  curve_lr: 0.004  # for a hinge spacing of 1; scale it in proportion to the spacing
  head_lr: 0.002
trainer:
  max_epochs: 10
