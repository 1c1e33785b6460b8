# A small byte-level language model that makes one pass over your text. Add --data.path with a UTF-8
# file or a directory of them. See docs/guides/language-models.md.
data:
  class_path: Text
  init_args:
    context_length: 128
    batch_size: 16
model:
  backbone: transformers
  backbone_args:
    name: qwen3
    hidden_size: 64
    intermediate_size: 192
    num_hidden_layers: 3
    num_attention_heads: 2
  activation: adact
  activation_args: {hinges: 17, init: sin_cos, shared: true}  # one curve on each layer's gate
  optimizer: muon
  optimizer_args: {lr: 0.01, adamw_lr: 0.01}
  curve_lr: 0.004
  schedule: wsd
trainer:
  max_epochs: 1
  val_check_interval: 0.25
