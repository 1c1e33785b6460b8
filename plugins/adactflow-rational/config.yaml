# adactflow fit --config digits --config plugins/adactflow-rational/config.yaml
model:
  activation: rational
