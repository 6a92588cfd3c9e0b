package: [/tmp/project/parts.py]
seed: 0
device: cpu
structure:
  builder:
    model:
      class: Net
      width: 4
  measurer:
    class: Scripted
    scores: [0.4, 0.3, 0.2, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3]
train:
  data_loader:
    dataset:
      class: Points
      size: 80
    batch_size: 8
  scheduler:
    optimizer: AdamW
    optimizer_args:
      lr: 0.05
    learning_rate:
      class: ReduceOnPlateau
      patience: 2
      factor: 0.5
  epochs: 6
  accumulate: 2
  ema: 0.9
  clip_norm: 1.0
  early_stopping:
    patience: 4
validation:
  data_loaders:
    dev:
      dataset:
        class: Points
        size: 21
      batch_size: 8
  interval: 3
logger:
  log_interval: 5
hooks: [Totals, Interrupt]
evaluation:
  data_loaders:
    test:
      dataset:
        class: Points
        size: 13
      batch_size: 8
name: stopped
cmd: {}
