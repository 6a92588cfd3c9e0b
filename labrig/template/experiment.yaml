# labrig check experiment.yaml    reports every mistake
# labrig train experiment.yaml    trains; add path=value to change a setting, such as train.epochs=20
# labrig eval experiment.yaml     scores the newest run
package: [./parts.py]

define:
  - {name: spirals, class: Spirals, size: 2000}

structure:
  builder:
    model: {class: Net, width: 64}
    loss: CrossEntropyLoss
  measurer: Accuracy

train:
  data_loader: {dataset: ^spirals, batch_size: 32}
  scheduler:
    optimizer: AdamW
    optimizer_args: {lr: 0.01}
    learning_rate: CosineLearningRate
  epochs: 10

validation:
  data_loaders:
    dev:
      dataset: {base: spirals, size: 500}
      batch_size: 100
  interval: 2 epochs
