package: [/tmp/project/parts.py]
seed: 0
device: cpu
structure:
  builder:
    model: Net
train:
  data_loader:
    dataset:
      class: Points
      size: 16
    batch_size: 4
  scheduler:
    optimizer: SGD
    optimizer_args:
      lr: 0.1033
      momentum: 0.9
  steps: 14
validation:
  data_loaders:
    dev:
      dataset:
        class: Points
        size: 6
      batch_size: 6
  interval: 7
logger:
  log_interval: 2
  tensorboard: false
  log_dir: /tmp/project/workspace/search_search_ce1673d9
hooks: [Interrupt]
name: search
tag: trial_1
