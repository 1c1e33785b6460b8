# adactflow fit --config digits --config plugins/adactflow-resmlp/config.yaml
model:
  backbone: resmlp
  backbone_args: {width: 64}
