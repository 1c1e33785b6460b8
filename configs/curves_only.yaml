# Trains only the activations and the head of a pretrained network. Apply it after images.yaml.
# The result is checkpoints/adapter.ckpt. See docs/guides/fine-tuning.md.
model:
  backbone: timm
  backbone_args: {name: resnet18.a1_in1k, pretrained: true, freeze: true}
  activation: adact
  activation_args: {hinges: 3}
  optimizer: adamw
  optimizer_args: {lr: 0.003, weight_decay: 0.05}
  curve_lr: 0.02
  head_lr: null
trainer:
  max_epochs: 10
