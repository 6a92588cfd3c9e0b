package: [/tmp/project/parts.py]
seed: 0
device: cpu
structure:
  builder:
    model:
      class: Net
      width: 4
  measurer:
    class: Likelihood
    scale: 2
train:
  data_loader:
    dataset:
      class: Points
      size: 80
    batch_size: 8
  scheduler:
    optimizer: SGD
    optimizer_args:
      lr: 0.1
      momentum: 0.9
  epochs: 2
  ema: 0.9
  sharding:
    modules: [body]
validation:
  data_loaders:
    dev:
      dataset:
        class: Points
        size: 21
      batch_size: 8
  interval: "1 epoch"
logger:
  log_interval: 5
hooks: [Totals, Interrupt]
name: sharded
cmd: {}
