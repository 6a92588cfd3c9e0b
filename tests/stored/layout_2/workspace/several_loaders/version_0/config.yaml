package: [/tmp/project/parts.py]
seed: 0
device: cpu
structure:
  builder:
    model: Net
train:
  data_loader:
    class: MixedLoaders
    loaders:
      sampled:
        dataset:
          class: Points
          size: 8
        batch_size: 4
        sampler: RandomSampler
      stream:
        dataset:
          class: Stream
          size: 8
        batch_size: 4
      split:
        dataset:
          class: WorkerStream
          size: 12
        batch_size: 2
        num_workers: 2
    weights:
      sampled: 1.0
      stream: 2.0
      split: 1.0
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
name: several_loaders
