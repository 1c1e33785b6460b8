# adactflow fit --config digits --config plugins/adactflow-signum/config.yaml
model:
  optimizer: signum
  optimizer_args: {lr: 0.001}
