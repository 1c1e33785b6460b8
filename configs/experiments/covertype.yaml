# Covertype from Table 2 of the AdAct paper, with its hidden layer sizes.
# Apply it after paper.yaml.
data:
  init_args: {target: Cover_Type, split_copies: true}
folds: 10
metric: test_accuracy  # as in the paper, although the classes are imbalanced
baseline: molf
variants:
  scg: --model.activation leaky_relu --model.optimizer scg --model.backbone_args.hidden 100
  cg: --model.activation leaky_relu --model.optimizer cg --model.backbone_args.hidden 100
  molf: --model.activation leaky_relu --model.optimizer molf --model.backbone_args.hidden 30 --model.optimizer_args.preset paper
  adact 3: --model.activation_args.hinges 3 --model.backbone_args.hidden 30
  adact 5: --model.activation_args.hinges 5 --model.backbone_args.hidden 30
  adact 9: --model.activation_args.hinges 9 --model.backbone_args.hidden 30
