# Tracks the run in Weights & Biases. Apply it after another config.
wandb:
  project: adactflow
