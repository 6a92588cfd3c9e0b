# A small DBNet learns to find words on pages that the dataset renders itself. It needs no download.
define:
  - name: train_data
    class: RenderedWords
    size: 1600
    page_size: [160, 160]
    processes:
      - class: AugmentDetectionData
        augmenter_args:
          - [Resize, [0.8, 1.25]]
      - {class: RandomWindow, size: [128, 128]}
      - class: MakeICDARData
      - {class: MakeSegDetectionData, shrink_ratio: 0.6}
      - {class: MakeBorderMap, shrink_ratio: 0.6}
      - class: NormalizeImage

  - name: unseen_data
    class: RenderedWords
    size: 100
    seed: 1  # Another seed gives other pages than those of training.
    processes:
      - class: MakeICDARData
      - class: NormalizeImage

structure:
  builder:
    model:
      class: SegDetectorModel
      backbone: {class: SlimBackbone, channels: [16, 32, 48, 64]}
      decoder: {class: SegDetector, in_channels: [16, 32, 48, 64], inner_channels: 32, adaptive: true, k: 50}
      loss: L1BalanceCELoss
  # `shrink_ratio` is the same as in the training processes, so that regions grow back to their full size.
  representer: {class: SegDetectorRepresenter, thresh: 0.5, shrink_ratio: 0.6}
  measurer: QuadMeasurer
  visualizer: SegDetectorVisualizer

train:
  data_loader: {dataset: ^train_data, batch_size: 8}
  scheduler:
    optimizer: AdamW
    optimizer_args: {lr: 0.008}
    learning_rate: {class: LinearWarmup, steps: 50, origin_lr: CosineLearningRate}
  model_saver: {save_interval: 1 epoch, keep_last: 2}
  epochs: 4

validation:
  data_loaders:
    unseen: {dataset: ^unseen_data, batch_size: 10}
  interval: 1 epoch
  visualize: true

logger:
  log_interval: 20
