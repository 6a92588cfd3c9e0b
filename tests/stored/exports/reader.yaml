define: [{name: lines, class: RenderedLines, size: 32, text: text.txt, made_up: 0, height: 16}]
structure:
  builder:
    model: {class: CTCRecognizer, height: 16, channels: [8, 8, 8], width: 16, layers: 1, dropout: 0}
  representer: CTCRepresenter
train:
  data_loader: {dataset: ^lines, batch_size: 8}
  scheduler: {optimizer: Adam, optimizer_args: {lr: 0.01}}
  steps: 200
validation: {data_loaders: {dev: {dataset: {base: lines, size: 3}, batch_size: 3}}}
