# Fits a sine with one hidden unit, as in the AdAct paper. The activation must learn the waves.
data:
  class_path: Sine
model:
  backbone: bypass
  backbone_args: {hidden: 1}
  activation: adact
  activation_args: {hinges: 20, init: tanh, tails: clamp}
  optimizer: adact
  optimizer_args: {preset: paper}
trainer:
  max_epochs: 100
