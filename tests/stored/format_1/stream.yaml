import: [finished.yaml]
train:
  data_loader: {dataset: {class: Stream, size: 40}}
  epochs: 3
validation: {interval: 10}
