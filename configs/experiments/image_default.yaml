# Compares the activation of images.yaml with fixed activations on CIFAR-10.
# Apply it after images.yaml. The learning rate was tuned separately for each activation.
data:
  class_path: CIFAR10
  init_args: {batch_size: 64, val_fraction: 0.04, augment: true}
trainer:
  max_epochs: 3
folds: 1
seeds: 3
baseline: gelu
variants:
  adact: ""
  gelu: --model.activation gelu
  silu: --model.activation silu
  prelu: --model.activation prelu
  relu: --model.activation relu --model.optimizer_args.lr 0.007
