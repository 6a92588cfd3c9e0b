import: [base.yaml]
train:
  data_loader: {dataset: {class: Stream, size: 20}, num_workers: 1}
