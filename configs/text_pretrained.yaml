# Fine-tunes all weights and activations of a pretrained language model, with its own tokenizer.
# Add --data.path, and set --model.backbone_args.name to a Hub name or a directory.
data:
  class_path: Text
  init_args:
    context_length: 256
    batch_size: 4
model:
  backbone: transformers
  backbone_args: {name: distilbert/distilgpt2, pretrained: true}
  activation: adact
  activation_args: {hinges: 9, shared: true}  # initially equal to the activation that it replaces
  optimizer: adamw
  optimizer_args: {lr: 0.00005, weight_decay: 0.01}
  curve_lr: 0.001
  schedule: wsd
trainer:
  gradient_clip_val: 1.0
  max_epochs: 1
  val_check_interval: 0.25
