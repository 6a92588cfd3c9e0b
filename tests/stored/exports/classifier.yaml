define:
  - name: colours
    class: ClassFolders
    folder: colours
    processes: [{class: ResizeToFill, size: [8, 8]}, NormalizeImage]
structure:
  builder:
    model: {class: ClassifierModel, backbone: {class: PlainBackbone, channels: [4]}, classes: 2}
train:
  data_loader: {dataset: ^colours, batch_size: 2}
  scheduler: {optimizer: SGD, optimizer_args: {lr: 0.1}}
  steps: 20
validation: {data_loaders: {dev: {dataset: ^colours, batch_size: 2}}}
