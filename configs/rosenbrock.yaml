# Fits the Rosenbrock function with four hidden units, as in the AdAct paper.
data:
  class_path: Rosenbrock
model:
  backbone: bypass
  backbone_args: {hidden: 4}
  activation: adact
  activation_args: {hinges: 20, init: tanh, tails: clamp}
  optimizer: adact
  optimizer_args: {preset: paper}
trainer:
  max_epochs: 100
