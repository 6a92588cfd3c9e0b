# labrig check experiment.yaml    reports every mistake
# labrig train experiment.yaml    trains; add path=value to change a setting, such as train.epochs=20
# labrig eval experiment.yaml     scores the newest run
package: [./parts.py]  # This file holds the classes Spirals, Net and Accuracy.

define:  # A definition has a name, so that other places can use it.
  - {name: spirals, class: Spirals, size: 2000}

structure:  # These are the model, its loss, and what scores it.
  builder:
    model: {class: Net, width: 64}  # This builds Net(width=64).
    loss: CrossEntropyLoss  # This class comes from torch.nn.
  measurer: Accuracy

train:
  data_loader: {dataset: ^spirals, batch_size: 32}  # ^spirals is the definition above.
  scheduler:
    optimizer: AdamW
    optimizer_args: {lr: 0.01}
    learning_rate: CosineLearningRate
  epochs: 10

validation:
  data_loaders:
    dev:  # The name is yours to choose. The score is logged as dev/accuracy.
      dataset: {base: spirals, size: 500}  # These are 500 other points, defined like spirals.
      batch_size: 100
  interval: 2 epochs
