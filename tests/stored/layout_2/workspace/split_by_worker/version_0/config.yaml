package: [/tmp/project/parts.py]
seed: 0
device: cpu
structure:
  builder:
    model: Net
train:
  data_loader:
    dataset:
      class: WorkerStream
      size: 22
    batch_size: 4
    num_workers: 2
  scheduler:
    optimizer: SGD
    optimizer_args:
      lr: 0.1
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
hooks: [Interrupt]
name: split_by_worker
