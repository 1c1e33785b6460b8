# Compares the gate of text.yaml with the activations that language models use, on 2 MB of a corpus.
# Apply it after text.yaml. ReLU² and xIELU are in their usual MLP, which has no gate and is 1.5 times
# as wide, so that all variants have as many weights. The rates were tuned on validation text.
trainer:
  limit_train_batches: 1000
  val_check_interval: 1.0
baseline: swiglu
variants:
  adact: ""
  fixed sin_cos: --model.curve_lr 0
  swiglu: --model.activation null
  relu2:
    model:
      activation: relu2
      backbone_args: &ungated
        name: apertus # Qwen3's architecture without the gate, once it has the same rotary positions
        rope_parameters: {rope_type: default, rope_theta: 10000.0}
        hidden_size: 64
        intermediate_size: 288
        num_hidden_layers: 3
        num_attention_heads: 2
  xielu:
    model:
      activation: xielu
      backbone_args: *ungated
      optimizer_args: {lr: 0.02, adamw_lr: 0.01}
      curve_lr: 0.02
