# lightning.pytorch==2.6.6
seed_everything: 0
ckpt_path: null
model:
  backbone: mlp
  backbone_args:
    hidden: 8
  activation: adact
  activation_args:
    hinges: 9
  where: all
  calibration: quantile
  optimizer: adamw
  optimizer_args:
    lr: 0.003
  curve_lr: null
  schedule: one_cycle
  penalties: {}
data:
  class_path: adactflow.data.Digits
  init_args:
    batch_size: 64
    val_fraction: 0.1
    test_fraction: 0.2
    split_seed: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 20
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: false
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: runs
  enable_autolog_hparams: true
  model_registry: null
