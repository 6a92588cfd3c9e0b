package: [/tmp/project/parts.py]
seed: 0
device: cpu
structure:
  builder:
    model: Intricate
  measurer:
    class: Scripted
    scores: [0.8, 0.7, 0.6, 0.5, 0.9, 0.4, 0.3]
train:
  data_loader:
    dataset:
      class: Points
      size: 16
    batch_size: 4
    sampler:
      class: RandomSampler
      replacement: true
      num_samples: 20
  scheduler:
    optimizer: SGD
    optimizer_args:
      lr: 0.1
      momentum: 0.9
    learning_rate:
      class: ReduceLROnPlateau
      patience: 2
      factor: 0.5
    parts:
      head:
        parameters: [head]
        optimizer: AdamW
        optimizer_args:
          lr: 0.01
        learning_rate:
          class: BuiltinLearningRate
          klass: OneCycleLR
          kwargs:
            max_lr: 0.05
  steps: 14
  ema: 0.7
  frozen: [table, thawed, joined, offset]
  model_saver:
    trainable_only: true
    monitor: accuracy
validation:
  data_loaders:
    dev:
      dataset:
        class: Points
        size: 6
      batch_size: 6
  interval: 2
logger:
  log_interval: 2
  tensorboard: false
hooks: [Meddler, Interrupt]
name: intricate
