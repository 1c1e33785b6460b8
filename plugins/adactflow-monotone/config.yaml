# adactflow fit --config digits --config plugins/adactflow-monotone/config.yaml
model:
  activation: monotone
  activation_args: {segments: 8}
  calibration: quantile
