# wandb sweep scripts/sweep.yaml, then the `wandb agent` command that it prints.
program: adactflow
project: adactflow
method: bayes
metric: {name: val_loss, goal: minimize}
parameters:
  model.optimizer_args.lr: {distribution: log_uniform_values, min: 0.0003, max: 0.03}
  model.curve_lr: {distribution: log_uniform_values, min: 0.0003, max: 0.1}
  model.activation_args.hinges: {values: [3, 5, 9, 17]}
command:
  - ${env}
  - ${program}
  - fit
  - --config=digits
  - --config=wandb
  - ${args}
