# A language model of 270 million parameters for eight GPUs, in steps of 524,288 tokens. Add
# --data.path with about 20 GB of text. The rates are conventional, and have not been tuned.
data:
  class_path: Text
  init_args:
    tokenizer: openai-community/gpt2
    context_length: 1024
    batch_size: 64  # 8 sequences for each GPU
model:
  backbone: transformers
  backbone_args:
    name: qwen3
    hidden_size: 1024
    intermediate_size: 3072
    num_hidden_layers: 16
    num_attention_heads: 16
    vocab_size: 50304  # the tokenizer's 50,257 tokens, padded for the GPU's matrix kernels
    tie_word_embeddings: true
  activation: adact
  activation_args: {hinges: 9, shared: true}
  optimizer: muon
  optimizer_args: {lr: 0.01, adamw_lr: 0.003, weight_decay: 0.01}
  curve_lr: 0.005
  schedule: wsd
  compile: true
trainer:
  devices: 8  # Set it to null to follow srun or torchrun.
  precision: bf16-mixed
  accumulate_grad_batches: 8
  gradient_clip_val: 1.0
  max_epochs: 1
  val_check_interval: 0.05
  log_every_n_steps: 10
checkpointing:
  every_n_minutes: 15
