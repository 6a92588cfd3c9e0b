import: [base.yaml]
train:
  data_loader: {dataset: {class: WorkerStream, size: 22}, num_workers: 2}
