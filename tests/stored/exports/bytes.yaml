define: [{name: text, class: TextWindows, file: text.txt, length: 16}]
structure: {builder: {model: {class: ByteTransformer, context: 16, width: 8, layers: 1, heads: 2}}}
train:
  data_loader: {dataset: ^text, batch_size: 4}
  scheduler: {optimizer: SGD, optimizer_args: {lr: 0.5}}
  steps: 150
validation: {data_loaders: {dev: {dataset: ^text, batch_size: 4}}}
