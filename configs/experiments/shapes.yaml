# Appendix C of the AdAct paper: compares fixed activations with AdAct initialised as each of them.
# Apply it after sine.yaml or rosenbrock.yaml.
folds: 1
seeds: 3
baseline: tanh
variants:
  sigmoid: --model.activation sigmoid
  tanh: --model.activation tanh
  relu: --model.activation relu
  leaky_relu: --model.activation leaky_relu
  sigmoid, 10 units: --model.activation sigmoid --model.backbone_args.hidden 10
  tanh, 10 units: --model.activation tanh --model.backbone_args.hidden 10
  relu, 10 units: --model.activation relu --model.backbone_args.hidden 10
  leaky_relu, 10 units: --model.activation leaky_relu --model.backbone_args.hidden 10
  adact from sigmoid: --model.activation_args.init sigmoid
  adact from tanh: --model.activation_args.init tanh
  adact from relu: --model.activation_args.init relu
  adact from leaky_relu: --model.activation_args.init leaky_relu
