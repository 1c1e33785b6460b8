# Compares the SAAF paper's activations and that of images.yaml. The prefix "R-" means that only
# the last activation is learnable. Apply it after experiments/pose or experiments/regression.
baseline: ReLU
variants:
  ReLU: --model.activation relu
  leaky ReLU: --model.activation leaky_relu --model.activation_args.negative_slope 0.3333
  PReLU: --model.activation prelu
  APL: --model.activation apl
  SAAF 1: --model.activation saaf --model.activation_args.degree 1
  SAAF 2: --model.activation saaf
  R-PReLU: --model.activation prelu --model.where output
  R-APL: --model.activation apl --model.where output
  R-SAAF 1: --model.activation saaf --model.activation_args.degree 1 --model.where output
  R-SAAF 2: --model.activation saaf --model.where output
  AdAct on GELU: >-
    --model.activation_args.base gelu --model.activation_args.shared true --model.curve_lr 0.02
