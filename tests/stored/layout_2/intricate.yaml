# Stopped after step 7, when the plateau scheduler has seen two scores without a gain. The third lowers the rate.
import: [base.yaml]
structure:
  builder: {model: Intricate}
  measurer: {class: Scripted, scores: [0.8, 0.7, 0.6, 0.5, 0.9, 0.4, 0.3]}
train:
  data_loader:
    sampler: {class: RandomSampler, replacement: true, num_samples: 20}
  ema: 0.7
  frozen: [table, thawed, joined, offset]
  scheduler:
    learning_rate: {class: ReduceLROnPlateau, patience: 2, factor: 0.5}
    parts:
      head:
        parameters: [head]
        optimizer: AdamW
        optimizer_args: {lr: 0.01}
        learning_rate: {class: BuiltinLearningRate, klass: OneCycleLR, kwargs: {max_lr: 0.05}}
  model_saver: {trainable_only: true, monitor: accuracy}
validation: {interval: 2}
hooks: [Meddler, Interrupt]
