# Algorithm 1 of the AdAct paper, as published, on your table. Add --data.path and --data.target.
data:
  class_path: Table
model:
  backbone: bypass
  backbone_args: {hidden: 30}
  activation: adact
  activation_args: {hinges: 3, init: leaky_relu, tails: clamp}
  optimizer: adact
  optimizer_args: {preset: paper}
trainer:
  max_epochs: 100
