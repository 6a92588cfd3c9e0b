# A normalizing flow learns a known density from the points that it samples itself.
# There is no dataset, so a batch is only the number of points to sample.
define:
  - {name: target, class: SineRidge}

structure:
  builder:
    model: {class: CouplingFlow, target: ^target, layers: 6, width: 64}
  measurer: SampleSizeMeasurer
  visualizer: {class: DensityVisualizer, target: ^target, reach: 4.5}

train:
  data_loader: {batch_size: 512}
  steps: 3000
  clip_norm: 5.0
  time_limit: 5min
  plot_interval: 5 times
  scheduler:
    optimizer: Adam
    optimizer_args: {lr: 0.003}
    learning_rate: CosineLearningRate
  model_saver: {save_interval: 4 times}

validation:
  data_loaders:
    draws: {batch_size: 20000}
  interval: 10 times

logger:
  log_interval: 50
