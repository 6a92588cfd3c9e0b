package: [benchmarks.loops.task]
structure:
  builder: {model: Perceptron, loss: torch.nn.functional.cross_entropy}
train:
  data_loader: {dataset: Noise, batch_size: 32}
  scheduler: {optimizer: SGD, optimizer_args: {lr: 0.01}}
  steps: 3000
logger:
  log_interval: 50
