# A small transformer learns to continue a text. It reads shakespeare.txt under --load-root. For another
# file, add text.file=PATH. Afterwards, add --sample to generate text from the best checkpoint.
define:
  - {name: text, class: TextWindows, file: $load_root$/shakespeare.txt, length: 64}

structure:
  builder:
    model: {class: ByteTransformer, context: "${text.length}", width: 128, layers: 3, heads: 4}
  measurer: LanguageMeasurer
  visualizer: {class: LanguageVisualizer, length: 200}

train:
  data_loader:
    dataset: {base: text, span: [0, 0.85], anywhere: true}
    batch_size: 12
  accumulate: 2
  clip_norm: 1.0
  steps: 1000
  scheduler:
    optimizer: AdamW
    optimizer_args: {lr: 0.004, betas: [0.9, 0.99], weight_decay: 0.1}
    learning_rate: {class: LinearWarmup, steps: 60, origin_lr: CosineLearningRate}
  model_saver: {best_only: true}

validation:
  data_loaders:
    dev:
      dataset: {base: text, span: [0.9, 1]}
      batch_size: 32
  interval: 5 times
  visualize: true
  max_pictures: 6

evaluation:
  data_loaders:
    test:
      dataset: {base: text, span: [0.85, 0.9]}
      batch_size: 32

logger:
  log_interval: 20
