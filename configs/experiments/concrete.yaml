# Concrete from Table 1 of the AdAct paper, with its hidden layer sizes.
# Apply it after paper.yaml.
data:
  init_args: {target: -1, split_copies: true}
folds: 10
baseline: molf
variants:
  scg: --model.activation leaky_relu --model.optimizer scg --model.backbone_args.hidden 5
  cg: --model.activation leaky_relu --model.optimizer cg --model.backbone_args.hidden 30
  lm: --model.activation leaky_relu --model.optimizer lm --model.backbone_args.hidden 20
  molf: --model.activation leaky_relu --model.optimizer molf --model.backbone_args.hidden 100 --model.optimizer_args.preset paper
  adact 3: --model.activation_args.hinges 3 --model.backbone_args.hidden 100
  adact 5: --model.activation_args.hinges 5 --model.backbone_args.hidden 10
  adact 9: --model.activation_args.hinges 9 --model.backbone_args.hidden 100
