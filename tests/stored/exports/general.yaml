package: [./rows.py]
structure: {builder: {model: RowModel}}
train:
  data_loader: {dataset: Rows, batch_size: 4}
  scheduler: {optimizer: SGD, optimizer_args: {lr: 0.1}}
  steps: 3
validation: {data_loaders: {dev: {dataset: Rows, batch_size: 5}}}
