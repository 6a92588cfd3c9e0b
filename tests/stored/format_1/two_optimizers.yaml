import: [finished.yaml]
trainer: {class: Halves, period: 2}
train:
  scheduler:
    parameter_groups: {head: {lr: 0.02}}
    learning_rate: CosineLearningRate
