# Stopped after step 18, with the sixth validation owed. The rate fell at step 9, and `best` is of step 12.
# The counts in the checkpoint then lower the rate at step 18, and end the run at step 24.
import: [finished.yaml]
structure:
  measurer: {class: Scripted, scores: [0.4, 0.3, 0.2, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3]}
train:
  accumulate: 2
  ema: 0.9
  clip_norm: 1
  epochs: 6
  early_stopping: {patience: 4}
  scheduler:
    optimizer: AdamW
    optimizer_args: {lr: 0.05}
    learning_rate: {class: ReduceOnPlateau, patience: 2, factor: 0.5}
validation: {interval: 3}
evaluation:
  data_loaders:
    test: {dataset: {class: Points, size: 13}, batch_size: 8}
