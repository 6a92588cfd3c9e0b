# A GAN learns a ring of eight Gaussians. Its model and its training step are in gan.py, as an example of your own
# code. To change them, copy both files.
package: [./gan.py]

define:
  - {name: target, class: GaussianRing, modes: 8}

trainer: AdversarialTrainer

structure:
  builder:
    model: {class: Gan, target: ^target}
  measurer: {class: ModeMeasurer, target: ^target}
  visualizer: {class: DensityVisualizer, target: ^target, reach: 3}

train:
  data_loader: {batch_size: 256}
  steps: 4000
  ema: 0.99
  scheduler:
    optimizer: Adam
    optimizer_args: {lr: 0.001, betas: [0.5, 0.99]}
    learning_rate: CosineLearningRate
  model_saver: {save_interval: 500, keep_last: 1}

validation:
  data_loaders:
    draws: {batch_size: 10000}
  interval: 8 times

logger:
  log_interval: 50
